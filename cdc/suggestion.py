"""What a connector gives `cdc init`: the lines of its settings, with comments, and what views can read."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from cdc.errors import Finding

_NAME_LENGTH = 54  # with a number after it, still a view's name


@dataclass(frozen=True)
class YamlEntry:
    """A key with a `value` or with `entries`; with no key, an item of a list; with none of them, only its notes."""

    key: str = ""
    value: object = None
    entries: Sequence["YamlEntry"] = ()
    notes: Sequence[str] = ()
    off: bool = False  # written commented out


@dataclass(frozen=True)
class SuggestedView:
    """A view that `cdc init` writes for a table or a document."""

    name: str  # from `UniqueNames`, so that it can name an index too
    source: str
    off: bool = False


@dataclass(frozen=True)
class Suggestion:
    """All that a connector proposes for a first pipeline file."""

    pipeline: str
    url_is_secret: bool
    settings: Sequence[YamlEntry]  # all but `type` and `url`
    views: Sequence[SuggestedView]
    summary: Sequence[str]
    obstacles: Sequence[Finding]  # what an administrator must fix before any of it can run


def as_entries(settings: Mapping[str, object]) -> list[YamlEntry]:
    return [YamlEntry(key, value) for key, value in settings.items()]


def plain_name(text: str) -> str:
    """Returns the nearest name that YAML, Kafka and a search index all accept, which may be empty."""
    letters = "".join(each for each in unicodedata.normalize("NFKD", text) if not unicodedata.combining(each))
    return re.sub(r"[^a-z0-9_]+", "_", letters.casefold()).strip("_")[:_NAME_LENGTH]


class UniqueNames:
    """Hands out plain names, each once."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)

    def take(self, *wishes: str) -> str:
        """Returns the first of these names that is free, or else the first with a number added."""
        plain = [name for name in map(plain_name, wishes) if name] or ["unnamed"]
        name, number = next((each for each in plain if each not in self._taken), plain[0]), 1
        while name in self._taken:
            number += 1
            name = f"{plain[0]}_{number}"
        self._taken.add(name)
        return name
