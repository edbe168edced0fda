"""What a pipeline file says of any sink and any view. Each type of sink extends these models."""

import ast
import hashlib
import importlib.util
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Annotated, Any, Literal, Self, cast, get_args

import msgspec
from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, PrivateAttr, WithJsonSchema

from cdc.settings import SCALAR, AnyCase, ColumnNames, Name, Settings, any_case, did_you_mean, invalid
from cdc.topic_names import is_topic_name

Operator = Literal["in", "not_in", "gt", "gte", "lt", "lte"]

_OPERATORS = {"eq": "in", "ne": "not_in", **{name: name for name in get_args(Operator)}}


@dataclass(frozen=True)
class Condition:
    """One test of a `where:`. Its values stay text until the column's type is known.

    `in` and `not_in` take any number of values, where None is NULL. The others take one, and no NULL passes them.
    So `not_in` is the exact opposite of `in`: unlike in SQL, NULL passes it unless it is listed.
    """

    column: str
    operator: Operator
    values: tuple[str | None, ...]

    def __str__(self) -> str:
        """Writes it as in a pipeline file."""
        texts = ["null" if each is None else _as_yaml(each) for each in self.values]
        value = texts[0] if len(texts) == 1 else f"[{', '.join(texts)}]"
        operator = "ne" if self.operator == "not_in" and len(texts) == 1 else self.operator
        return f"{{{_as_yaml(self.column)}: {value if operator == 'in' else f'{{{operator}: {value}}}'}}}"


def _as_yaml(text: str) -> str:
    return text if re.fullmatch(r"[\w.+-]+", text) and text != "null" else msgspec.json.encode(text).decode()


def _conditions(where: object) -> tuple[Condition, ...]:
    if not isinstance(where, dict):
        raise invalid("expected columns with conditions, such as {active: true, price: {gt: 0}}.")
    conditions = []
    for column, test in where.items():
        if test == {}:
            raise invalid("must not be empty.", column)
        for spelling, value in (test if isinstance(test, dict) else {"in": test}).items():
            conditions.append(_condition(column, spelling, value))
    return tuple(sorted(conditions, key=lambda each: (each.column, each.operator)))


def _condition(column: str, spelling: str, value: object) -> Condition:
    if (operator := _OPERATORS.get(spelling.lower())) is None:
        raise invalid(f"unknown comparison. {did_you_mean(spelling, _OPERATORS)}", column, spelling)
    if operator not in ("in", "not_in") and (value is None or isinstance(value, list)):
        raise invalid("expected one value to compare with.", column, spelling)
    values = value if isinstance(value, list) else [value]
    if not values or any(isinstance(each, dict | list) for each in values):
        raise invalid("expected a value, or a list of values.", column, spelling)
    texts = (each if each is None or isinstance(each, str) else str(each).lower() for each in values)
    return Condition(column, cast(Operator, operator), tuple(texts))


_VALUE = {"anyOf": [SCALAR, {"type": "null"}]}
_VALUES = {"anyOf": [_VALUE, {"type": "array", "items": _VALUE, "minItems": 1}]}
_COMPARISONS = {
    "type": "object",
    "properties": dict.fromkeys(_OPERATORS, _VALUES),
    "propertyNames": {"pattern": f"^({any_case('|'.join(_OPERATORS))})$"},
    "minProperties": 1,
}
_WRITTEN = {"title": "conditions", "type": "object", "additionalProperties": {"anyOf": [_VALUES, _COMPARISONS]}}

Where = Annotated[tuple[Condition, ...], PlainValidator(_conditions), WithJsonSchema(_WRITTEN)]


@dataclass(frozen=True)
class TransformCode:
    """The transform's module and the user's modules that it imports. An edit of them counts as an edit of the view."""

    digest: str  # less comments and layout
    written: frozenset[str]  # the names that it gives to fields, as in {"name": ...} and row["name"] = ...
    read: frozenset[str]  # the strings that it has in any other place

    @property
    def strings(self) -> frozenset[str]:
        return self.written | self.read


def search_folders(folder: Path | None) -> list[str]:
    """Where a transform's module may lie, if it is not installed."""
    return list(dict.fromkeys(str(each.absolute()) for each in (folder, Path()) if each))


def code_of(reference: str, folder: Path | None) -> TransformCode | None:
    """Finds a transform's source without running it. None if it has no source."""
    importlib.invalidate_caches()
    module, folders = reference.partition(":")[0], search_folders(folder)
    waiting, seen, sources = [module], set(), {}
    nodes: list[ast.AST] = []
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        if (spec := _find(name, module.partition(".")[0], folders)) is None:
            continue
        waiting.append(name.rpartition(".")[0])  # importing a module runs its package
        # One that cannot be read or parsed cannot be imported either, which `check` reports.
        with suppress(OSError, SyntaxError, ValueError, RecursionError):
            if spec.origin and spec.origin.endswith(".py"):
                tree = ast.parse(Path(spec.origin).read_bytes())
                sources[name] = ast.unparse(tree)
                waiting += _imports(tree, spec.parent or "")
                nodes += ast.walk(tree)
    digest = hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()[:16]
    return TransformCode(digest, *_strings(nodes)) if sources else None


