"""What a pipeline file says of a stream, and of the Flink that runs it."""

import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from cdc.config.settings import AnyCase, ColumnNames, Duration, Name, Settings, invalid, is_host
from cdc.config.spellings import TEXT, AlsoWritten

MAX_HOPS = 1000  # windows that one event is in
MAX_DAYS = 999  # in one of Flink's intervals
_ZERO = re.compile(r"0+(\.0+)? *[A-Za-z]*")
_WRITTEN_ZERO = {"title": "duration", "anyOf": [{"const": 0}, {**TEXT, "pattern": f"^ *{_ZERO.pattern} *$"}]}
_WINDOW_KEYS = ("source", "time", "watermark", "window", "by", "compute", "early")
_SQL_KEYS = ("inputs", "sql", "key", "state_ttl")


def _zero_as_duration(value: object) -> object:
    return timedelta(0) if _ZERO.fullmatch(str(value).strip()) else value


Delay = Annotated[Duration, BeforeValidator(_zero_as_duration), AlsoWritten(_WRITTEN_ZERO)]


class TimeColumn(Settings):
    column: str = Field(description="A timestamp column that says when the event happened.")
    sent: str | None = Field(None, description="When the device sent it, by the same clock. Corrects that clock.")
    received: str | None = Field(None, description="When a server received it. The commit time, if left out.")

    @model_validator(mode="after")
    def _require_sent(self) -> Self:
        if self.received and not self.sent:
            raise invalid("correcting a clock needs `sent` too.", "received")
        return self


def _time(value: object) -> object:
    if isinstance(value, str) and value.lower() in ("commit", "processing"):
        return value.lower()
    return TimeColumn.model_validate({"column": value} if isinstance(value, str) else value)


def _table(value: object) -> object:
    if not isinstance(value, str):
        raise invalid("expected the name of a captured table, a document or a stream: only those have a schema.")
    return value


Time = Annotated[Literal["commit", "processing"] | TimeColumn, BeforeValidator(_time), AlsoWritten(TEXT)]
Table = Annotated[str, BeforeValidator(_table)]


class InputSettings(Settings):
    source: Table = Field(alias="from", description="A table, a document or an earlier stream.")
    form: Annotated[Literal["events", "table"], AnyCase] = Field(
        "events", alias="as", description="Each row once, as it first came, or the rows as they change."
    )
    time: Time = Field("commit", description="A column, `commit` or `processing`.")
    watermark: Delay = Field(timedelta(0), description="How far out of order events may come.")


class WindowSettings(Settings):
    tumbling: Duration | None = Field(None, description="Windows of this length, one after another.")
    hopping: Duration | None = Field(None, description="Windows of this length, which overlap.")
    every: Duration | None = Field(None, description="How often a hopping window starts.")
    sliding: Duration | None = Field(None, description="A window of this length that ends at each event.")
    session: Duration | None = Field(None, description="Windows that end at a pause longer than this.")

    @property
    def length(self) -> timedelta:
        return self.tumbling or self.hopping or self.sliding or self.session or timedelta(0)

    @model_validator(mode="after")
    def _require_one_kind(self) -> Self:
        if len(self.model_fields_set - {"every"}) != 1:
            raise invalid("give one of tumbling, hopping, sliding and session.")
        if self.length.days > MAX_DAYS:
            raise invalid(f"a window is at most {MAX_DAYS} days long.")
        if (self.hopping is None) != (self.every is None):
            raise invalid("`hopping` and `every` go together, as in {hopping: 10m, every: 1m}.")
        if self.every and (self.length % self.every or self.length / self.every > MAX_HOPS):
            raise invalid(f"the window's length must be 1 to {MAX_HOPS} times this, exactly.", "every")
        return self


class Correction(Settings):
    correct: Duration = Field(description="For how long after the watermark a window still takes events.")


def _late(value: object) -> object:
    if isinstance(value, dict):
        return Correction.model_validate(value)
    if (word := re.sub("[- ]", "_", str(value).lower())) not in ("dead_letter", "drop"):
        raise invalid("expected dead_letter, drop, or a lateness such as {correct: 1h}.")
    return word


