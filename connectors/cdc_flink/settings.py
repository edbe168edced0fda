"""What a pipeline file says of a stream, and of the Flink that runs it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from importlib.resources import files
from typing import Annotated, Any, Literal, Self
from zoneinfo import available_timezones

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    TypeAdapter,
    WithJsonSchema,
    model_validator,
)

from cdc import Settings
from cdc.settings import (
    TEXT,
    AlsoWritten,
    AnyCase,
    ColumnNames,
    Duration,
    Name,
    any_case,
    did_you_mean,
    invalid,
    is_host,
)

MAX_HOPS = 1000  # windows that one event is in
MAX_DAYS = 999  # in one of Flink's intervals
_ZERO = re.compile(r"0+(\.0+)? *[A-Za-z]*")
_WRITTEN_ZERO = {"title": "duration", "anyOf": [{"const": 0}, {**TEXT, "pattern": f"^ *{_ZERO.pattern} *$"}]}
_PERIOD = re.compile(rf"([1-9]\d{{0,8}}) *({any_case('w|week|mo|month|y|year')})[sS]?")
_DURATION: TypeAdapter[timedelta] = TypeAdapter(Duration)
_LONGEST_MONTH = timedelta(days=31)
_WINDOW_KEYS = ("source", "form", "time", "watermark", "window", "by", "compute", "early")
_SQL_KEYS = ("inputs", "sql", "key", "state_ttl")


def _zero_as_duration(value: object) -> object:
    return timedelta(0) if _ZERO.fullmatch(str(value).strip()) else value


Delay = Annotated[Duration, BeforeValidator(_zero_as_duration), AlsoWritten(_WRITTEN_ZERO)]


class TimeColumn(Settings):
    """The column that dates an event, and those that correct its clock."""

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


def _whole_characters(text: str) -> str:
    """Joins the halves of a surrogate pair, which is how JSON escapes an emoji."""
    try:
        return text.encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeError:
        raise invalid("a \\u escape is only half of a surrogate pair. Write the character itself.") from None


Sql = Annotated[str, AfterValidator(_whole_characters)]
Time = Annotated[Literal["commit", "processing"] | TimeColumn, BeforeValidator(_time), AlsoWritten(TEXT)]
Table = Annotated[str, BeforeValidator(_table)]
Form = Annotated[Literal["events", "table"], AnyCase]


class InputSettings(Settings):
    """One input of a stream in SQL."""

    source: Table = Field(alias="from", description="A table, a document or an earlier stream.")
    form: Form | None = Field(
        None, alias="as", description="`events` ignores a row's changes. The default is `table`, if the query allows."
    )
    time: Time = Field("commit", description="A column, `commit` or `processing`.")
    watermark: Delay = Field(timedelta(0), description="How far out of order events may come.")


@dataclass(frozen=True)
class Period:
    """A length of whole weeks, which start on Monday, or of whole months."""

    weeks: int = 0
    months: int = 0

    def __str__(self) -> str:
        return f"{self.weeks} weeks" if self.weeks else f"{self.months} months"


def _span(value: object) -> timedelta | Period:
    if found := _PERIOD.fullmatch(str(value).strip()):
        count, unit = int(found[1]), found[2][0].lower()
        return Period(weeks=count) if unit == "w" else Period(months=count * (12 if unit == "y" else 1))
    try:
        return _DURATION.validate_python(value)
    except ValueError:
        raise invalid("expected a length of time with its unit, such as 30m, 1d, 1 week or 1 month.") from None


def _longest(span: timedelta | Period) -> timedelta:
    if isinstance(span, timedelta):
        return span
    return min(span.weeks, MAX_DAYS) * timedelta(weeks=1) + min(span.months, MAX_DAYS) * _LONGEST_MONTH


@cache
def _known_zones() -> dict[str, str]:
    """Maps lower-case names to zones. Finding them opens every file of the system's database."""
    return {each.lower(): each for each in sorted(available_timezones()) if "/" in each or each == "UTC"}


