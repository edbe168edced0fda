"""The interface between a topic and a store. Register a sink under the entry point `cdc.sinks`.

A plugin subclasses `Sink` and `View`, which come last, and `Inspector` if its views can be verified. For a
destination that holds no state, `cdc.stateless` has a smaller view.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from msgspec import Struct
from msgspec.structs import replace

from cdc.errors import FatalError, Finding, TransientError
from cdc.schema import Column, Schema
from cdc.stateless import StatelessView
from cdc.view_settings import SinkSettings, TopicFormat


class Change(Struct, frozen=True, gc=False):
    """An upsert of a whole row, or a delete if `row` is None. Key and row are JSON objects."""

    key: bytes
    version: int  # from 0 up
    row: bytes | None
    schema: Schema
    partition: int
    offset: int
    unstored: bytes | None = None  # a JSON object of the schema's `unstored` columns. These win over the row's.


class Batch(Struct, frozen=True):
    """The newest change of each key in a range of offsets, in each partition's order."""

    changes: Sequence[Change]
    spans: Mapping[int, range]  # the offsets that it covers in each partition
    deadline: float  # on the monotonic clock

    @classmethod
    def out_of_turn(cls, changes: Sequence[Change], deadline: float) -> "Batch":
        """A batch that repeats earlier changes. It covers no offset, so it cannot advance those that a store keeps."""
        unplaced = [replace(change, offset=-1) for change in changes]
        return cls(unplaced, {change.partition: range(0) for change in changes}, deadline)

    def require_fresh(self) -> None:
        """Call before each request. Stores forget deletes, so a long-delayed write could undo one."""
        if time.monotonic() > self.deadline:
            raise TransientError("A batch was held up for too long, and will be read again.")


class Rejection(Struct, frozen=True):
    """One row that the store will never take, with the store's own reason."""

    change: Change
    reason: str


class DetectedFormat(Struct, frozen=True):
    """How a topic that someone else writes is read. It is found once, so that no later record can change it."""

    asked: str  # the settings that it was found with
    format: TopicFormat
    key: tuple[Column, ...]
    partitions: int


class Origin(Struct, frozen=True, omit_defaults=True):
    """What a generation was filled from. When any of it changes, only a new generation can be right."""

    topic: str
    topic_id: str
    key_since: int
    reading: DetectedFormat | None = None


class Generation(Struct, frozen=True):
    """One build of a view from its topic, such as one index.

    Offsets belong to its `id`, which must change if the store loses its contents.
    """

    id: str  # letters, digits, - and _
    name: str  # as the store's users know it
    origin: Origin
    created_ms: int
    live: bool  # readers of the view see it; otherwise it is still being filled
    as_configured: bool  # it was made from the view's present settings
    restored: bool = False  # its contents came from a backup, so it may hold rows that the topic has forgotten


class Orphan(Struct, frozen=True):
    """What a pipeline made in a store for a view that its file no longer has, or has under another name."""

    view: str
    name: str  # as the store's users know it: an alias, or a template of keys
    topic_ids: tuple[str, ...]  # the topics that filled it. Another deployment may have this pipeline's name.


class Item(Struct, frozen=True, gc=False):
    """One thing in a view: a document, a key, a member of a set.

    `id` is unique in the view, and names it to users. `content` is a JSON object, whose fields are compared by
    value. Equal items should have equal bytes all the same, or each of them is read a second time.
    """

    id: str
    content: bytes
    version: int | None = None  # a change needs a higher one to replace the item. None if it is unknown.
    expired: bool = False  # the store has dropped it on purpose, so its absence is not drift


class StoredRow(Struct, frozen=True):
    """What a store holds of one row. Where many rows make one item, `items` has only this row's part of it."""

    items: Sequence[Item] = ()
    version: int | None = None  # of the last change of the row that it took, or of a later write by someone else
    totals: Sequence[tuple[Item | None, Item | None]] = ()  # each shared item as the view wrote it, and as it is
    is_contested: bool = False  # it withholds the item, because another row makes that too
    by_ids_only: bool = False  # it did not look for the row's items under other ids


