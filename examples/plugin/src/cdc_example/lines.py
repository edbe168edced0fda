"""A connector for a text file that only grows. Each whole line is a row, keyed by its number."""

import fcntl
import os
import secrets
import shutil
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import msgspec
from pydantic import Field

from cdc import (
    Column,
    Connector,
    ConnectorSettings,
    FatalError,
    Finding,
    Log,
    Rows,
    Schema,
    Session,
    SourceStatus,
    Survey,
    TransientError,
    Type,
)
from cdc_example.paths import FilePath

_COLUMNS = (Column("number", Type("integer", "integer")), Column("text", Type("text", "text")))


class LinesSettings(ConnectorSettings):
    path: FilePath = Field(description="The file. Views read it with `from:` and the connector's name.")


class Position(msgspec.Struct):
    inode: int
    offset: int = 0
    lines: int = 0


class LinesConnector(Connector):
    """Commands run in other processes than the reader, so their requests are files in a folder beside the source."""

    Settings = LinesSettings

    def __init__(self, pipeline: str, name: str, settings: LinesSettings) -> None:
        super().__init__(pipeline, name, settings)
        self._path = settings.path
        self._requests = settings.path.with_name(f".{pipeline}.{name}")
        self._schema = Schema(f"{pipeline}.{name}.lines", _COLUMNS, key=("number",))

    def topic_of(self, source: str) -> str | None:
        return self._schema.topic if source == self.name else None

    def check(self, needed: Collection[str], running: Collection[str]) -> Survey:
        if not self._path.is_file():
            return Survey([Finding(f"There is no file {self._path}.", "Create it, even if empty.", ("path",))])
        return Survey([], {self._schema.topic: self._schema})

    def open(self) -> Session | None:
        with _failures(), ExitStack() as held:
            file = held.enter_context(self._path.open("rb"))
            if not _lock(held.enter_context(self._request("lock").open("rb")), fcntl.LOCK_EX):
                return None
            return LinesSession(file, self._requests, self._schema, held.pop_all())

    def send_barrier(self, token: str) -> None:
        self._request(f"barrier-{token}")

    def request_refresh(self, topic: str, keys: Sequence[bytes] | None = None) -> None:
        self._request(f"refresh-{secrets.token_hex(8)}")  # all lines, which covers any keys

    def rows(self, topic: str, state: bytes) -> Rows:
        return LinesRows(self._path, self._schema)

    def status(self) -> SourceStatus:
        try:
            with (self._requests / "lock").open("rb") as lock:
                return SourceStatus(not _lock(lock, fcntl.LOCK_SH), None, None)
        except FileNotFoundError:
            return SourceStatus(False, None, None)

    def destroy(self) -> list[str]:
        if not self._requests.exists():
            return []
        with _failures():
            shutil.rmtree(self._requests)
        return [f"Removed {self._requests}."]

    def _request(self, name: str) -> Path:
        with _failures():
            self._requests.mkdir(exist_ok=True)
            (self._requests / name).touch()
        return self._requests / name


class LinesSession(Session):
    def __init__(self, file: BinaryIO, requests: Path, schema: Schema, held: ExitStack) -> None:
        self._file = file
        self._requests = requests
        self._schema = schema
        self._held = held
        self._served: set[Path] = set()

    def start(self, log: Log, position: bytes | None, accept_new_source: bool) -> None:
        inode = os.fstat(self._file.fileno()).st_ino
        self._at = msgspec.json.decode(position, type=Position) if position else Position(inode)
        self._require_same_file()
        if log.open_topics({self._schema.topic: Path(self._file.name).name}):
            self._at = Position(inode)  # the topic is new, or was lost
        self._log = log
        self._events = log.declare(self._schema, {"file": Path(self._file.name).name})

    def read(self) -> None:
        with _failures():
            barriers = self._new("barrier-*")  # first, so that each is behind all that came before it
            if refreshes := self._new("refresh-*"):
                self._at = Position(self._at.inode)
                self._served |= refreshes
            self._require_same_file()
            self._file.seek(self._at.offset)
            while self._log.room:
                if not (line := self._file.readline()).endswith(b"\n"):  # the end, or a line still being written
                    self._reach_end(barriers)
                    return
                self._at.offset += len(line)
                self._at.lines += 1
                key, row = _row(self._at.lines, line)
                self._events.emit(b"c", key, b"null", row, self._at.offset, 0, time.time_ns() // 1000)

    def position(self) -> bytes:
        with _failures():
            os.fsync(self._file.fileno())  # so that a crash cannot take back what Kafka is about to hold
        return msgspec.json.encode(self._at)

    def confirm(self) -> None:
        with _failures():
            while self._served:
                self._served.pop().unlink(missing_ok=True)

    def close(self) -> None:
        self._held.close()

    def _new(self, pattern: str) -> set[Path]:
        return set(self._requests.glob(pattern)) - self._served

    def _reach_end(self, barriers: set[Path]) -> None:
        for barrier in barriers:
            self._log.pass_barrier(barrier.name.removeprefix("barrier-"))
        self._served |= barriers
        if not self._log.has_news:
            time.sleep(0.1)

    def _require_same_file(self) -> None:
        with _failures():
            found = Path(self._file.name).stat()
        if found.st_ino != self._at.inode or found.st_size < self._at.offset:
            remedy = "To start again from this one, run `cdc destroy --topics`."
            raise FatalError(f"{self._file.name} was replaced or cut short.", remedy)


class LinesRows:
    """For `cdc verify`."""

    def __init__(self, path: Path, schema: Schema) -> None:
        self._path = path
        self.schema = schema

    def estimate(self) -> int:
        return 0

    def scan(self) -> Iterator[Mapping[bytes, bytes | None]]:
        with _failures(), self._path.open("rb") as file:
            rows = (_row(number, line) for number, line in enumerate(file, start=1) if line.endswith(b"\n"))
            while page := dict(islice(rows, 500)):
                yield page

    def fetch(self, keys: Sequence[bytes]) -> Iterator[Mapping[bytes, bytes | None]]:
        wanted = set(keys)
        return ({key: page[key] for key in wanted & page.keys()} for page in self.scan())

    def close(self) -> None:
        return


def _row(number: int, line: bytes) -> tuple[bytes, bytes]:
    text = line.decode("utf-8-sig", errors="backslashreplace").rstrip("\r\n")
    return msgspec.json.encode({"number": number}), msgspec.json.encode({"number": number, "text": text})


def _lock(file: BinaryIO, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def _failures() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TransientError(f"A file cannot be used: {error}.") from None
