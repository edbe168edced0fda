"""The webhook's requests, against a real HTTP server and with no pipeline."""

import base64
import json
import time
from contextlib import closing
from email.utils import formatdate

import pytest
import trustme
from pydantic import ValidationError

from cdc import Batch, ChangeEvent, ContentRefused, FatalError, Schema, TransientError
from cdc.retry import pause_seconds
from cdc.sink import Change
from cdc.worker.stateless.delivery import MAX_BYTES, EventSender, PlacedEvent
from cdc_webhook.settings import WebhookSettings
from cdc_webhook.sink import WebhookSink
from tests.support.receiver import Answer, Receiver
from tests.support.waiting import eventually

SCHEMA = Schema("topic", (), ("id",))


def event(number, text="fine"):
    key, row = b'{"id":%d}' % number, b'{"id":%d,"text":"%b"}' % (number, text.encode())
    return ChangeEvent(f"e{number}", "all", "c", key, None, row, number, 5, b'{"table":"t"}', SCHEMA)


def sink_of(receiver, **settings):
    return WebhookSink("p", "hooks", WebhookSettings.model_validate(receiver.sink(all={"from": "t"}) | settings))


def view_of(receiver, **settings):
    return sink_of(receiver, **settings).view("all")


def send(sender, events, start=0):
    changes = [Change(each.key, each.version, each.after, SCHEMA, 0, each.version) for each in events]
    placed = [PlacedEvent(each, change, (change.offset, 0)) for each, change in zip(events, changes, strict=True)]
    batch = Batch(changes, {0: range(start, events[-1].version + 1)}, time.monotonic() + 60)
    return [each.change.version for each in sender.send(placed, batch)]


def refusing_poison(request):
    return Answer(422, body=b"no\npoison") if b"poison" in request.body else 200


def test_request_is_signed_keeps_every_digit_and_has_one_id_on_a_retry(receiver):
    view, big = view_of(receiver, headers={"X-Team": "shop"}), event(2**64 + 1, "é☃")
    for _ in range(2):
        view.send([event(1), big])
    first, second = receiver.requests
    assert first.status == 204
    assert first.events[1] == {
        "id": big.id,
        "view": "all",
        "key": {"id": 2**64 + 1},
        "op": "c",
        "ts_ms": 5,
        "version": 2**64 + 1,
        "before": None,
        "after": {"id": 2**64 + 1, "text": "é☃"},
        "source": {"table": "t"},
    }
    assert (first.headers["x-team"], first.headers["content-type"]) == ("shop", "application/json")
    assert first.headers["webhook-id"] == second.headers["webhook-id"]
    assert first.client == second.client  # one connection
    view.send([event(1)])
    assert receiver.requests[-1].headers["webhook-id"] != first.headers["webhook-id"]


@pytest.mark.parametrize(
    ("statuses", "failure"),
    [
        ([408, 429, 500, 502, 503, 504, 599], TransientError),
        ([409, 413, 422], ContentRefused),
        ([301, 302, 303, 307, 308, 401, 403, 404, 405, 410, 415], FatalError),
    ],
)
def test_each_status_is_retried_or_split_or_stops_the_view_and_no_redirect_is_followed(receiver, statuses, failure):
    for status in statuses:
        receiver.answer = lambda request, status=status: Answer(status, {"location": f"{receiver.url}/moved"})
        with pytest.raises(failure, match=f"answered {status}"):
            view_of(receiver).send([event(1)])
    assert [each.path for each in receiver.requests] == ["/hook"] * len(statuses)


def test_400_for_a_wrong_signature_stops_the_view_and_400_for_an_event_refuses_it(receiver):
    receiver.answer = lambda request: 400 if request.events else 200
    assert send(EventSender(view_of(receiver)), [event(1), event(2)]) == [1, 2]
    receiver.secret, receiver.bad_signature = "whsec_b3RoZXI=", 400
    with pytest.raises(FatalError, match="even to a request with no event"):
        send(EventSender(view_of(receiver)), [event(1), event(2)])
    [finding] = sink_of(receiver).check()
    assert "`secret`" in finding.remedy


def test_refused_events_are_found_and_all_others_arrive_once_in_order(receiver):
    receiver.answer = refusing_poison
    events = [event(n, "poison" if n in (0, 77, 78, 249) else "fine") for n in range(250)]
    assert send(EventSender(view_of(receiver)), events) == [0, 77, 78, 249]
    assert [each["version"] for each in receiver.accepted()] == sorted(set(range(250)) - {0, 77, 78, 249})
    assert len(receiver.requests) < 60