class StreamSettings(Settings):
    """Either a window over one table, or SQL over several inputs."""

    source: Table | None = Field(None, alias="from", description="The table whose rows are a window's events.")
    time: Time = Field("commit", description="A column, `commit` or `processing`.")
    watermark: Delay = Field(timedelta(0), description="How far out of order events may come.")
    window: WindowSettings | None = Field(None, description="The kind of window, and its length.")
    by: ColumnNames = Field((), description="Each value of these columns has windows of its own.")
    compute: Mapping[str, str] = Field({}, description="Each result's name, and its aggregate in Flink SQL.")
    early: bool = Field(False, description="Whether a window has a row while it is still open.")

    inputs: Mapping[Name, InputSettings] = Field({}, description="The tables that `sql` reads, by their names there.")
    sql: str | None = Field(None, description="One query, in Flink SQL.")
    key: ColumnNames = Field((), description="The columns that tell the query's rows apart.")
    state_ttl: Duration | None = Field(None, description="When Flink forgets a row or a group. Never, if left out.")

    late: Annotated[Literal["dead_letter", "drop"] | Correction, BeforeValidator(_late)] = Field(
        "dead_letter", description="What becomes of a late event: `dead_letter`, `drop` or `{correct: 1h}`."
    )
    idle: Duration = Field(timedelta(seconds=5), description="When a quiet partition stops holding the watermark.")
    parallelism: int = Field(1, ge=1, le=128, description="How many of Flink's slots it uses.")

    @property
    def all_inputs(self) -> Mapping[str, InputSettings]:
        if self.source is None:
            return self.inputs
        return {"events": InputSettings.model_construct(source=self.source, time=self.time, watermark=self.watermark)}

    @property
    def lateness(self) -> timedelta:
        return self.late.correct if isinstance(self.late, Correction) else timedelta(0)

    @property
    def provisional(self) -> bool:
        """Whether a window has a row before it is final."""
        return self.early or bool(self.lateness)

    @property
    def definition(self) -> str:
        """All that decides the results. A change to it takes a rebuild."""
        return self.model_dump_json(by_alias=True, exclude_defaults=True, exclude={"idle", "parallelism"})

    @model_validator(mode="after")
    def _require_one_form(self) -> Self:
        given = self.model_fields_set
        if "sql" in given or "inputs" in given:
            self._require(("inputs", "sql", "key"), without=_WINDOW_KEYS, why="belongs to a window, not beside `sql`.")
        elif self.state_ttl:
            problem = "a window's state goes when it closes. Expiry by the clock could only lose events. Remove this."
            raise invalid(problem, "state_ttl")
        else:
            self._require(("source", "window", "compute"), without=_SQL_KEYS, why="goes only with `sql`.")
        if self.provisional and (self.window is None or self.window.sliding):
            raise invalid(
                "only tumbling, hopping and session windows can replace a result. "
                "Here, raise `watermark` to wait for longer, and leave `early` and `correct` out.",
                "early" if self.early else "late",
            )
        return self

    def _require(self, needed: tuple[str, ...], without: tuple[str, ...], why: str) -> None:
        for name, field in type(self).model_fields.items():
            if name in without and name in self.model_fields_set:
                raise invalid(f"this key {why}", field.alias or name)
            if name in needed and not getattr(self, name):
                raise invalid("this key is required.", field.alias or name)


def _cluster(address: str) -> str:
    match = re.fullmatch(r"(?:http://)?([^/:@]+)(?::(\d{1,5}))?/?", address.strip(), re.IGNORECASE)
    if not match or not is_host(match[1]) or int(match[2] or 1) not in range(1, 65536):
        raise invalid("expected a JobManager's REST address, such as http://flink:8081, with no TLS and no user.")
    return f"{match[1]}:{match[2] or 8081}"


def _folder(path: str) -> str:
    if "://" in path:
        raise invalid("expected the path of a folder. For a cluster, mount it at that path on every machine.")
    return path


class FlinkSettings(Settings):
    cluster: Annotated[str, AfterValidator(_cluster)] | None = Field(
        None, description="A JobManager's REST address. An embedded Flink, if left out."
    )
    state: Annotated[str, AfterValidator(_folder)] = Field(
        ".cdc/streams", min_length=1, description="The folder for checkpoints, from the pipeline file's own."
    )
    checkpoint: Duration = Field(timedelta(seconds=1), description="How often results are committed.")

    @model_validator(mode="after")
    def _require_shared_state(self) -> Self:
        if self.cluster and "state" not in self.model_fields_set:
            raise invalid("a cluster needs `state`: a folder at the same path here and on its machines.", "cluster")
        if self.checkpoint > timedelta(minutes=2):
            raise invalid("at most 2m, or Kafka would give up on a checkpoint's transaction.", "checkpoint")
        return self
