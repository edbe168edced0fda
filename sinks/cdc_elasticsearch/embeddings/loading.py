"""Loads each model when it is first needed, once for all the views of a sink."""

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

from msgspec import Struct
from pydantic import SecretStr

from cdc import FatalError, TransientError
from cdc_elasticsearch.embeddings.files import files_in, files_on_hub, needing_extra
from cdc_elasticsearch.embeddings.model import EmbeddingModel
from cdc_elasticsearch.embeddings.settings import ModelChoice, VectorSettings

LOADING_SECONDS = 10  # for which a caller waits at first. A view's loop must go on during a long download.


class ModelIdentity(Struct, frozen=True, omit_defaults=True):
    """The model that an index was made for. The index stores it, so that judging a vector needs no model."""

    fingerprint: str
    dimensions: int
    revision: str | None = None


class StillLoading(TransientError):
    """The model is being downloaded or read, in a thread of its own."""


class LazyModel:
    """A model that stays in memory from its first use for as long as this object does."""

    def __init__(self, name: str, load: Callable[[], EmbeddingModel]) -> None:
        self._name = name
        self._load = load
        self._loading: Future[EmbeddingModel] | None = None
        self._wait_until = 0.0
        self._lock = threading.Lock()

    def get(self) -> EmbeddingModel:
        """Raises `StillLoading`, or why it cannot be loaded. The next call then tries again."""
        with self._lock:
            if (loading := self._loading) is None:
                loading = self._loading = Future()
                self._wait_until = time.monotonic() + LOADING_SECONDS
                threading.Thread(target=self._run, args=[loading], daemon=True).start()
        if not wait([loading], max(0.5, self._wait_until - time.monotonic())).done:
            raise StillLoading(f"{self._name} is still being downloaded or loaded.")
        if loading.exception():
            self._loading = None
        return loading.result()

    def forget(self) -> None:
        self._loading = None

    def _run(self, loading: Future[EmbeddingModel]) -> None:
        try:
            loading.set_result(self._load())
        except BaseException as error:  # noqa: BLE001 - `get` raises it
            loading.set_exception(error)


class SinkModels:
    """The models of one sink's views, and those of their earlier indexes."""

    def __init__(self, configured: Iterable[VectorSettings], folder: Path) -> None:
        # An index stores no key. Its service is given the one that the file now has for that URL.
        self._keys = {each.url: each.api_key for each in configured if each.api_key}
        self._folder = folder
        self._models: WeakValueDictionary[tuple[ModelChoice, SecretStr | None], LazyModel] = WeakValueDictionary()
        self._lock = threading.Lock()

    def model(self, settings: VectorSettings, revision: str | None = None) -> LazyModel:
        """`revision` is the one that an index has recorded."""
        choice = settings.choice._replace(revision=revision or settings.revision)
        key = settings.api_key or self._keys.get(settings.url)
        with self._lock:
            lazy = LazyModel(f"The model {choice.model}", lambda: self._load(choice, key))
            return self._models.setdefault((choice, key), lazy)

    def pin(self, settings: VectorSettings, lazy: LazyModel) -> None:
        """Lets a loaded model also be found by the revision that it turned out to have."""
        if revision := lazy.get().revision:
            with self._lock:
                self._models.setdefault((settings.choice._replace(revision=revision), None), lazy)

    def has_changed(self, settings: VectorSettings, fingerprint: str) -> bool:
        """Whether its folder now holds another model. A machine that cannot read the folder cannot tell."""
        return self.folder_fingerprint(settings) not in (None, fingerprint)

    def folder_fingerprint(self, settings: VectorSettings) -> str | None:
        if settings.choice.is_folder:
            with suppress(FatalError, OSError):
                return files_in(self._folder / settings.model, "").fingerprint
        return None

    def _load(self, choice: ModelChoice, key: SecretStr | None) -> EmbeddingModel:
        """The libraries are imported only here, since every command loads the sinks."""
        if choice.url:
            from cdc_elasticsearch.embeddings.service import EmbeddingService

            return EmbeddingService(choice, key)
        name = f"The model {choice.model}"
        with needing_extra():
            from cdc_elasticsearch.embeddings.local import LocalModel

            if choice.is_folder:
                return LocalModel(name, files_in(self._folder / choice.model, name))
            return LocalModel(name, files_on_hub(choice.model, name, choice.revision))
