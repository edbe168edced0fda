"""Calls a view's `transform`, and keeps what goes wrong in it to one row."""

import importlib
import inspect
import math
import sys
import traceback
from collections.abc import Callable, Mapping
from decimal import Decimal
from functools import cached_property, partial, reduce
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw

from cdc.errors import FatalError, TransientError
from cdc.retry import attempts
from cdc.schema import Type
from cdc.settings import did_you_mean
from cdc.view_settings import search_folders

_decode = msgspec.json.Decoder(float_hook=Decimal).decode
_UNKNOWN = Type("json", "json")
_PLAIN = (str, int, bool, type(None))
_MAX_MESSAGE_LENGTH = 500
RETRY_SECONDS = 2  # for one call. After that its caller starts over, which repeats a whole batch or comparison.
_LONGEST_PAUSE_SECONDS = 0.5


class Transform:
    """Calls a user's function with a row as Python values, and encodes what it returns. No number is rounded."""

    def __init__(self, reference: str, folder: Path | None) -> None:
        self._reference = reference
        self._module, _, self._name = reference.partition(":")
        self._folders = search_folders(folder)

    @cached_property
    def function(self) -> Callable[[dict[str, Any]], object]:
        """Raises FatalError if there is none that can be called with a row, and TransientError if its module does."""
        steps = [*self._module.split("."), *self._name.split(".")]
        if not all(step.isidentifier() for step in steps) or self._module.endswith(".py"):
            remedy = "For the function tidy in rules.py, write rules:tidy."
            raise FatalError(f"'{self._reference}' is not of the form module:function.", remedy)
        module = self._import()
        try:
            function: Any = reduce(getattr, self._name.split("."), module)
        except AttributeError:
            names = [name for name, value in vars(module).items() if callable(value) and not name.startswith("_")]
            place = getattr(module, "__file__", None) or "built in"
            remedy = did_you_mean(self._name, names)
            raise FatalError(f"{self._module} ({place}) has no {self._name}.", remedy) from None
        if not _takes_a_row(function):
            remedy = f"Write it as `def {steps[-1]}(row):`, and return a dict or None."
            raise FatalError(f"{self._reference} is not a plain function of one argument.", remedy)
        return function  # type: ignore[no-any-return]

    def __call__(self, row: bytes, of_type: Type) -> bytes | None:
        """Raises ValueError with the reason to reject the row, and TransientError if the function keeps doing so."""
        try:
            result = self._call(row, of_type)
        except TransientError as error:
            result = _retry(partial(self._call, row, of_type), error)
        if result is None:
            return None
        if not isinstance(result, Mapping):
            raise ValueError(f"{self._reference} returned {type(result).__name__}, and must return a dict or None")
        try:
            return msgspec.json.encode(_encodable(result, of_type))
        except Exception as error:  # noqa: BLE001 - the user's objects run code too
            raise ValueError(f"{self._reference} returned what JSON cannot hold: {_message(error)}") from None

    def _call(self, row: bytes, of_type: Type) -> object:
        """Decodes the row for each call, since the function may change what it is given."""
        function, values = self.function, _with_numbers(_decode(row), of_type)
        try:
            return function(values)
        except KeyboardInterrupt:
            raise
        except TransientError as error:
            raise TransientError(f"The transform {self._reference} raised {self._describe(error)}.") from None
        except BaseException as error:  # noqa: BLE001 - the user's code, which may even call sys.exit
            raise ValueError(f"{self._reference} raised {self._describe(error)}") from None

    def _import(self) -> object:
        # At the end, so that a file beside the pipeline cannot take the place of an installed module.
        sys.path.extend(folder for folder in self._folders if folder not in sys.path)
        importlib.invalidate_caches()
        try:
            return importlib.import_module(self._module)
        except TransientError as error:
            raise TransientError(f"Importing {self._module} raised {self._describe(error)}.") from None
        except (Exception, SystemExit) as error:  # noqa: BLE001 - importing runs the user's code
            if isinstance(error, ModuleNotFoundError) and f"{self._module}.".startswith(f"{error.name}."):
                remedy = f"Install it, or put {self._module.replace('.', '/')}.py in {' or '.join(self._folders)}."
                raise FatalError(f"There is no module {self._module}.", remedy) from None
            problem = f"Importing {self._module} raised {self._describe(error)}."
            raise FatalError(problem, "Correct the module, or install what it needs.") from None

    def _describe(self, error: BaseException) -> str:
        """Names the error, with the last line of the user's own module that it passed through."""
        frames = list(traceback.walk_tb(error.__traceback__))[1:]
        own = [(frame, line) for frame, line in frames if frame.f_globals.get("__name__") == self._module]
        place = ""
        if not isinstance(error, SyntaxError) and (own or frames):  # that one names its own place
            frame, line = (own or frames)[-1]
            place = f" at {Path(frame.f_code.co_filename).name}:{line}"
        return f"{type(error).__name__}{place}: {_message(error)}".removesuffix(": ")


def _retry(call: Callable[[], object], failure: TransientError) -> object:
    for _ in attempts(RETRY_SECONDS, _LONGEST_PAUSE_SECONDS):
        try:
            return call()
        except TransientError as error:
            failure = error
    raise failure


def _message(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:  # noqa: BLE001 - the user's own exception class
        text = ""
    return text[:_MAX_MESSAGE_LENGTH].encode(errors="backslashreplace").decode().rstrip(".")


def _takes_a_row(function: Any) -> bool:
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        return False
    try:
        inspect.signature(function).bind({})
    except TypeError:
        return False
    except ValueError:  # built in, with no signature to read
        pass
    return True


def _with_numbers(value: Any, of_type: Type) -> Any:
    """Gives each numeric column a `Decimal` or a `float`, whether the event has it as a number or a string."""
    if isinstance(value, list):
        return [_with_numbers(each, of_type) for each in value] if of_type.element else value
    if of_type.element:
        return value if isinstance(value, str) and value.startswith("[") else _with_numbers(value, of_type.element)
    if isinstance(value, dict):
        for field in of_type.fields:
            if field.name in value:
                value[field.name] = _with_numbers(value[field.name], field.type)
    elif value is not None and of_type.kind in ("decimal", "float"):
        return Decimal(value) if of_type.kind == "decimal" else float(value)
    return value


def _encodable(value: Any, of_type: Type) -> Any:
    if type(value) in _PLAIN:
        return value
    while of_type.element:
        of_type = of_type.element
    if isinstance(value, float):  # msgspec would write null for NaN
        return float(value) if math.isfinite(value) else str(Decimal(value))
    if isinstance(value, Decimal):
        if not value.is_finite():
            return "NaN" if value.is_nan() else str(value)
        return f"{value:f}" if of_type.kind == "decimal" else Raw(str(value))
    if isinstance(value, Mapping):
        types = {field.name: field.type for field in of_type.fields}
        return {_name(name): _encodable(each, types.get(name, _UNKNOWN)) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_encodable(each, of_type) for each in value]
    if isinstance(value, set | frozenset):
        raise TypeError("a set has another order in each process, so return sorted(...) of it")
    return _encodable(msgspec.to_builtins(value, builtin_types=[Decimal], order="deterministic"), of_type)


def _name(name: object) -> str:
    plain = name if type(name) is str else msgspec.to_builtins(name)
    if type(plain) not in (str, int):
        raise TypeError(f"a field's name must be a string, not {type(name).__name__}")
    return str(plain)
