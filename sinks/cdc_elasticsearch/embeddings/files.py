"""Finds a local model's files, in a folder or on Hugging Face, and reads how they say to use it."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from cdc import FatalError, TransientError
from cdc.settings import digest

T = TypeVar("T")

POOLINGS = ("cls", "mean", "max", "mean_sqrt_len_tokens", "lasttoken")
_POOLING_FLAGS = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
_GRAPHS = ("onnx/model.onnx", "model.onnx")
_MODULES = "modules.json"
_SETTINGS = (_MODULES, "*config.json")
_NO_LIMIT = 1_000_000  # a tokenizer with no limit states a huge one
_EXPORT = "Choose a model that has them, or save this one to a folder with sentence-transformers' ONNX backend."


class _Module(Struct):
    """One step of a sentence-transformers model."""

    type: str
    path: str = ""


class ModelUsage(Struct, frozen=True):
    """What a model's settings say about the text that goes in, and the vector that comes out."""

    max_tokens: int
    lower_case: bool
    pooling: str
    normalize: bool


@dataclass(frozen=True)
class ModelFiles:
    """All that a local model is made of."""

    graph: Path
    tokenizer: Path
    usage: ModelUsage
    revision: str | None = None

    @property
    def fingerprint(self) -> str:
        """Of what the files hold, so that neither a copy nor a commit that leaves them alone makes a new model."""
        files = [self.graph, *sorted(self.graph.parent.glob(f"{self.graph.name}?data")), self.tokenizer]
        return digest(self.usage, [_file_digest(each, (of := each.stat()).st_size, of.st_ctime_ns) for each in files])


@lru_cache(64)
def _file_digest(path: Path, *_state: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def needing_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        remedy = "Install Headrace with its `vectors` extra: pip install '.[vectors]' in a clone."
        raise FatalError(f"A local model needs the package {error.name}.", remedy) from None


def files_in(folder: Path, name: str, settings: Path | None = None, revision: str | None = None) -> ModelFiles:
    """`name` starts each message. `settings` is another folder to take those from."""
    if not folder.is_dir():
        raise FatalError(f"{name} is not a folder.", "A relative path starts at the pipeline file's folder.")
    graph = next((folder / each for each in _GRAPHS if (folder / each).is_file()), None)
    if graph is None or not (tokenizer := folder / "tokenizer.json").is_file():
        raise FatalError(f"{name} lacks onnx/model.onnx or tokenizer.json.", _EXPORT)
    return ModelFiles(graph, tokenizer, _usage(settings or folder, name), revision)


def files_on_hub(model: str, name: str, revision: str | None) -> ModelFiles:
    """A conversion to ONNX often lacks the settings, but names its original. The revision then has both commits."""
    own, _, original_revision = (revision or "").partition(" ")
    wanted = [*_SETTINGS, "tokenizer.json", *_GRAPHS[:1], f"{_GRAPHS[0]}?data"]
    folder = _download(model, name, own, wanted)
    if not (folder / _GRAPHS[0]).exists():
        folder = _download(model, name, folder.name, [*wanted, f"{_GRAPHS[1]}*"])
    original = str(_read(folder / "config.json", dict[str, Any], name, {}).get("_name_or_path", ""))
    if (folder / _MODULES).exists() or original.count("/") != 1 or original.startswith((".", "/")):
        return files_in(folder, name, revision=folder.name)
    settings = _download(original, f"{name} takes its settings from {original}, which", original_revision, _SETTINGS)
    return files_in(folder, name, settings, f"{folder.name} {settings.name}")


def _download(model: str, name: str, revision: str, patterns: Sequence[str]) -> Path:
    """Returns a folder that is named for its commit. A commit that is in the cache needs no network."""
    with needing_extra():
        from huggingface_hub import errors, snapshot_download
        from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()  # they would break the lines of the log
    try:
        return Path(snapshot_download(model, revision=revision or None, allow_patterns=list(patterns)))
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
        remedy = "Check `model` and `revision`. A private model needs HF_TOKEN, and a folder starts with . or /."
        raise FatalError(f"{name} is not on Hugging Face, or not open to us.", remedy) from None
    except Exception as error:  # its HTTP library's errors come through, and share no class with its own
        cause = error.strerror if isinstance(error, OSError) and error.strerror else type(error).__name__
        remedy = "Check `model`, the network, and that HF_HOME is writable. A folder needs no download."
        raise TransientError(f"{name} cannot be downloaded from Hugging Face: {cause}.", remedy) from error


def _usage(folder: Path, name: str) -> ModelUsage:
    if not (modules := _read(folder / _MODULES, list[_Module], name, [])):
        raise FatalError(
            f"{name} has no {_MODULES} and 1_Pooling/config.json, which say how to pool its output.", _EXPORT
        )
    kinds = [each.type.rpartition(".")[2] for each in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        remedy = "Only Transformer, Pooling and Normalize run locally. Serve this model, and give its `url`."
        raise FatalError(f"{name} has the modules {', '.join(kinds)}.", remedy)

    def config(path: Path) -> dict[str, Any]:
        return _read(path, dict[str, Any], name, {})

    pooling = config(folder / modules[1].path / "config.json")
    flags = (key.removeprefix("pooling_mode_") for key, value in pooling.items() if value is True and "_mode_" in key)
    modes = pooling.get("pooling_mode") or [_POOLING_FLAGS.get(flag, flag) for flag in flags]
    if (mode := " and ".join(map(str, modes)) if isinstance(modes, list) else modes) not in POOLINGS:
        raise FatalError(f"{name} pools by {mode or 'no stated method'}.", "Serve this model, and give its `url`.")

    own = config(folder / "sentence_bert_config.json")
    limits = [own.get("max_seq_length")]
    if not limits[0]:
        limits = [config(folder / "tokenizer_config.json").get("model_max_length")]
        limits += [config(folder / "config.json").get("max_position_embeddings")]
    if not (limit := min((each for each in limits if isinstance(each, int) and 8 <= each < _NO_LIMIT), default=0)):
        raise FatalError(f"{name} states no limit of tokens.", "Put max_seq_length in its sentence_bert_config.json.")
    return ModelUsage(limit, bool(own.get("do_lower_case")), mode, "Normalize" in kinds)


def _read(path: Path, shape: type[T], name: str, default: T) -> T:
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=shape) if path.exists() else default
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise FatalError(f"{name} has an unreadable {path.name}: {error}.", "Get the model's files again.") from None
