"""The kinds of failure, and the findings of a check. Each says what is wrong and what to do."""

from collections.abc import Iterable
from typing import Literal, Self

from msgspec import Struct


class CdcError(Exception):
    """A failure that is shown as a message, never as a traceback."""

    def __init__(self, problem: str, remedy: str = "") -> None:
        super().__init__(problem, remedy)
        self.problem = problem
        self.remedy = remedy

    def __str__(self) -> str:
        return "\n  ".join([self.problem, *self.remedy.splitlines()])


class ConfigError(CdcError):
    """The pipeline file or the command line is wrong."""


class TransientError(CdcError):
    """A failure that may be temporary. A running pipeline retries for ever, from its last position."""


class FatalError(CdcError):
    """A failure that lasts until someone applies the remedy."""


KeyPath = tuple[str | int, ...]


class Finding(Struct, frozen=True):
    """One result of a check. An error keeps `cdc run` from starting, and a warning does not. A note only explains.

    `at` is the path of YAML keys that it is about, from the reporter's own settings. `sql` is the remedy as a
    script, where there is one.
    """

    problem: str
    remedy: str = ""
    at: KeyPath = ()
    level: Literal["error", "warning", "note"] = "error"
    sql: str = ""
    transient: bool = False  # a server did not answer, so the check may pass later

    @classmethod
    def of(cls, error: CdcError, at: KeyPath = ()) -> Self:
        return cls(error.problem, error.remedy, at, transient=isinstance(error, TransientError))

    def __str__(self) -> str:
        return "\n  ".join([self.problem, *self.remedy.splitlines(), *self.sql.splitlines()])


def has_errors(findings: Iterable[Finding]) -> bool:
    return any(finding.level == "error" for finding in findings)