def suggest_zone(name: str) -> str:
    """Suggests a zone for a misspelt name or a city. Returns an empty string if none is close."""
    cities = {key.rpartition("/")[2]: zone for key, zone in _known_zones().items()}
    advice = did_you_mean(cities.get(name.strip().lower().replace(" ", "_"), name), _known_zones().values())
    return advice if advice.startswith("Did") else ""


def _zone(name: str) -> str | None:
    is_listed = "/" in name and name in files("tzdata").joinpath("zones").read_text().split()
    if not (zone := name if is_listed else _known_zones().get(name.strip().lower())):
        raise invalid(f"expected a zone's full name, such as Europe/Berlin. {suggest_zone(name)}".strip())
    return None if zone in ("UTC", "Etc/UTC") else zone


Span = Annotated[
    timedelta | Period,
    PlainValidator(_span),
    PlainSerializer(lambda span: str(span) if isinstance(span, Period) else _DURATION.dump_python(span, mode="json")),
    WithJsonSchema(
        {"anyOf": [_DURATION.json_schema(), {**TEXT, "title": "months", "pattern": f"^ *{_PERIOD.pattern} *$"}]}
    ),
]


class WindowSettings(Settings):
    """The kind and length of a window."""

    tumbling: Span | None = Field(None, description="Windows of this length, one after another.")
    hopping: Span | None = Field(None, description="Windows of this length, which overlap.")
    every: Span | None = Field(None, description="How often a hopping window starts.")
    sliding: Duration | None = Field(None, description="A window of this length that ends at each event.")
    session: Duration | None = Field(None, description="Windows that end at a pause longer than this.")
    timezone: Annotated[str, AfterValidator(_zone)] | None = Field(
        None, description="The time zone of days, weeks and months, such as Europe/Berlin. UTC, if left out."
    )

    @property
    def is_regular(self) -> bool:
        return bool(self.tumbling or self.hopping)

    @property
    def length(self) -> timedelta:
        """The window's length, counting each month as 31 days."""
        return _longest(self.tumbling or self.hopping or self.sliding or self.session or timedelta(0))

    @property
    def hops(self) -> int:
        """How many windows an event is in."""
        return self.length // _longest(self.every) if self.every else 1

    @model_validator(mode="after")
    def _require_one_kind(self) -> Self:
        if len(self.model_fields_set - {"every", "timezone"}) != 1 or not self.length:
            raise invalid("give one of tumbling, hopping, sliding and session.")
        if self.length.days > MAX_DAYS:
            raise invalid(f"a window is at most {MAX_DAYS} days long.")
        if (self.hopping is None) != (self.every is None):
            raise invalid("`hopping` and `every` go together, as in {hopping: 10m, every: 1m}.")
        if self.timezone and not self.is_regular:
            raise invalid("only tumbling and hopping windows go by the calendar. Remove this.", "timezone")
        if len({isinstance(each, Period) and each.months > 0 for each in (self.hopping, self.every)}) > 1:
            raise invalid("months differ in length. Give both in months, or both in days.", "every")
        if self.every and (self.length % _longest(self.every) or self.hops > MAX_HOPS):
            raise invalid(f"the window's length must be 1 to {MAX_HOPS} times this, exactly.", "every")
        return self


class Correction(Settings):
    """How long a window takes late events."""

    correct: Duration = Field(description="For how long after the watermark a window still takes events.")


def _late(value: object) -> object:
    if isinstance(value, dict):
        return Correction.model_validate(value)
    if (word := re.sub("[- ]", "_", str(value).lower())) not in ("dead_letter", "drop"):
        raise invalid("expected dead_letter, drop, or a lateness such as {correct: 1h}.")
    return word