def _strings(nodes: Sequence[ast.AST]) -> tuple[frozenset[str], frozenset[str]]:
    """Returns the strings that the code writes as a field's name, and all its other strings."""
    keys = {key for node in nodes if isinstance(node, ast.Dict) for key in node.keys}
    keys |= {node.slice for node in nodes if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)}
    texts = {node: node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    written = {text for node, text in texts.items() if node in keys}
    written |= {node.arg for node in nodes if isinstance(node, ast.keyword) and node.arg}
    return frozenset(written), frozenset(text for node, text in texts.items() if node not in keys)


def _find(name: str, own_package: str, folders: Sequence[str]) -> ModuleSpec | None:
    """Finds a module, but only in the transform's own package or these folders: a library is not part of a view."""
    top, *rest = name.split(".")
    if not top.isidentifier() or top in sys.stdlib_module_names or top in ("cdc", "__main__"):
        return None
    spec = None
    if top == own_package:
        with suppress(ValueError):  # it is imported, and has no spec
            spec = importlib.util.find_spec(top)
    spec = spec or PathFinder.find_spec(top, folders)
    for step in rest:
        places = list(spec.submodule_search_locations or ()) if spec else []
        if not places or (spec := PathFinder.find_spec(step, places)) is None:
            return None
    if spec is None:
        return None
    return ModuleSpec(name, None, origin=spec.origin, is_package=spec.submodule_search_locations is not None)


def _imports(tree: ast.Module, package: str) -> Iterator[str]:
    """Yields each imported name that may be a module."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (base, *(f"{base}.{alias.name}" for alias in node.names))


TopicFormat = Literal["debezium", "json"]


class ShapeSettings(Settings):
    """The keys that shape a view's rows, which are applied in this order."""

    where: Where = Field(default=(), description="[Conditions](../guides/shaping.md#where) that a row must pass.")
    columns: ColumnNames = Field(default=(), description="The columns to store. The default is all of them.")
    rename: Mapping[str, str] = Field(default={}, description="Each column's name in the view, as `{COLUMN: NAME}`.")
    transform: str | None = Field(
        default=None,
        description="[A Python function](../guides/shaping.md#transform) that each row passes through, as "
        "`module:function`.",
    )

    _code: TransformCode | None = PrivateAttr(None)

    def model_post_init(self, context: Any, /) -> None:
        if self.transform:
            self._code = code_of(self.transform, (context or {}).get("folder"))

    @property
    def code(self) -> TransformCode | None:
        return self._code

    @property
    def used_fields(self) -> tuple[str, ...]:
        """The fields that a sink's own keys name, such as a routing column. A transform must return them."""
        return ()

    @property
    def unique_fields(self) -> tuple[str, ...]:
        """The fields in which a sink needs any two rows to differ, if there are any. `check` looks for their index."""
        return ()

    @property
    def shaping(self) -> dict[str, Any]:
        """The shaping keys that are set, and a digest of the transform's code, as JSON. A generation stores them."""
        given = {name: value for name in ShapeSettings.model_fields if (value := getattr(self, name))}
        given |= {"code": self._code.digest} if self._code else {}
        return msgspec.json.decode(msgspec.json.encode(given), type=dict[str, Any])

    @classmethod
    def from_shaping(cls, shaping: Mapping[str, Any], folder: Path | None = None) -> Self:
        """The settings that a stored `shaping` describes. The transform's code may have changed since."""
        given = {name: value for name, value in shaping.items() if name in cls.model_fields}
        where = msgspec.convert(given.pop("where", ()), tuple[Condition, ...])
        return cls.model_validate(given, context={"folder": folder}).model_copy(update={"where": where})


def _topic_name(name: str) -> str:
    if not is_topic_name(name):
        raise invalid("a topic's name is 1 to 249 letters, digits, '.', '_' or '-'.")
    return name


def _distinct(names: tuple[str, ...]) -> tuple[str, ...]:
    if len(set(names)) < len(names):
        raise invalid("a column is named twice.")
    return names


class ForeignTopic(Settings):
    """A topic that someone else writes. What is left out is found from its records."""

    topic: Annotated[str, AfterValidator(_topic_name)] = Field(description="The topic's name. It is only ever read.")
    format: Annotated[TopicFormat | None, AnyCase] = Field(
        None, description="The records' format. By default it is detected from the newest 200 records."
    )
    key: Annotated[ColumnNames, AfterValidator(_distinct)] = Field(
        (),
        description="The key's columns, in the order that ids use. By default they are detected like `format`."
        " A key that is a single value is then `id` if the rows hold it there, and otherwise `key`.",
    )

    @property
    def asked(self) -> str:
        return self.model_dump_json(include={"format", "key"}, exclude_defaults=True)


def _source(value: object) -> object:
    """Picks the form first, or a mistake in one would be reported against both."""
    if isinstance(value, dict):
        return ForeignTopic.model_validate(value)
    if isinstance(value, list | bool):
        raise invalid("expected a table's name, or {topic: NAME}.")
    return value


class ViewSettings(ShapeSettings):
    """The keys of one view. Each type of sink extends them."""

    source: Annotated[str | ForeignTopic, BeforeValidator(_source)] = Field(
        alias="from",
        description="[A table, a document or a stream](configuration.md#views), or a topic that someone else writes.",
    )


class SinkSettings(Settings):
    """The keys of one entry under `sinks:`. Each type of sink extends them."""

    type: Annotated[str, AnyCase] = Field(description="The kind of store.")
    views: Mapping[Name, ViewSettings] = Field(min_length=1, description="What the store holds.")