class Inspector(ABC):
    """How `cdc verify` reads and repairs one generation, while workers keep writing to it.

    Only `mend` and `withdraw` change anything.
    """

    shared: ClassVar[bool] = False  # whether several rows make one item, as in a sum

    @abstractmethod
    def expect(self, changes: Sequence[Change]) -> list[Item | None]:
        """Return what each of these upserts puts into the view, or None where that is nothing.

        They are shaped already. A row that was read from the source has version 0, which must make no difference.
        """

    def why_rejected(self, change: Change) -> str | None:
        """Return the reason if `apply` would reject this upsert, not skip it. Called where `expect` gave None."""
        return None

    def combine(self, contents: Iterable[bytes]) -> bytes:
        """Return what one or more rows, or earlier results of this, make together. Called only if `shared`."""
        raise NotImplementedError

    def require_visible(self) -> None:
        """Raise `FatalError` if the view's readers find other items than `scan` does, as through a filter."""
        return

    @abstractmethod
    def scan(self) -> Iterator[Sequence[Item]]:
        """Yield all that readers of the view can find, whoever wrote it, in pages of bounded size.

        An item that does not change must come at least once. One that is being written may be missed or out of date.
        `expect` may be called between two pages.
        """

    def scan_after(self, cursor: bytes, most: int) -> Iterator[tuple[Sequence[Item], bytes]]:
        """Like `scan`, from a cursor, which is empty at the start. Yield about `most` items a page, with the next one.

        The caller may pause for hours between pages, and another process may resume. Start again if a cursor is stale.
        """
        return ((page, b"") for page in self.scan())

    def rows_of(self, item_id: str) -> Sequence[str] | None:
        """Return the keys of the rows that could make this item, as `cdc.rows.KeyText` spells them, or None if unknown.

        If every id tells, `cdc run` compares the view a slice at a time.
        """
        return None

    @abstractmethod
    def fetch(self, ids: Sequence[str]) -> Iterator[Item]:
        """Yield the items that exist for these ids. They must reflect every acknowledged write."""

    def look_up(self, delete: Change, ids: Sequence[str]) -> StoredRow | None:
        """For `cdc why`: read a row's items, under these ids and any others, with no scan. None if it cannot.

        The row is given as a delete, since it may be gone.
        """
        if self.shared:
            return None
        items = list(self.fetch(ids))
        return StoredRow(items, items[0].version if items else None, by_ids_only=True)

    def owner_of(self, item_id: str) -> str | None:
        """For `cdc why`: like `rows_of`, for any text that a person has typed. Return the one row that makes it now."""
        rows = self.rows_of(item_id) or ()
        return rows[0] if len(rows) == 1 else None

    def why_left_out(self, change: Change) -> str:
        """For `cdc why`: what in the view's settings makes no item of an upsert that is not rejected."""
        return "the sink, which makes no item of it"

    @abstractmethod
    def mend(self, drifted: Sequence[tuple[str, Item | None]], newest_version: int) -> None:
        """Repair what a refresh of these items' rows would not. Each id comes with what `fetch` has just found.

        That refresh follows, with versions above `newest_version`. So remove what no row has written, and lower any
        version above that one, a delete's too. Deleting the item is always allowed.

        It is called a page at a time, with the items that are missing, extra, or ahead in version. One that is merely
        wrong comes only once a first repair has failed to overwrite it, or if items are `shared`.
        """

    def withdraw(self, ids: Iterable[str], version: int) -> None:
        """Remove what rows at or below `version` still put into these items, if `mend` leaves such rows.

        Called with every drifted id, after the refresh of a second or third repair. Each true row of theirs has since
        been written with a higher version, so these are rows whose delete was missed.
        """
        return