def test_search_for_a_refused_event_ends_though_every_other_request_is_limited(receiver):
    receiver.answer = lambda request: 429 if len(receiver.requests) % 2 else refusing_poison(request)
    sender, events = EventSender(view_of(receiver)), [event(n, "poison" if n == 3 else "fine") for n in range(20)]

    def attempt():
        try:
            return send(sender, events)
        except TransientError:
            return None

    assert next(filter(None, (attempt() for _ in range(30)))) == [3]
    assert [each["version"] for each in receiver.accepted()] == [n for n in range(20) if n != 3]
    assert send(sender, events) == [3]  # as when the commit has failed
    receiver.answer = refusing_poison
    assert send(sender, [event(20)], start=20) == []


def test_requests_are_bounded_in_events_and_in_bytes(receiver):
    wide = [event(n, "x" * (MAX_BYTES * 2 // 5)) for n in range(7, 10)]
    send(EventSender(view_of(receiver, batch_size=3)), [*map(event, range(6)), *wide, event(10, "x" * MAX_BYTES)])
    assert [len(each.events) for each in receiver.requests] == [3, 3, 2, 1, 1]


def test_no_request_is_made_while_retry_after_lasts(receiver):
    receiver.answer, view = lambda request: Answer(429, {"retry-after": "1"}), view_of(receiver)
    began = time.monotonic()

    def has_asked_again():
        with pytest.raises(TransientError, match="429"):
            view.send([event(1)])
        return len(receiver.requests) > 1

    eventually(has_asked_again)
    assert time.monotonic() - began >= 1


@pytest.mark.parametrize(
    ("value", "seconds"),
    [("7", 7), (formatdate(1030, usegmt=True), 30), ("9" * 400, 3600), ("-5", 0), ("nan", 0), ("", 0), ("soon", 0)],
)
def test_retry_after_is_seconds_or_a_date_and_is_bounded(value, seconds):
    assert pause_seconds(value, now=1000) == seconds


def test_endless_answer_is_not_read(receiver):
    def endless(out):
        out.write(b"HTTP/1.1 200 OK\r\n\r\n")
        while True:
            out.write(b"x" * 65536)

    receiver.answer, view = lambda request: endless, view_of(receiver)
    view.send([event(1)])
    receiver.answer = lambda request: Answer(422, body=b"y" * 100_000)
    with pytest.raises(ContentRefused) as refused:
        view.send([event(2)])
    assert len(str(refused.value)) < 400
    assert [each.events[0]["id"] for each in receiver.requests] == ["e1", "e2"]


def test_silent_broken_and_absent_servers_are_retried_and_no_error_shows_a_secret(receiver):
    url = f"http://user:pass%40word@{receiver.address}/in/path-secret?token=query-secret"
    view, errors = view_of(receiver, url=url, timeout="1s", headers={"X-Key": "header-secret"}), []

    def fails(kind, match):
        with pytest.raises(kind, match=match) as raised:
            view.send([event(1)])
        errors.append(str(raised.value))

    receiver.answer = lambda request: lambda out: receiver.closing.wait(30)
    fails(TransientError, "has not answered within 1 s")
    receiver.answer = lambda request: lambda out: out.write(f"{request.path}\r\n".encode())
    fails(TransientError, "without an answer in HTTP")
    receiver.answer = lambda request: Answer(422, body=json.dumps([request.path, request.headers["x-key"]]).encode())
    fails(ContentRefused, r"\*\*\*")
    receiver.answer = lambda request: Answer(404, body=request.path.encode())
    fails(FatalError, "404")
    receiver.close()
    view.close()
    fails(TransientError, "Connection refused")
    assert all(receiver.address in each and "secret" not in each and "word" not in each for each in errors)
    assert receiver.requests[0].path == "/in/path-secret?token=query-secret"
    assert receiver.requests[0].headers["authorization"] == f"Basic {base64.b64encode(b'user:pass@word').decode()}"


def test_certificate_is_verified(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with closing(Receiver(authority.issue_cert("127.0.0.1"))) as receiver:
        with pytest.raises(FatalError, match="cannot be verified"):
            view_of(receiver).send([event(1)])
        view_of(receiver, tls={"ca": str(tmp_path / "ca.pem")}).send([event(1)])
        assert len(receiver.accepted()) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"url": "127.0.0.1/hidden"}, "expected https://"),
        ({"url": "http://127.0.0.1:port/hidden"}, "expected https://"),
        ({"url": "http://127.0.0.1/hidden#x"}, "Percent-encode"),
        ({"secret": "hidden words!"}, "whsec_"),
        ({"secret": ""}, "whsec_"),
        ({"headers": {"X-Key": "hidden\r\nX: y"}}, "one line"),
        ({"headers": {"Webhook-Id": "hidden"}}, "sets this header itself"),
        ({"timeout": "5m"}, "the most is 30s"),
    ],
)
def test_bad_settings_are_refused_and_not_quoted(receiver, settings, message):
    with pytest.raises(ValidationError, match=message) as raised:
        sink_of(receiver, **settings)
    assert "hidden" not in str(raised.value)