class StreamSettings(Settings):
    """A stream, which is either a window over one table or SQL over several inputs."""

    source: Table | None = Field(None, alias="from", description="The table whose rows are a window's events.")
    form: Form | None = Field(
        None, alias="as", description="`events` ignores a row's changes, and makes the windows close."
    )
    time: Time = Field("commit", description="A column, `commit` or `processing`.")
    watermark: Delay = Field(timedelta(0), description="How far out of order events may come.")
    window: WindowSettings | None = Field(None, description="The kind of window, and its length.")
    by: ColumnNames = Field((), description="Each value of these columns has windows of its own.")
    compute: Mapping[str, Sql] = Field({}, description="Each result's name, and its aggregate in Flink SQL.")
    early: bool = Field(False, description="Whether a window has a row while it is still open.")

    inputs: Mapping[Name, InputSettings] = Field({}, description="The tables that `sql` reads, by their names there.")
    sql: Sql | None = Field(None, description="One query, in Flink SQL.")
    key: ColumnNames = Field((), description="The columns that tell the query's rows apart.")
    state_ttl: Duration | None = Field(None, description="When Flink forgets a row or a group. Never, if left out.")

    late: Annotated[Literal["dead_letter", "drop"] | Correction, BeforeValidator(_late)] = Field(
        "dead_letter",
        description="What becomes of a late event: `dead_letter`, `drop` or `{correct: 1h}`. Setting this key "
        "makes windows close, instead of following every change of their table.",
    )
    idle: Duration = Field(timedelta(seconds=5), description="When a quiet partition stops holding the watermark.")
    when_quiet: Annotated[Literal["advance", "hold"], AnyCase] = Field(
        "advance", description="Whether event time advances with the wall clock while no event arrives."
    )
    parallelism: int = Field(1, ge=1, le=128, description="How many of Flink's slots it uses.")

    @property
    def all_inputs(self) -> Mapping[str, InputSettings]:
        if self.source is None:
            return self.inputs
        own = {name: getattr(self, name) for name in InputSettings.model_fields}
        return {"events": InputSettings.model_construct(**own)}

    @property
    def query(self) -> str:
        """`sql` as it can stand inside another statement."""
        return (self.sql or "").rstrip().removesuffix(";")

    @property
    def follows(self) -> bool:
        """Whether it is a window that every change of its table corrects."""
        closes = self.form == "events" or "late" in self.model_fields_set
        return bool(self.window and self.window.is_regular and not closes)

    @property
    def lateness(self) -> timedelta:
        return self.late.correct if isinstance(self.late, Correction) else timedelta(0)

    @property
    def provisional(self) -> bool:
        """Whether a window that closes has a row before that."""
        return (self.early or bool(self.lateness)) and not self.follows

    @property
    def logic(self) -> str:
        """The definition without `to_follow`."""
        inputs = {name: {"form"} for name, each in self.inputs.items() if each.form != "table"}
        apart: dict[str, Any] = {"idle": True, "when_quiet": True, "parallelism": True, "form": True, "inputs": inputs}
        return self.model_dump_json(by_alias=True, exclude_defaults=True, exclude=apart)

    @property
    def to_follow(self) -> list[str]:
        """The inputs that are read as tables if the query allows it."""
        return ["events"] if self.follows else [name for name, each in self.inputs.items() if each.form is None]

    @property
    def definition(self) -> str:
        """All that decides the results. A change to it takes a rebuild."""
        return "\n".join([self.logic, *self.to_follow])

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
        if self.form == "table" and not self.follows:
            problem = "`as: table` needs a tumbling or hopping window with no `late`. Remove `late` or `as`."
            raise invalid(problem, "as")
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
    """Where Flink runs and keeps its state."""

    cluster: Annotated[str, AfterValidator(_cluster)] | None = Field(
        None, description="A JobManager's REST address. An embedded Flink, if left out."
    )
    state: Annotated[str, AfterValidator(_folder)] = Field(
        ".cdc/streams", min_length=1, description="The folder for checkpoints, relative to the pipeline file."
    )
    checkpoint: Duration = Field(timedelta(seconds=1), description="How often results are committed. At most `2m`.")

    @model_validator(mode="after")
    def _require_shared_state(self) -> Self:
        if self.cluster and "state" not in self.model_fields_set:
            raise invalid("a cluster needs `state`: a folder at the same path here and on its machines.", "cluster")
        if self.checkpoint > timedelta(minutes=2):
            raise invalid("at most 2m, or Kafka would abort a checkpoint's transaction.", "checkpoint")
        return self


def milliseconds(length: timedelta) -> int:
    return length // timedelta(milliseconds=1)
