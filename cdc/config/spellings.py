"""How a setting tells the JSON Schema of the spellings that only its validator knows."""

from dataclasses import dataclass

from pydantic import GetJsonSchemaHandler
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema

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
