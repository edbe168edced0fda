"""The models that the YAML is checked against. Connectors and sinks extend them."""

import difflib
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    ValidationInfo,
    WithJsonSchema,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from cdc.config.spellings import SCALAR, TEXT, AlsoWritten, any_case

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_UNITS = any_case("s|sec|second|m|min|minute|h|hr|hour|d|day|w|week")
_DURATION = re.compile(rf"(\d{{1,9}}(?:\.\d+)?) *(?![mM][sS])({_UNITS})[sS]?")
_NAME = "[A-Za-z0-9][A-Za-z0-9_-]{0,59}"


def invalid(message: str, *at: str | int) -> PydanticCustomError:
    """An error for a validator to raise. `at` leads from the value being checked to the key at fault."""
    return PydanticCustomError("invalid", "{message}", {"message": message, "at": at})


def suggest(word: str, choices: Iterable[str]) -> str:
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
    """Refuses an unknown key, and suggests the one that was meant."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in data:
            if key not in known:
                raise invalid(f"unknown key. {suggest(key, known)}", key)
        return {key: value for key, value in data.items() if value is not None}  # `key:` alone means the default


class ConnectorSettings(Settings):
    type: Annotated[str, AnyCase] = Field(description="The kind of source.")


class AwsIamSettings(Settings):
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


