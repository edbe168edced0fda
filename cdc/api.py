"""Loads, runs, waits for and verifies a pipeline from Python, as an application's own tests do."""

import json
import os
import subprocess
import sys
import tempfile
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from cdc.errors import ConfigError, FatalError, Finding
from cdc.operations.check import check
from cdc.operations.destroy import destroy
from cdc.operations.view_wait import ViewWaiter
from cdc.operations.wait import Deadline, Pending
from cdc.pipeline import LoadedPipeline
from cdc.pipeline import load as load_file
from cdc.verify import Report, Verifier, why_unverifiable
from cdc.verify.report import report_lines
from cdc.why.inquiry import explain
from cdc.why.report import Explanation

TIMEOUT_SECONDS = 120

_Names = str | int | Iterable[str | int] | None


class VerificationError(FatalError):
    """A view differs from its source, or could not be compared with it. `reports` has each view's report."""

    reports: Mapping[str, Report]

    @classmethod
    def of(cls, reports: Mapping[str, Report]) -> "VerificationError":
        error = cls("\n".join(line for report in reports.values() if not report.ok for line in report_lines(report)))
        error.reports = reports
        return error


def load(path: str | os.PathLike[str], variables: Mapping[str, str] | None = None) -> "Pipeline":
    """Read a pipeline file, and touch no server. `variables` fill its `${NAME}`s, over the environment's."""
    return Pipeline(Path(path).absolute(), {**os.environ, **(variables or {})})


class Pipeline:
    """A pipeline file, with a method for each of its main commands. Another process may be the one that runs it."""

    def __init__(self, path: Path, environment: Mapping[str, str]) -> None:
        self._path = path
        self._environment = environment
        self._loaded = load_file(path, environment)
        self._waiter = ViewWaiter(self._loaded)
        weakref.finalize(self, self._waiter.close)

    def check(self) -> list[Finding]:
        """Test every connection, privilege, table and view. Changes nothing that stays."""
        return check(self._loaded)

    @contextmanager
    def running(self, timeout: float | None = TIMEOUT_SECONDS) -> Iterator["Run"]:
        """Runs `cdc run` for the length of the block, which begins once each source has a reader."""
        with tempfile.TemporaryFile() as log, tempfile.TemporaryFile() as started:
            command = [sys.executable, "-P", "-m", "cdc", "run", "--listen", "off", "--config", str(self._path)]
            command += ["--started-descriptor", str(descriptor := started.fileno())]
            process = subprocess.Popen(
                command, env=self._environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, pass_fds=[descriptor]
            )
            run = Run(self._loaded, self._waiter, process, log)
            try:
                Deadline(timeout).until(lambda: run._require_started(descriptor))
                yield run
                run._require_running()
            finally:
                run._stop()
                self._waiter.close()

    def wait(self, timeout: float | None = TIMEOUT_SECONDS, *, view: _Names = (), key: _Names = ()) -> None:
        """Return when all that was committed before now is readable in every view, or in each `view` that is named.

        Threads may share such a wait. No dead letter fails it, but for one of a row whose `key` is given.
        """
        self._waiter.wait(_listed(view), _listed(key), _seconds(timeout))

    def verify(
        self, view: str | None = None, *, repair: bool = False, timeout: float | None = TIMEOUT_SECONDS
    ) -> dict[str, Report]:
        """Compare one view, or all, with the source. Raises `VerificationError` unless each ends equal."""
        return _verify(self._loaded, view, repair, timeout)

    def why(self, view: str, key: str | int) -> Explanation:
        """Follow one row to a view. The result has the fields of `cdc why --json`."""
        return explain(self._loaded, self._loaded.view(view), str(key))

    def destroy(
        self,
        *,
        topics: bool = False,
        views: bool = False,
        accept_new_database: bool = False,
        discard_unsent: bool = False,
    ) -> list[str]:
        """Drop the slot and the publication, and topics and views if asked. Says what was done."""
        self._waiter.close()
        return list(destroy(self._loaded, topics, views, accept_new_database, discard_unsent))


