"""What a check reports."""

from collections.abc import Iterable
from typing import Literal, Self

from msgspec import Struct

from cdc.errors import CdcError

Place = tuple[str | int, ...]


class Finding(Struct, frozen=True):
    """An error keeps `run` from starting; a warning does not.

    `at` is the path of YAML keys that it is about, from the reporter's own settings. `sql` is the remedy as a
    script, where there is one.
    """

    problem: str
    remedy: str = ""
    at: Place = ()
    level: Literal["error", "warning"] = "error"
    sql: str = ""

    @classmethod
    def of(cls, error: CdcError, at: Place = ()) -> Self:
        return cls(error.problem, error.remedy, at)

    def __str__(self) -> str:
        return "\n  ".join([self.problem, *self.remedy.splitlines(), *self.sql.splitlines()])


def has_errors(findings: Iterable[Finding]) -> bool:
    return any(finding.level == "error" for finding in findings)
