"""Reads a pipeline file, fills in its variables and secrets, and reports each mistake with its line."""

import codecs
import re
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from cdc.errors import ConfigError, KeyPath

MAX_SECRET_BYTES = 64 << 10


def read_secret(path: Path) -> str:
    """Reads a file, less the byte order mark and final line breaks that editors add. Errors never quote it."""
    try:
        # A pipe could block for ever, and each process of `cdc run` reads the file again.
        if not stat.S_ISREG(path.stat().st_mode):
            raise ConfigError(f"{path} is not a regular file.", "Name a file that holds only the value.")
        with path.open("rb") as file:
            content = file.read(MAX_SECRET_BYTES + 1)
    except OSError as error:
        remedy = "Check that this user may read it. A relative path starts at the pipeline file's folder."
        raise ConfigError(f"cannot read {path}: {error.strerror}.", remedy) from None
    except ValueError:
        raise ConfigError("a file's path cannot hold this character.") from None
    if len(content) > MAX_SECRET_BYTES:
        remedy = "Name a file of only the value."
        raise ConfigError(f"{path} is larger than the limit of {MAX_SECRET_BYTES >> 10} KB.", remedy)
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = content.decode(encoding).rstrip("\r\n")
    except UnicodeError:
        text = None
    if text is None or "\0" in text:  # C libraries would end the value at a NUL
        raise ConfigError(f"{path} is not UTF-8 text.", "Save it as UTF-8.")
    if not text:
        raise ConfigError(f"{path} is empty.", "Write the value into it.")
    return text


MAX_BYTES = 1 << 20
MAX_VALUES = 100_000
MAX_DEPTH = 64
MAX_CHARACTERS = 16 << 20

_TAG = "tag:yaml.org,2002:"
_VARIABLE = re.compile(
    r"""\$\$\{ | \$\{ (?:
        (?P<name>[A-Za-z_]\w*) (?: :- (?P<default>(?:(?!\$\{)[^}])*) )? \}
        | file: (?!-) (?P<path>(?:(?!\$\{)[^}] | \$\{\w+\})+) \}
    )?""",
    re.ASCII | re.VERBOSE,
)
# With a space missing after its colon, a value becomes part of its key, and that value may be a password.
_RUN_ON = re.compile(r"(?<=[:=\s]).+", re.DOTALL)
# And a password that starts with * or ! is mistaken for an alias or a tag, which the parser would name.
_ALIAS_OR_TAG = re.compile(r"(?<=undefined alias).*|(?<=tag handle).*")


