"""What the framework asks of streams. Their engine is registered under the entry point `cdc.streams`.

A build is one compiled version of a stream, with its own working topics and state. A rebuild replaces it.
"""

import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NamedTuple, Protocol

from pydantic import BaseModel

from cdc.connector import Connector, Rows, Survey
from cdc.schema import Schema


class Upstream(NamedTuple):
    """A topic that a stream reads, and the connector that writes it."""

    connector: Connector
    topic: str


class StreamAudit(Rows, Protocol):
    """A stream's results as its source computes them. Read it as `Rows` only after `find_wrong_results`."""

    upstream: Upstream
    uncomputable: str | None  # why the source was not asked, so that the results topic alone was read
    inexact: str | None  # a column of the stream's in which the source treats some different strings as equal

    def find_wrong_results(self, pass_barrier: Callable[[str], None]) -> None:
        """Compares the results with the source. `pass_barrier` waits until the named connector has caught up."""

    def take_suspects_as_wrong(self) -> None:
        """Counts every result that differs as wrong, though it may only lag. Call it if a barrier did not pass."""

    def wrong_keys(self) -> Iterator[bytes]: ...

    def wrong_results(self) -> Iterator[Mapping[bytes, bytes | None]]:
        """Yields pages of the wrong results, as the topic has them."""

    def too_hot(self) -> Iterator[Mapping[bytes, bytes | None]]:
        """Yields pages of the results that differed, and whose rows changed during every reading."""

    def keys_of(self, row_keys: Sequence[bytes]) -> Iterator[tuple[bytes, bytes]]:
        """Pairs the key of each dead-lettered input row with that of any wrong result that the row counts in."""


class StreamRebuild(Protocol):
    """A stream's present settings, compiled and ready to replace its build."""

    schema: Schema
    warnings: list[str]

    def request(self) -> None:
        """Asks the instance that runs the stream to start it, or resumes a rebuild that was interrupted."""

    def has_begun(self) -> bool:
        """Raises `FatalError` if another rebuild has taken its place."""


class Stream(Connector):
    """A connector whose source is other topics. `state` and `position` are what its session last stored."""

    topic: str  # the topic of its results
    upstreams: Mapping[str, Upstream]  # by input
    digest: str  # a hash of all settings that decide its results
    requests_topic: str
    build_prefix: str  # how the names of its other topics start

    @abstractmethod
    def is_running(self) -> bool: ...

    @abstractmethod
    def difference(self, state: bytes) -> str | None:
        """The problem to report if it was built from other settings than the file has."""

    @abstractmethod
    def awaits_rebuild(self, state: bytes, position: bytes, stopped: bool) -> bool:
        """Whether a `cdc run` with this file replaces that build, which is `stopped` if it has reported a problem."""

    @abstractmethod
    def late_events(self) -> int: ...

    @abstractmethod
    def late_topic(self) -> str | None:
        """The topic that lists its late events as dead letters, once it is built."""

    @abstractmethod
    def audit(
        self,
        state: bytes,
        database: sqlite3.Connection,
        check_cancelled: Callable[[], None],
        pace: Callable[[int], None],
    ) -> StreamAudit:
        """Replaces `rows` for `verify`. The audit keeps calling `check_cancelled`, which raises to end the work.

        It tells `pace` how many rows the source has read, while it holds no snapshot there.
        """

    @abstractmethod
    def remove_builds(self) -> list[str]:
        """Removes its working topics and its state, and returns the topics that were deleted."""


class StreamEngine(ABC):
    """Compiles and runs all of a pipeline's streams."""

    Settings: ClassVar[type[BaseModel]]  # the model of the top-level key `flink`
    StreamSettings: ClassVar[type[BaseModel]]  # the model of each entry under `streams`

    def __init__(self, pipeline: Any) -> None:
        self.pipeline = pipeline  # a `LoadedPipeline`, whose module imports this one

    @abstractmethod
    def load(self, streams: Mapping[str, object], settings: object) -> Iterator[Stream]:
        """Validates those parts of the file. The pipeline adds each stream before it takes the next."""

    @abstractmethod
    def check(self, names: Collection[str], schemas: Mapping[str, Schema], restarting: bool) -> Survey:
        """Checks streams together, since one may read another. `schemas` are what the sources would declare now."""

    @abstractmethod
    def scripts(self, only: str | None) -> Iterator[str]:
        """The SQL of one stream or of each, without secrets."""

    @abstractmethod
    def running(self, count: int) -> AbstractContextManager[None]:
        """Encloses the time in which this process runs so many streams."""

    @abstractmethod
    def prepare_rebuild(self, name: str) -> AbstractContextManager[StreamRebuild]: ...
