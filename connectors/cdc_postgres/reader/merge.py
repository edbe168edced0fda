"""Writes several tables to one topic.

The rest of the reader captures each such table, a member, as if it had a topic of its own, with its own snapshot, sweep
and migrations. `MergingLog` stands between it and Kafka, and makes those topics one.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from cdc import Emitter, KeyScan, Log, Progress, Schema
from cdc.padding import with_null_fields
from cdc.rows import NULL, EventParts, Op
from cdc.stored import open_stored
from cdc_postgres.merged_rows import RowMerger, columns_with_new_form, key_prefix, merged_schema, split_key
from cdc_postgres.scope import Scope, is_member, member_name, member_topic, merged_topic

_STRAY = b"\0"  # marks a whole key of the merged topic, of a table that is no member. No table has a row for it.
_LAST_BYTE = b"\xff"


class MemberState(Struct):
    """What the checkpoint holds for one member, in a record of its own."""

    topic: str
    state: Raw = Raw(b"null")
    schema: Schema | None = None  # of its own rows
    refresh: Progress | None = None
    problem: str | None = None


class MergeState(Struct):
    """What the checkpoint holds for a merged topic."""

    merge: str  # its name, as `status` shows it
    schema: Schema | None = None
    has_strays: bool = False  # it may hold rows of tables that it does not know, as after its checkpoint was lost
    skipped: str | None = None  # why a table that should be a member is not
    format: int = 1


class SavedMerge(MergeState):
    """A merged topic's state as it is read, with its members'."""

    parts: list[MemberState] = []

    @classmethod
    def decode(cls, topic: str, data: bytes) -> "SavedMerge | None":
        """None for the state of any other topic."""
        return open_stored(data, cls, f"The checkpoint of {topic}") if data.startswith(b'{"merge":') else None


def member_states(saved: Mapping[str, bytes]) -> dict[str, bytes]:
    """The saved states, with each member's in place of its merged topic's."""
    states: dict[str, bytes] = {}
    for topic, data in saved.items():
        merge = SavedMerge.decode(topic, data)
        states |= {each.topic: bytes(each.state) for each in merge.parts} if merge else {topic: data}
    return states


class _MergedTopic:
    """One merged topic, with its members."""

    def __init__(self, log: Log, topic: str, state: MergeState, members: list[MemberState]) -> None:
        self.log = log
        self.topic = topic
        self.state = state
        self.members = {each.topic: each for each in members}

    def save(self, member: MemberState | None = None) -> None:
        if member:
            self.log.save_part(self.topic, member.topic, msgspec.json.encode(member))
        refreshes = [each.refresh for each in self.members.values() if each.refresh]
        progress = Progress(sum(each.rows for each in refreshes), sum(each.total for each in refreshes))
        problem = next((each.problem for each in self.members.values() if each.problem), self.state.skipped)
        self.state.has_strays &= bool(refreshes)
        self.log.save(self.topic, msgspec.json.encode(self.state), progress if refreshes else None, problem)

    def unite(self, keyed_like: Schema) -> list[str]:
        """Declares the schema that fits its members now. Returns those whose rows must be sent again for that."""
        key, last = keyed_like.key_kinds, self.log.schema(self.topic)
        schemas = {name: own for name, each in self.members.items() if (own := each.schema) and own.key_kinds == key}
        schema, changed_form = merged_schema(self.topic, list(schemas.values()), last), set()
        if last:
            names, names_before = ({(column.name,) for column in each.columns} for each in (schema, last))
            schema = with_null_fields(schema, last, names ^ names_before, may_be_refreshed=True)
            changed_form = columns_with_new_form(last, schema)
        self.log.declare(schema, {})
        if self.state.schema != (declared := self.log.schema(self.topic)):
            self.state.schema = declared
        return [name for name, own in schemas.items() if any(each.name in changed_form for each in own.columns)]

    def key_ranges(self, member: str) -> list[tuple[bytes, bytes]]:
        """Those of a member's keys, and of any that are no member's."""
        own = key_prefix(*member_name(member))
        if not self.state.has_strays:
            return [(own, own + _LAST_BYTE)]
        others = sorted(key_prefix(*member_name(each)) for each in self.members if each != member)
        return list(zip([b"", *(each + _LAST_BYTE for each in others)], [*others, _LAST_BYTE], strict=True))


class MergingLog:
    """Implements `cdc.Log` for members' topics, and passes all else on."""

    def __init__(self, log: Log, scope: Scope, refresh: Callable[[str, bool], None]) -> None:
        """`refresh` is given a member to read again, and whether only a command asks for that."""
        self._log = log
        self._titles = {topic: f"the merged {name}" for name, topic in scope.merges.items()}
        self._refresh = refresh
        self._merged: dict[str, _MergedTopic] = {}
        self._unwritten: set[str] = set()  # the members that have joined in this batch
        for topic, data in log.saved().items():
            if saved := SavedMerge.decode(topic, data):
                state = MergeState(saved.merge, saved.schema, saved.has_strays, saved.skipped)
                self._merged[topic] = _MergedTopic(log, topic, state, saved.parts)
                self._forget_if_unlisted(topic)
        log.open_topics({topic: each.state.merge for topic, each in self._merged.items() if not each.members})

    def __getattr__(self, name: str) -> Any:
        return getattr(self._log, name)

    def saved(self) -> Mapping[str, bytes]:
        return member_states(self._log.saved())

    def open_topics(self, names: Mapping[str, str]) -> set[str]:
        real = {merged_topic(topic): name for topic, name in names.items()}
        unfilled = self._log.open_topics({topic: self._titles.get(topic, name) for topic, name in real.items()})
        for lost in unfilled & self._merged.keys():
            for member in list(self._merged[lost].members):
                self._refresh(member, False)
        for member in filter(is_member, names):
            if (topic := merged_topic(member)) not in self._merged:
                state = MergeState(self._titles[topic], has_strays=not self._log.is_empty(topic))
                self._merged[topic] = _MergedTopic(self._log, topic, state, [])
            if member not in (merged := self._merged[topic]).members:
                merged.members[member] = MemberState(member)
                self._unwritten |= set() if merged.state.has_strays else {member}
        return {topic for topic in names if merged_topic(topic) in unfilled}

    def is_empty(self, topic: str) -> bool:
        return topic in self._unwritten or self._log.is_empty(merged_topic(topic))

    def schema(self, topic: str) -> Schema | None:
        return self._member(topic).schema if is_member(topic) else self._log.schema(topic)

    def declare(self, schema: Schema, source: Mapping[str, str]) -> Emitter:
        if not is_member(schema.topic):
            return self._log.declare(schema, source)
        merged, member = self._merged[merged_topic(schema.topic)], self._member(schema.topic)
        if member.schema != (schema := replace(schema, null_fields=())):
            member.schema = schema
            self._unite(merged, schema)
            merged.save(member)
        return self.emitter(schema.topic, source)

    def emitter(self, topic: str, source: Mapping[str, str]) -> Emitter:
        if not is_member(topic):
            return self._log.emitter(topic, source)
        return _MemberEmitter(self._merged[merged_topic(topic)], self._member(topic), source)

    def save(self, topic: str, state: bytes, refresh: Progress | None = None, problem: str | None = None) -> None:
        if not is_member(topic):
            self._log.save(topic, state, refresh, problem)
            return
        self._unwritten.discard(topic)
        member = self._member(topic)
        member.state, member.refresh, member.problem = Raw(state), refresh, problem
        self._merged[merged_topic(topic)].save(member)

    def note_gap(self, topic: str) -> None:
        self._log.note_gap(merged_topic(topic))

    def forget(self, topic: str) -> None:
        if not is_member(topic):
            self._log.forget(topic)
            return
        merged = self._merged[merged_topic(topic)]
        del merged.members[topic]
        self._log.save_part(merged.topic, topic, None)
        if merged.topic in self._titles and (last := merged.state.schema):
            own_key = last.key_kinds[2:]
            alike = (each.schema for each in merged.members.values() if each.schema)
            if keyed_like := next((each for each in alike if each.key_kinds == own_key), None):
                self._unite(merged, keyed_like)
            merged.save()
        self._forget_if_unlisted(merged.topic)

    def live_keys(self, topic: str, up_to_version: int) -> KeyScan:
        if not is_member(topic):
            return self._log.live_keys(topic, up_to_version)
        merged = self._merged[merged_topic(topic)]
        return _MemberKeys(self._log.live_keys(merged.topic, up_to_version, merged.key_ranges(topic)), topic)

    def refresh_room(self, topic: str) -> int:
        return self._log.refresh_room(merged_topic(topic))

    def count_refreshed(self, topic: str, rows: int) -> None:
        self._log.count_refreshed(merged_topic(topic), rows)

    def refresh_all(self, topic: str) -> None:
        """Refreshes each member of a merged topic, and has their sweeps delete the keys of no member too."""
        if merged := self._merged.get(topic):
            for member in list(merged.members):
                self._refresh(member, True)
            merged.state.has_strays = True
            merged.save()

    def note_skipped(self, problems: Mapping[str, str]) -> None:
        """Takes why each table is refused, by its topic. A merged topic that lacks a table must not pass for whole."""
        skipped = {merged_topic(topic): problem for topic, problem in problems.items() if is_member(topic)}
        for topic, merged in self._merged.items():
            if merged.state.skipped != skipped.get(topic):
                merged.state.skipped = skipped.get(topic)
                merged.save()

    def _member(self, topic: str) -> MemberState:
        return self._merged[merged_topic(topic)].members[topic]

    def _unite(self, merged: _MergedTopic, keyed_like: Schema) -> None:
        for member in merged.unite(keyed_like):
            self._refresh(member, False)

    def _forget_if_unlisted(self, topic: str) -> None:
        if topic not in self._titles and not self._merged[topic].members:
            del self._merged[topic]
            self._log.forget(topic)