class PipelineFile:
    """The YAML as plain values, with the line of each key."""

    def __init__(self, filename: str, content: bytes, environment: Mapping[str, str]) -> None:
        self.filename = filename
        self.folder = Path(filename).absolute().parent
        self.content = content
        self._environment = environment
        self._lines: dict[KeyPath, int] = {}
        self._count = self._characters = 0
        self._yaml = YAML(typ="safe", pure=True)
        self._yaml.composer.warn_double_anchors = False  # the warning quotes both lines
        self.data = self._value(self._parse(), ())

    def locate(self, at: KeyPath) -> str:
        """Returns `file:line: the.key`, with the line of the nearest key that the file has."""
        line = next((self._lines[at[:end]] for end in range(len(at), 0, -1) if at[:end] in self._lines), 1)
        keys = ".".join(_RUN_ON.sub("...", step) for step in at if isinstance(step, str))
        return f"{self.filename}:{line}: {keys}" if keys else f"{self.filename}:{line}"

    def error(self, at: KeyPath, problem: str, remedy: str = "") -> ConfigError:
        return ConfigError(f"{self.locate(at)}: {problem}", remedy)

    def _parse(self) -> Node:
        if len(self.content) > MAX_BYTES:
            raise self.error((), f"the file is larger than the limit of {MAX_BYTES >> 20} MB.")
        try:
            root: Node | None = self._yaml.compose(self.content)
        except MarkedYAMLError as error:
            # Not the parser's own text: that quotes the line, which may hold a password.
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            problem = _ALIAS_OR_TAG.sub("", str(error.problem)).removeprefix("but ")
            raise ConfigError(
                f"{self.filename}:{line}: this is not valid YAML: {problem}.",
                "Indent with spaces, and quote a value that starts with * or {, or holds ': ' or, inside {}, a ${VAR}.",
            ) from None
        except YAMLError:
            problem = f"{self.filename}: this is not UTF-8 text, or holds a control character."
            raise ConfigError(problem, "Save it as UTF-8.") from None
        except (ValueError, OverflowError, AssertionError):  # the parser lets these through
            raise ConfigError(f"{self.filename}: a \\U escape or the %YAML version is out of range.") from None
        except RecursionError:
            raise self.error((), f"the file nests deeper than {MAX_DEPTH} levels.") from None
        if not isinstance(root, MappingNode):
            raise self.error((), "expected the keys name, kafka, connectors and sinks.")
        return root

    def _value(self, node: Node, at: KeyPath) -> Any:
        self._count_value(at, len(at))
        if isinstance(node, MappingNode):
            result = {}
            for key, (line, value) in self._entries(node, at, len(at)).items():
                self._lines[(*at, key)] = line
                result[key] = self._value(value, (*at, key))
            return result
        if isinstance(node, SequenceNode):
            self._lines |= {(*at, index): item.start_mark.line + 1 for index, item in enumerate(node.value)}
            return [self._value(item, (*at, index)) for index, item in enumerate(node.value)]
        self._count_text(at, node.value)
        if isinstance(node, ScalarNode) and node.style == "|":  # so that a mistake in SQL is found on its own line
            self._lines |= {
                (*at, n): node.start_mark.line + 2 + n for n in range(min(node.value.count("\n") + 1, 1000))
            }
        kind = str(node.tag).removeprefix(_TAG)
        if kind in ("str", "timestamp", "value"):
            return self._filled(node.value, at)
        try:
            if kind in ("null", "bool", "int", "float"):
                value = self._yaml.constructor.construct_object(node)
                # 007, 1.10 and True stay as written: a password keeps its spelling, and a number is parsed later.
                return value if value is None or str(value).lower() == node.value else node.value
        except (ValueError, KeyError, IndexError):
            pass
        raise self.error(at, "this value, or its !tag, cannot be read.", "Put it in quotes.")

    def _entries(self, node: Node, at: KeyPath, depth: int) -> dict[str, tuple[int, Node]]:
        """Returns a mapping's entries. Its own keys override those that `<<` merges in."""
        self._count_value(at, depth)
        if not isinstance(node, MappingNode):
            raise self.error(at, "'<<' can only merge mappings.")
        merged: dict[str, tuple[int, Node]] = {}
        own: dict[str, tuple[int, Node]] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key.value, str):
                raise self.error(at, "a key must be plain text.", "Quote a value that starts with {, such as '{id}'.")
            if key.tag == _TAG + "merge":
                for other in value.value if isinstance(value, SequenceNode) else [value]:
                    merged = self._entries(other, at, depth + 1) | merged
            elif key.value in own:
                self._lines[(*at, key.value)] = line
                first = own[key.value][0]
                raise self.error((*at, key.value), f"this key is repeated: it is also on line {first}.", "Keep one.")
            else:
                own[key.value] = (line, value)
        return merged | own

    def _count_value(self, at: KeyPath, depth: int) -> None:
        self._count += 1
        if self._count > MAX_VALUES or depth > MAX_DEPTH:
            raise self.error(at[:1], f"the file expands to over {MAX_VALUES} values or {MAX_DEPTH} levels.")

    def _count_text(self, at: KeyPath, text: str) -> None:
        self._characters += len(text)
        if self._characters > MAX_CHARACTERS:
            raise self.error(at[:1], f"the file expands to over {MAX_CHARACTERS >> 20} MB of text.")

    def _filled(self, text: str, at: KeyPath) -> str:
        return _VARIABLE.sub(
            lambda match: self._file(match["path"], at) if match["path"] else self._variable(match, at), text
        )

    def _file(self, path: str, at: KeyPath) -> str:
        found = self.folder / self._filled(path, at).strip()
        try:
            text = read_secret(found)
        except ConfigError as error:
            raise self.error(at, error.problem, error.remedy) from None
        self._count_text(at, text)
        return text

    def _variable(self, match: re.Match[str], at: KeyPath) -> str:
        if match[0] == "$${":
            return "${"
        name, default = match["name"], match["default"]
        if name is None:
            problem = "expected ${NAME} or ${NAME:-default}, not nested, or ${file:PATH}."
            raise self.error(at, problem, "Write $${ for a literal ${.")
        value = self._environment.get(name) or default
        if value is None:
            state = "is empty" if name in self._environment else "is not set"
            raise self.error(at, f"the environment variable {name} {state}.", f"Set it, or write ${{{name}:-default}}.")
        return value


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


def validated(file: PipelineFile, model: type[Model], data: object, at: KeyPath) -> Model:
    try:
        return model.model_validate(data, context={"folder": file.folder})
    except ValidationError as error:
        raise ConfigError("\n".join(_describe(file, each, at) for each in error.errors())) from None


def _describe(file: PipelineFile, error: ErrorDetails, at: KeyPath) -> str:
    place = (*at, *(step for step in error["loc"] if step != "[key]"), *error.get("ctx", {}).get("at", ()))
    return f"{file.locate(place)}: {_PLAIN_MESSAGES.get(error['type'], error['msg'])}"
