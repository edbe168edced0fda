"""A report as lines of text."""

from collections.abc import Iterator

from msgspec import Raw

from cdc.verify.report import Report

FIELDS_SHOWN = 5
VALUE_WIDTH = 100


def report_lines(report: Report) -> Iterator[str]:
    yield f"{report.view}: {_summary(report)}"
    if (stream := report.stream) and stream.reason:
        late = f"{stream.late:,} late event(s) are in no result."
        yield f"  The stream {stream.name} was not compared with Postgres, since {stream.reason}. {late}"
    for drift in report.examples:
        row = f"row {_value(drift.key)}" if drift.key else ""
        name = row if drift.id is None else f"{drift.id} ({row})" if row else drift.id
        yield f"  {drift.kind} {name}{', repaired' * drift.repaired}"
        for field in drift.fields[:FIELDS_SHOWN]:
            yield f"    {field.path or 'all of it'}: expected {_value(field.expected)}, found {_value(field.found)}"
        if len(drift.fields) > FIELDS_SHOWN:
            yield f"    and {len(drift.fields) - FIELDS_SHOWN} more field(s)"
        if drift.reason:
            yield f"    {drift.reason}"
    if more := report.drifted - len(report.examples):
        yield f"  and {more:,} more. --json lists them all."
    if report.problem:
        yield from (f"  {line}" for line in report.problem.split("\n"))


def _summary(report: Report) -> str:
    hot = f" {report.too_hot:,} item(s) changed too often to be judged." if report.too_hot else ""
    rows, stream = f"{report.rows:,} row(s)", report.stream
    if stream:
        rows = f"the {rows} of its stream's topic" if stream.reason else f"the {rows} that Postgres computes"
    if not report.drifted:
        return "not verified." if report.problem else f"equal to {rows if stream else f'its {rows}'}.{hot}"
    counts = f"{report.missing:,} missing, {report.extra:,} extra, {report.different:,} different"
    rejected = f", {report.rejected:,} rejected" if report.rejected else ""
    repaired = f" Repaired {report.repaired:,}{', and now equal' * report.ok}." if report.repaired else ""
    return f"{counts}{rejected} in {rows}.{repaired}{hot}"


def _value(value: Raw) -> str:
    text = bytes(value).decode() or "nothing"
    return text if len(text) <= VALUE_WIDTH else f"{text[:VALUE_WIDTH]}..."