class _MemberEmitter:
    """Implements `cdc.Emitter` for a member's rows of one shape, under the schema that the merged topic has by then."""

    def __init__(self, merged: _MergedTopic, member: MemberState, source: Mapping[str, str]) -> None:
        self._merged = merged
        self._own = member.schema or Schema(member.topic, (), ())
        self._prefix = key_prefix(*member_name(member.topic))
        self._source = source
        self._bound: tuple[Schema, Emitter, RowMerger] | None = None

    def emit(self, op: Op, key: bytes, before: bytes, after: bytes, lsn: int, xid: int, commit_us: int) -> None:
        _, events, merger = self._current()
        if not key.startswith(_STRAY):
            whole_key = merger.key(key)
        elif self._has_joined(whole_key := key.removeprefix(_STRAY)):
            return  # its table's own snapshot settles it
        if before != NULL:
            before = whole_key if before == key else merger.row(before)
        events.emit(op, whole_key, before, after if after == NULL else merger.row(after), lsn, xid, commit_us)

    def emit_many(self, events: Iterable[EventParts], xid: int, commit_us: int) -> None:
        for event in events:
            self.emit(*event, xid, commit_us)

    def reject(self, key: bytes, reason: str) -> None:
        self._current()[1].reject(self._prefix + key[1:], reason)

    def is_rejected(self, key: bytes) -> bool:
        return self._current()[1].is_rejected(self._prefix + key[1:])

    def clear(self, key: bytes) -> None:
        self._current()[1].clear(self._prefix + key[1:])

    def _current(self) -> tuple[Schema, Emitter, RowMerger]:
        merged = self._merged
        if self._bound is None or self._bound[0] is not merged.state.schema:
            schema = merged.state.schema
            assert schema, "a member declares its schema before it has a row"
            events = merged.log.emitter(merged.topic, self._source)
            self._bound = schema, events, RowMerger(self._prefix, self._own, schema)
        return self._bound

    def _has_joined(self, key: bytes) -> bool:
        found = split_key(key)
        return bool(found and member_topic(self._merged.topic, *found[0]) in self._merged.members)


class _MemberKeys:
    """Implements `cdc.KeyScan` for a member."""

    def __init__(self, scan: KeyScan, member: str) -> None:
        self._prefix = key_prefix(*member_name(member))
        self._scan = scan

    def advance(self) -> bool:
        return self._scan.advance()

    def keys(self) -> Iterator[bytes]:
        prefix, keys = self._prefix, self._scan.keys()
        return (b"{" + key[len(prefix) :] if key.startswith(prefix) else _STRAY + key for key in keys)

    def close(self) -> None:
        self._scan.close()
