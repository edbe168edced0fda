"""The base of every model that the YAML is checked against, and the kinds of value that they share."""

import difflib
import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated, Any

import msgspec
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    SecretStr,
    WithJsonSchema,
    model_validator,
)
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema, PydanticCustomError

TEXT: JsonSchemaValue = {"type": "string"}
SCALAR: JsonSchemaValue = {"title": "value", "type": ["string", "number", "boolean"]}


@dataclass(frozen=True, eq=False)
class AlsoWritten:
    """Annotates a type whose `BeforeValidator` takes a shorthand, such as one name for a list of them."""

    shorthand: JsonSchemaValue

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> JsonSchemaValue:
        return {"anyOf": [handler(schema), dict(self.shorthand)]}


def any_case(words: str) -> str:
    """A pattern for these letters in either case. The patterns of JSON Schema have no flags."""
    return "".join(f"[{each.lower()}{each.upper()}]" if each.isalpha() else each for each in words)


_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_UNITS = any_case("s|sec|second|m|min|minute|h|hr|hour|d|day|w|week")
_DURATION = re.compile(rf"(\d{{1,9}}(?:\.\d+)?) *(?![mM][sS])({_UNITS})[sS]?")
_NAME = "[A-Za-z0-9][A-Za-z0-9_-]{0,59}"


def invalid(message: str, *at: str | int) -> PydanticCustomError:
    """An error for a validator to raise. `at` leads from the value being checked to the key at fault."""
    return PydanticCustomError("invalid", "{message}", {"message": message, "at": at})


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Names the choice that was probably meant, or else lists them."""
    by_spelling = {choice.lower(): choice for choice in choices}
    if close := difflib.get_close_matches(word.lower(), by_spelling, n=1):
        return f"Did you mean '{by_spelling[close[0]]}'?"
    return f"Choose from: {', '.join(sorted(by_spelling.values())[:20])}." if by_spelling else ""


def is_host(host: str) -> bool:
    """Whether a resolver would take it. Client libraries raise odd errors for one that it would not."""
    try:
        return bool(re.fullmatch(rb"[\w.:%-]+", host.encode("idna")))
    except UnicodeError:
        return False


def _name(value: str) -> str:
    if not re.fullmatch(_NAME, value):
        raise invalid("a name is 1 to 60 letters, digits, '_' or '-', and starts with a letter or digit.")
    return value


def _duration(value: object) -> timedelta:
    if isinstance(value, timedelta):
        return value
    match = _DURATION.fullmatch(str(value).strip())
    seconds = float(match[1]) * _SECONDS[match[2][0].lower()] if match else 0
    if not 1 <= seconds < 1e11:
        raise invalid("expected a length of time with its unit, such as 30m, 12h or 7d.")
    return timedelta(seconds=seconds)


Name = Annotated[str, AfterValidator(_name), WithJsonSchema({**TEXT, "title": "name", "pattern": f"^{_NAME}$"})]
Duration = Annotated[
    timedelta,
    BeforeValidator(_duration),
    WithJsonSchema({**TEXT, "title": "duration", "pattern": f"^ *{_DURATION.pattern} *$"}),
]
ColumnNames = Annotated[
    tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value), AlsoWritten(TEXT)
]
AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


class Settings(BaseModel):
    """The base of all settings. It refuses an unknown key, and suggests the one that was meant."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in data:
            if key not in known:
                raise invalid(f"unknown key. {did_you_mean(key, known)}", key)
        return {key: value for key, value in data.items() if value is not None}  # `key:` alone means the default


class ConnectorSettings(Settings):
    """The keys of one entry under `connectors:`. Each type of connector extends them."""

    type: Annotated[str, AnyCase] = Field(description="The kind of source.")


class AwsIamSettings(Settings):
    """The long form of `aws_iam`."""

    model_config = ConfigDict(title="AWS IAM")

    region: str = Field(pattern=r"^[a-z0-9-]+$", description="The service's region, such as `eu-west-1`.")


def _aws_iam(value: object) -> object:
    """Picks the form first, or a mistake in one would be reported against both."""
    if isinstance(value, dict):
        return AwsIamSettings.model_validate(value)
    if str(value).lower() not in ("true", "false"):
        raise invalid("expected true, false or {region: NAME}.")
    return str(value).lower() == "true"


AwsIam = Annotated[bool | AwsIamSettings, BeforeValidator(_aws_iam)]


def digest(*values: object) -> str:
    """A hash of settings, by which instances tell whether their files ask for the same."""
    plain = msgspec.to_builtins(values, enc_hook=_plain, str_keys=True, order="sorted")
    return hashlib.sha256(msgspec.json.encode(plain)).hexdigest()[:16]


def non_defaults(settings: BaseModel) -> dict[str, object]:
    """The keys that differ from their defaults, so that a release which adds a key changes no digest."""
    fields = {name: each for name, each in type(settings).model_fields.items() if not each.exclude}  # as a key is
    defaults = {name: each.get_default(call_default_factory=True) for name, each in fields.items()}
    return {name: value for name, default in defaults.items() if (value := getattr(settings, name)) != default}


def _plain(value: object) -> object:
    if isinstance(value, BaseModel):
        return non_defaults(value)
    return value.get_secret_value() if isinstance(value, SecretStr) else str(value)
