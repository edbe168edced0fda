"""The ratios as an SVG chart. Each bar is drawn against its own bound, so that longer is better in every row."""

from collections.abc import Iterator, Sequence
from html import escape

from benchmarks.bench.targets import Standing

_WIDTH, _TOP, _ROW = 900, 36, 24
_LEFT, _MUST = 370, 120  # where bars start, and the length of one that just meets its bound
_LONGEST = 3.4
_COLOURS = {"aim met": "#1a7f37", "met": "#0969da", "missed": "#cf222e"}


def svg(standings: Sequence[Standing]) -> str:
    height = _TOP + _ROW * len(standings) + 12
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" font-family="sans-serif" '
        'font-size="12">',
        f'<rect width="{_WIDTH}" height="{height}" fill="white"/>',
        _text(_LEFT + _MUST, 22, "Longer is better. The line is the target, and ◆ the aim.", "middle"),
        *(part for number, each in enumerate(standings) for part in _row(each, _TOP + _ROW * number)),
        f'<path d="M{_LEFT + _MUST} {_TOP - 6}V{height - 8}" stroke="black"/>',
        "</svg>\n",
    ]
    return "\n".join(parts)


def _row(standing: Standing, top: int) -> Iterator[str]:
    target, baseline = standing.target, top + 13

    def length(ratio: float) -> float:
        return _MUST * min(_LONGEST, target.margin(ratio, target.must))

    yield _text(_LEFT - 8, baseline, target.title, "end")
    label = standing.verdict
    if standing.ratio is not None:
        label = f"{standing.ratio:.2f}, {label}"
        colour = _COLOURS[standing.verdict]
        yield f'<rect x="{_LEFT}" y="{top}" width="{length(standing.ratio):.0f}" height="17" fill="{colour}"/>'
        yield _text(_LEFT + length(target.aim), baseline, "◆", "middle")
    yield _text(_WIDTH - 8, baseline, label, "end")


def _text(x: float, y: float, words: str, anchor: str) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'
