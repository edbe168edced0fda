"""The JSON Schema of a pipeline file, and the manual's reference, made from the settings' models."""

import json
import re
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any, get_args

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema

from cdc.config.plugins import Section, installed, load_plugin, stream_engine
from cdc.config.settings import PipelineSettings
from cdc.settings import TEXT, any_case

DEFINITIONS = "#/definitions/"

_VARIABLE = {**TEXT, "pattern": r"\$\{"}
_QUOTED = {
    "integer": {**TEXT, "pattern": r"^ *[-+]?\d[\d_]*(\.0+)? *$"},
    "number": {**TEXT, "pattern": r"^ *[-+]?[\d._]+([eE][-+]?\d+)? *$"},
    "boolean": {**TEXT, "pattern": f"^({any_case('true|false|yes|no|on|off|t|f|y|n|1|0')})$"},
}
_LINK = re.compile(r"\[([^]]+)\]\([^)]+\)")
_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


class _Generator(GenerateJsonSchema):
    """Writes defaults as users would, and gives fields no titles."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # a title then names a kind of value, such as a duration

    def encode_default(self, dft: Any) -> Any:
        if not isinstance(dft, timedelta):
            return super().encode_default(dft)
        seconds = dft.total_seconds()
        unit = next((unit for unit, length in _UNITS.items() if seconds and seconds % length == 0), "s")
        return f"{seconds / _UNITS[unit]:g}{unit}"


def plain_schema() -> JsonSchemaValue:
    """The schema that the reference is written from: each value has its own type, and descriptions are Markdown."""
    plugins = {section: _models(section) for section in get_args(Section)}
    engine = stream_engine()
    models: list[type[BaseModel]] = [PipelineSettings, engine.StreamSettings, engine.Settings]
    models += [model for kinds in plugins.values() for model in kinds.values()]
    found, schema = models_json_schema(
        [(model, "validation") for model in dict.fromkeys(models)],
        ref_template=DEFINITIONS + "{model}",
        schema_generator=_Generator,
    )
    references = {model: reference for (model, _), reference in found.items()}
    definitions = schema["$defs"]
    root = definitions.pop(references[PipelineSettings]["$ref"].removeprefix(DEFINITIONS))
    entries = {
        section: _by_type({name: references[model] for name, model in kinds.items()})
        for section, kinds in plugins.items()
    }
    for section, entry in (entries | {"streams": references[engine.StreamSettings]}).items():
        named = root["properties"][section]
        named["patternProperties"] = dict.fromkeys(named["patternProperties"], entry)
    root["properties"]["flink"] = {
        "description": root["properties"]["flink"]["description"],
        **references[engine.Settings],
    }
    text = json.dumps([root, definitions])  # a type with a schema of its own leaves its parts behind, unused
    return {
        **root,
        "definitions": {name: each for name, each in definitions.items() if f'{DEFINITIONS}{name}"' in text},
    }


def editor_schema() -> JsonSchemaValue:
    """The schema of the file as an editor sees it, before variables are filled in. All editors know draft 7."""
    about = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "A Headrace pipeline"}
    return about | _as_written(plain_schema())


def _models(section: Section) -> dict[str, type[BaseModel]]:
    return {kind: load_plugin(entry).Settings for kind, entry in sorted(installed(section).items())}


def _by_type(references: Mapping[str, JsonSchemaValue]) -> JsonSchemaValue:
    def has_type(name: str) -> JsonSchemaValue:
        return {"properties": {"type": {"title": name, "pattern": _spelt_like([name])}}, "required": ["type"]}

    return {
        "type": "object",
        "properties": {"type": {**TEXT, "enum": list(references)}},
        "required": ["type"],
        "allOf": [{"if": has_type(name), "then": reference} for name, reference in references.items()],
    }


def _spelt_like(words: list[str]) -> str:
    patterns = (any_case(re.sub(r"[^\w-]", r"\\\g<0>", word)).replace("_", "[-_ ]") for word in words)
    return f"^({'|'.join(patterns)})$"


def _as_written(plain: JsonSchemaValue) -> JsonSchemaValue:
    node = {key: value for key, value in plain.items() if key not in ("title", "format", "writeOnly")}
    notes = {key: node.pop(key) for key in ("description", "default") if key in node}
    if notes.get("default") in (None, [], {}):
        notes.pop("default", None)
    if "properties" in node:
        notes.pop("description", None)  # a model's docstring is for its programmers
    elif "description" in notes:
        notes["description"] = _LINK.sub(r"\1", notes["description"])
    if named := node.pop("patternProperties", None):
        [(pattern, entry)] = named.items()
        node |= {"propertyNames": {"pattern": pattern}, "additionalProperties": entry}
    for key in ("items", "additionalProperties"):
        if isinstance(node.get(key), dict):
            node[key] = _as_written(node[key])
    for key in {"properties", "definitions"} & node.keys():
        node[key] = {name: _as_written(each) for name, each in node[key].items()}
    for name in node.get("properties", {}).keys() - set(node.get("required", ())):
        node["properties"][name] = _any_of([node["properties"][name], {"type": "null"}])  # `key:` alone is the default
    return notes | _any_of(_spellings(node))


def _spellings(node: JsonSchemaValue) -> list[JsonSchemaValue]:
    kind = node.get("type")
    if "anyOf" in node:
        return [_as_written(each) for each in node["anyOf"]]
    if kind == "string" and ("enum" in node or "const" in node):
        return [node, {**TEXT, "pattern": _spelt_like(node.get("enum") or [node["const"]])}, _VARIABLE]
    if kind == "string":
        return [node, _VARIABLE] if "pattern" in node else [node | {"type": ["string", "number"]}]
    return [node, _QUOTED[kind], _VARIABLE] if isinstance(kind, str) and kind in _QUOTED else [node]


def _any_of(choices: list[JsonSchemaValue]) -> JsonSchemaValue:
    """Builds one flat `anyOf`, with the description and default outside it, where editors show them."""
    notes: JsonSchemaValue = {}
    flat: list[JsonSchemaValue] = []
    for choice in map(dict, choices):
        notes |= {key: choice.pop(key) for key in ("description", "default") if key in choice}
        flat += [each for each in choice.get("anyOf", [choice]) if each not in flat]
    return notes | (flat[0] if len(flat) == 1 else {"anyOf": flat})


_OPENING = """\
# Settings

Look up any key of the pipeline file here. [Configuration](configuration.md) has the rules for names, durations and
variables. Each section says where its keys go. For example, `brokers` and `history` go under `kafka`:

```yaml
kafka: {brokers: "localhost:9092", history: 3d}
```
<!-- `make reference` writes this page from the settings' models, so change a description there. -->"""

_WORDS = {"string": "text", "integer": "whole number", "boolean": "`true` or `false`", "object": "mapping"}


def reference() -> str:
    root = plain_schema()
    return "\n\n".join([_OPENING, *_Sections(root["definitions"]).of(root, "")]) + "\n"


class _Sections:
    """The reference's sections, one for each model. A key that models share is explained once."""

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
