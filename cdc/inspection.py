"""How `cdc verify` looks into a view. A sink that wants to be verified returns an `Inspector` from `View.inspect`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, ClassVar

from msgspec import Struct

if TYPE_CHECKING:
    from cdc.sink import Change


class Item(Struct, frozen=True, gc=False):
    """One thing in a view: a document, a key, a member of a set.

    `id` is unique in the view, and names it to users. `content` is a JSON object, whose fields are compared by
    value. Equal items should have equal bytes all the same, or each of them is read a second time.
    """

    id: str
    content: bytes
    version: int | None = None  # that a change must pass to replace it, if the store can tell
    expired: bool = False  # the store has dropped it on purpose, so its absence is no drift


class Inspector(ABC):
    """For one generation. Workers go on writing meanwhile, and only `mend` and `withdraw` change anything."""

    shared: ClassVar[bool] = False  # whether several rows make one item, as in a sum

    @abstractmethod
    def expect(self, changes: "Sequence[Change]") -> list[Item | None]:
        """What each of these upserts puts into the view, or None where that is nothing.

        They are shaped already. A row that was read from the source has version 0, which must make no difference.
        """

    def why_rejected(self, change: "Change") -> str | None:
        """Asked where `expect` gave None: the reason, if `apply` would reject this upsert rather than leave it out."""
        return None

    def combine(self, contents: Iterable[bytes]) -> bytes:
        """Where items are `shared`: the content that these rows, one at least, make together."""
        raise NotImplementedError

    @abstractmethod
    def scan(self) -> Iterator[Sequence[Item]]:
        """All that readers of the view can find, whoever wrote it, in pages of bounded size.

        An item that stands still must come at least once. One that is being written may be missed or out of date.
        """

    @abstractmethod
    def fetch(self, ids: Sequence[str]) -> Iterator[Item]:
        """Those of the items that exist, with every write that has been acknowledged."""

    @abstractmethod
    def mend(self, drifted: Sequence[tuple[str, Item | None]], newest_version: int) -> None:
        """Do for these ids, each with what `fetch` has just found, all that a refresh of their rows would not.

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