class View(ABC):
    """One view in a store.

    Delivery is at least once: a change may arrive again, late, or from another worker at the same time.

    So `apply` must be idempotent: a change takes effect only if its version is above the one held for its key, and a
    delete's version is remembered for some minutes.

    Raise `TransientError` for a temporary failure: the batch is retried. Raise `FatalError` for what needs a
    person: this view alone stops. One thread at a time uses a view.
    """

    has_costly_writes = False  # if so, a rebuild reads its topic twice, to leave out the rows that are replaced later

    def check(self, schema: Schema) -> list[Finding]:
        """What is wrong with this view's settings for such rows. Changes nothing."""
        return []

    def try_out(self, schema: Schema, changes: Sequence[Change]) -> list[Rejection]:
        """For `cdc check`: have the store judge the settings and these upserts, if any. Leave nothing behind.

        Raise `FatalError` if it would refuse to `create` a generation.
        """
        return []

    @abstractmethod
    def generations(self) -> list[Generation]:
        """The live generation and any being filled, as the store has them now."""

    @abstractmethod
    def create(self, origin: Origin, schema: Schema, known: Collection[Generation]) -> None:
        """Add an empty generation, live if it is the first. Do nothing if one beyond `known` has appeared."""

    @abstractmethod
    def apply(self, generation: Generation, batch: Batch) -> list[Rejection]:
        """Return only once every change is in the store, outdated, or among the rejections."""

    @abstractmethod
    def activate(self, generation: Generation) -> None:
        """Make a filled generation the live one. May be called again after a crash."""

    @abstractmethod
    def destroy(self) -> None:
        """Remove all that this view wrote."""

    def follow(self, generation: Generation, schema: Schema) -> None:
        """Get ready for rows of this shape. Called before the first of them is applied."""
        return

    def needs_rebuild(self, generation: Generation, schema: Schema) -> str | None:
        """Why this generation cannot serve such rows properly, if it cannot."""
        return None

    def problem(self, generation: Generation) -> FatalError | None:
        """Why a live generation that has applied every change still differs from its rows. Asked often, so be quick."""
        return None

    def confirm(self, generation: Generation) -> None:
        """Raise `TransientError` while readers may lack an applied change. A wait for all views asks last."""
        return

    def offsets(self, generation: Generation) -> Mapping[int, int] | None:
        """The next offset of each partition, if the store keeps them with its data. Workers rewind to these."""
        return None

    def make_readable(self, generation: Generation) -> None:
        """Return once the store's readers can see all that was applied."""
        return

    def count_visible(self, keys: Sequence[bytes] | None = None) -> int | None:
        """Count the rows that readers see now, in all or of these keys, to guard a switch. None means unknown."""
        return None

    def with_stored_settings(self, generation: Generation) -> "tuple[View, Mapping[str, Any]] | None":
        """Return this view with the settings that built a generation, and their `shaping`, to keep it up to date."""
        return None

    def previous(self) -> Generation | None:
        """The generation that was live before the last switch, if the store keeps it. It takes no writes."""
        return None

    def reopen(self, generation: Generation) -> None:
        """Let the `previous` generation take writes again, and list it in place of any that is being filled."""
        raise FatalError("This store keeps no previous generation.")

    def discard(self, generation: Generation) -> None:
        """Remove a generation that is not live: the `previous` one when it expires, or an abandoned one."""
        return

    def inspect(self, generation: Generation, schema: Schema) -> Inspector:
        raise FatalError("This type of sink cannot be verified.")

    def close(self) -> None:
        """Release what this object holds. It is not used again."""
        return


class Sink(ABC):
    """One entry under `sinks:`. Making one must not touch the network."""

    Settings: ClassVar[type[SinkSettings]]
    settings: SinkSettings

    def __init__(self, pipeline: str, name: str, settings: SinkSettings) -> None:
        self.pipeline = pipeline
        self.name = name
        vars(self).setdefault("settings", settings)  # a subclass may have an attribute or a property of this name

    def check(self) -> list[Finding]:
        """Test the connection and the server's settings. Changes nothing."""
        return []

    @abstractmethod
    def view(self, name: str) -> View | StatelessView:
        """Make a new object for one of its views, without touching the network. A sink may have both kinds."""

    def data_loss(self) -> FatalError | None:
        """Say so if the store is dropping what it has acknowledged. Each view then gets a dead letter that says so.

        It is asked every few seconds, in a thread of its own, so be quick.
        """
        return None

    def fingerprints(self, views: Collection[str]) -> Mapping[str, object]:
        """For each view, a value that changes whenever its `generations`, `offsets` or `server_id` do.

        It spares idle views those calls, so it should take one request for all. A view that is left out, or given
        None, makes them every few seconds. This runs in a thread of its own, beside those of the views.
        """
        return {}

    def orphans(self) -> list[Orphan]:
        """What the store holds under this pipeline's and sink's name that no view accounts for. Changes nothing."""
        return []

    def remove(self, orphan: Orphan) -> None:
        """Remove all that was written for one of the `orphans`, and nothing else."""
        raise NotImplementedError

    def close(self) -> None:
        """Release what its views share. Called when its worker stops, after their own `close`."""
        return
