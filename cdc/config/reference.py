"""Writes the reference of every key, in Markdown, from the JSON Schema."""

import json
import re
from collections.abc import Iterator

from pydantic.json_schema import JsonSchemaValue

from cdc.config.json_schema import DEFINITIONS, plain_schema

_OPENING = """\
# Reference

Every key of the pipeline file. [Configuration](configuration.md) has the rules for names, durations and variables.
`make reference` writes this page from the settings' models, so change a description there."""

_WORDS = {"string": "text", "integer": "whole number", "boolean": "`true` or `false`", "object": "mapping"}


def reference() -> str:
    root = plain_schema()
    return "\n\n".join([_OPENING, *_Sections(root["definitions"]).of(root, "")]) + "\n"


class _Sections:
    """One for each model, in the order in which a file comes to them. A key that models share is explained once."""

    def __init__(self, definitions: JsonSchemaValue) -> None:
        self._definitions = definitions
        self._written: set[str] = set()
        self._explained: dict[tuple[str, str], str] = {}

    def of(self, model: JsonSchemaValue, path: str, types: str = "") -> Iterator[str]:
        rows = ["| key | value | default | meaning |", "| --- | --- | --- | --- |"]
        shared: dict[str, list[str]] = {}
        for key, field in model["properties"].items():
            meaning = field.get("description", "")
            if (where := self._explained.setdefault((key, meaning), _link(model))) != _link(model) and meaning:
                shared.setdefault(where, []).append(f"`{key}`")
            else:
                default = "required" if key in model.get("required", ()) else _default(field)
                cells = (f"`{key}`", self._value(field), default, meaning)
                rows.append(f"| {' | '.join(cell.replace('|', '&#124;') for cell in cells)} |")
        opening = [f"Under `{path}`{types}." if path else "The top level."]
        if others := [f"{_listed(keys, 'and')} as in {where}" for where, keys in shared.items()]:
            opening.append(f"It also takes {', and '.join(others)}.")
        yield from (f"## {_heading(model)}", " ".join(opening), "\n".join(rows))
        for key, field in model["properties"].items():
            yield from self._within(field, f"{path}.{key}".lstrip("."))

    def _within(self, node: JsonSchemaValue, path: str, types: str = "") -> Iterator[str]:
        if (model := self._model(node)) and node["$ref"] not in self._written:
            self._written.add(node["$ref"])
            yield from self.of(model, path, types)
        for choice in node.get("anyOf", ()):
            yield from self._within(choice, path)
        for target, names in _types(node).items():
            yield from self._within({"$ref": target}, path, f", with the `type` {_listed(names, 'or')}")
        if entry := node.get("items"):
            yield from self._within(entry, f"{path}[]")
        if entry := _entry(node):
            yield from self._within(entry, f"{path}.NAME")

    def _value(self, node: JsonSchemaValue) -> str:
        if "$ref" in node:
            model = self._model(node)
            return _link(model) if model else self._value(self._definitions[node["$ref"].removeprefix(DEFINITIONS)])
        if "title" in node:
            return str(node["title"])
        if choices := node.get("anyOf") or [{"$ref": target} for target in _types(node)]:
            return " or ".join(dict.fromkeys(self._value(each) for each in choices if each.get("type") != "null"))
        if "enum" in node or "const" in node:
            return _listed([f"`{each}`" for each in node.get("enum") or [node["const"]]], "or")
        if entry := node.get("items"):
            return "list" if entry.get("type") == "string" else f"list of {self._value(entry)}"
        if entry := _entry(node):
            return f"{self._value(entry)}, by name" if entry.keys() & {"$ref", "allOf"} else "mapping"
        if {"minimum", "maximum"} <= node.keys():
            return f"{node['minimum']:,} to {node['maximum']:,}"
        return _WORDS.get(kind := str(node.get("type", "value")), kind)

    def _model(self, node: JsonSchemaValue) -> JsonSchemaValue | None:
        found: JsonSchemaValue = self._definitions.get(node.get("$ref", "").removeprefix(DEFINITIONS), {})
        return found if "properties" in found else None


def _types(node: JsonSchemaValue) -> dict[str, list[str]]:
    """The models that `type` chooses from, each with the names that choose it."""
    names: dict[str, list[str]] = {}
    for case in node.get("allOf", ()):
        names.setdefault(case["then"]["$ref"], []).append(f"`{case['if']['properties']['type']['title']}`")
    return names


def _entry(node: JsonSchemaValue) -> JsonSchemaValue | None:
    entry = next(iter(node.get("patternProperties", {}).values()), node.get("additionalProperties"))
    return entry if isinstance(entry, dict) else None


def _default(field: JsonSchemaValue) -> str:
    if (value := field.get("default")) in (None, [], {}):
        return ""
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _heading(model: JsonSchemaValue) -> str:
    name = model["title"].removesuffix("Settings") or model["title"]
    return re.sub(r"(?<=[a-z])[A-Z]", lambda capital: f" {capital[0].lower()}", name)


def _link(model: JsonSchemaValue) -> str:
    return f"[{_heading(model)}](#{_heading(model).lower().replace(' ', '-')})"


def _listed(words: list[str], last: str) -> str:
    return f"{', '.join(words[:-1])} {last} {words[-1]}" if words[1:] else words[0]
