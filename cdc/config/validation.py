"""Checks a part of the file against its model, and tells each mistake in plain words, with its line."""

from typing import TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from cdc.config.document import Document
from cdc.errors import ConfigError
from cdc.finding import Place

Model = TypeVar("Model", bound=BaseModel)

_PLAIN_MESSAGES = {
    "missing": "this key is required.",
    "model_type": "expected keys with values.",
    "dict_type": "expected keys with values.",
    "mapping_type": "expected keys with values.",
    "list_type": "expected a list, such as [a, b].",
    "tuple_type": "expected a list, such as [a, b].",
    "string_type": "expected text. Quote it if it starts with { or [.",
    "int_parsing": "expected a whole number.",
    "int_type": "expected a whole number.",
    "int_from_float": "expected a whole number.",
    "too_short": "must not be empty.",
    "string_too_short": "must not be empty.",
}


def validated(document: Document, model: type[Model], data: object, at: Place) -> Model:
    try:
        return model.model_validate(data, context={"folder": document.folder})
    except ValidationError as error:
        raise ConfigError("\n".join(_describe(document, each, at) for each in error.errors())) from None


def _describe(document: Document, error: ErrorDetails, at: Place) -> str:
    place = (*at, *(step for step in error["loc"] if step != "[key]"), *error.get("ctx", {}).get("at", ()))
    return f"{document.locate(place)}: {_PLAIN_MESSAGES.get(error['type'], error['msg'])}"