class Run:
    """A pipeline that `Pipeline.running` started. If it exits, each method raises `FatalError` with the cause."""

    def __init__(
        self, pipeline: LoadedPipeline, waiter: ViewWaiter, process: subprocess.Popen[bytes], log: IO[bytes]
    ) -> None:
        self._pipeline = pipeline
        self._waiter = waiter
        self._process = process
        self._log_file = log
        self._last_log: str | None = None

    @property
    def log(self) -> str:
        """All that `cdc run` has written so far."""
        if self._last_log is not None:
            return self._last_log
        descriptor = self._log_file.fileno()  # read without moving the place at which it writes
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def wait(self, timeout: float | None = TIMEOUT_SECONDS, *, view: _Names = (), key: _Names = ()) -> None:
        """Works like `Pipeline.wait`."""
        self._waiter.wait(_listed(view), _listed(key), _seconds(timeout), self._require_running)

    def verify(
        self, view: str | None = None, *, repair: bool = False, timeout: float | None = TIMEOUT_SECONDS
    ) -> dict[str, Report]:
        """Works like `Pipeline.verify`."""
        self._require_running()
        try:
            return _verify(self._pipeline, view, repair, timeout)
        except VerificationError:
            self._require_running()
            raise

    def _require_started(self, descriptor: int) -> None:
        """`cdc run` writes to that file once its check has passed. Until then, a reader may be another instance's."""
        self._require_running()
        if not os.fstat(descriptor).st_size:
            raise Pending("`cdc run` has not started.")
        for name, connector in self._pipeline.connectors.items():
            if not connector.status().reading:
                raise Pending(f"No reader holds the source of {name}.")

    def _require_running(self) -> None:
        if (status := self._process.poll()) is not None:
            raise FatalError(f"`cdc run` ended with status {status}.", "\n".join(_errors(self.log.splitlines())))

    def _stop(self) -> None:
        self._process.terminate()
        try:
            self._process.wait()  # it kills those of its processes that take too long
        finally:
            self._process.kill()  # after Ctrl-C
            self._last_log = self.log


def _listed(names: _Names) -> list[str]:
    if names is None:
        return []
    return [str(each) for each in (names if isinstance(names, Iterable) and not isinstance(names, str) else [names])]


def _seconds(timeout: object) -> float | None:
    if timeout is None or isinstance(timeout, int | float):
        return timeout
    raise ConfigError(f"The time-out is a number of seconds, and not {timeout!r}.", "Name a view with `view=`.")


def _verify(pipeline: LoadedPipeline, view: str | None, repair: bool, timeout: float | None) -> dict[str, Report]:
    plans = pipeline.views if view is None else [pipeline.view(view)]
    reasons = {plan: why for plan in plans if (why := why_unverifiable(pipeline, plan))}
    skipped = [f"The view {plan.label} cannot be verified. {why}" for plan, why in reasons.items()]
    if len(skipped) == len(plans):  # or a test would pass that proves nothing
        raise ConfigError("\n".join(skipped) or "The pipeline has no view to verify.")
    for reason in skipped:
        warnings.warn(reason, stacklevel=3)
    plans = [plan for plan in plans if plan not in reasons]
    with Verifier(pipeline, timeout, plans) as verifier:
        reports = {plan.label: verifier.verify(plan, repair) for plan in plans}
    if not all(report.ok for report in reports.values()):
        raise VerificationError.of(reports)
    return reports


def _errors(lines: Sequence[str]) -> Iterator[str]:
    """Yields the log's errors, and each line that is not a log entry, such as the findings of a check."""
    for line in lines:
        entry = None
        with suppress(ValueError):
            entry = json.loads(line)
        if not isinstance(entry, dict):
            yield line
        elif entry.get("level") == "error":
            yield " ".join(str(entry[part]) for part in ("event", "remedy", "exception") if part in entry)
