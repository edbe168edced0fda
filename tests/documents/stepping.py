"""A real reader that a test drives batch by batch, so that it decides what happens between any two steps."""

import secrets
import time
from contextlib import ExitStack, closing

from cdc.reader import loop
from cdc_postgres.reader import session
from cdc_postgres.reader.documents import updater
from tests.documents import shop
from tests.support.rig import in_order
from tests.support.topics import compacted
from tests.support.waiting import eventually


class SteppedReader:
    """`may_read` says whether documents get a turn, and `ends_batch` whether a batch ends after a message."""

    def __init__(self, rig, monkeypatch, name="product", query=shop.PRODUCTS):
        self.may_read, self.ends_batch = lambda: True, lambda: False
        self._rig, self.topic, self._open = rig, shop.topic(rig, name), ExitStack()
        self._pipeline, self._query = rig.pipeline(), query
        self.connector = self._pipeline.connectors["store"]
        dispatch = session.PostgresSession._dispatch
        monkeypatch.setattr(session, "IDLE_SECONDS", 0.01)
        monkeypatch.setattr(session.PostgresSession, "_dispatch", lambda *a: dispatch(*a) and not self.ends_batch())
        monkeypatch.setattr(updater.DocumentUpdater, "_is_due", lambda *_: self.may_read())
        rig.adopt(self)
        self.restart()
        self.catch_up()

    @property
    def captured(self):
        return self.session._tables.by_topic[self.topic]

    def restart(self):
        """Like a kill: what is in memory is lost, and the open Kafka transaction is aborted."""
        self._open.close()
        self.is_ending_batch = True
        self.session = self._open.enter_context(closing(eventually(self.connector.open)))
        self.writer, _ = self._open.enter_context(loop._fence(self._pipeline.kafka, self.connector, "stepped", None))
        self.session.start(self.writer, self.writer.position, False)
        loop.commit(self.session, self.writer, self.session.position())
        self.batch()  # starts replication

    def batch(self, meanwhile=lambda: None, abort=False):
        """`meanwhile` runs when the batch has taken its changes, and has yet to read their documents."""
        self.is_ending_batch = False
        self.session.read()
        meanwhile()
        self.is_ending_batch = True
        position = self.session.position()
        if abort:
            self.writer.transaction._flush()
            self.restart()
        elif self.writer.has_news:
            loop.commit(self.session, self.writer, position)

    def until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            self.batch()

    def take_changes(self):
        """Takes all that is committed from the slot, whether or not it reads their documents."""
        self.connector.send_barrier(token := secrets.token_hex(8))
        self.until(lambda: token in self.session._barriers)

    def refresh(self, key, overtake=None):
        """`overtake` runs between the refresh's SELECT and its watermark, and the reader acts on it in between too."""
        usual, control = (self.may_read, self.ends_batch), self.session._tables.control
        self.connector.request_refresh(self.topic, [key])
        self.ends_batch = lambda: True
        self.until(lambda: self.captured.state.keys)

        def write_watermark(write=control.write_watermark):
            if overtake and self.captured.chunk:
                del control.write_watermark
                overtake()
                self.may_read = lambda: True
            return write()

        control.write_watermark = write_watermark
        self.until(lambda: not self.captured.state.keys)
        vars(control).pop("write_watermark", None)
        self.may_read, self.ends_batch = usual

    def catch_up(self):
        """Stops at the very batch that passes a barrier."""
        self.until(lambda: self.session._tracker)
        self.connector.send_barrier(token := secrets.token_hex(8))
        self.until(lambda: token in self.writer.head.barriers)

    def records(self):
        return self._rig.records(self.topic)

    def assert_documents_equal(self):
        self.catch_up()
        assert in_order(compacted(self.records()).values()) == shop.selected(self._rig, self._query)

    def close(self):
        self._open.close()
