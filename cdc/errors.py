"""The kinds of failure. Each message says what went wrong and, where the user can act, what to do."""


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
    """May pass by itself. A running pipeline retries for ever, from its last position."""


class FatalError(CdcError):
    """Will not pass until someone applies the remedy."""
