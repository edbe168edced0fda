"""What `GET /wait` refuses. The pipeline here has no Kafka, so a wait that is let in ends with 504."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
from structlog.testing import capture_logs

from cdc.errors import ConfigError
from cdc.health.probes import instance_health
from cdc.health.status import unmeasured_report
from cdc.web import wait
from cdc.web.server import ListenAddress, serve
from tests.support.waiting import eventually
from tests.web.serving import Site

TOKEN = "0123456789abcdef-secret"
BRIEF = "/wait?view=items&timeout=0.01"
FIREFOX = "Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0"


@pytest.fixture
def make_site(offline_rig, monkeypatch):
    monkeypatch.setattr(wait, "REASON_SECONDS", 0.01)
    offline_rig.configure(["items"], cache={"items": {"from": "items", "key": "items:{id}"}})
    for name in ("DATABASE_URL", "KAFKA_BROKERS", "REDIS_URL"):
        monkeypatch.setenv(name, offline_rig.environment[name])
    pipeline = offline_rig.pipeline()

    def make(token=None, names=()):
        route, report = offline_rig.adopt(wait.WaitRoute(pipeline, token)), unmeasured_report(pipeline, (), "Unknown.")
        address = serve(
            ListenAddress("127.0.0.1", 0), lambda: report, lambda: instance_health([], 60, None), names, wait=route
        )
        return Site(f"http://{address}/")

    yield make
    for route in offline_rig._running:
        route.close()


def test_bad_request_is_told_what_is_wrong(make_site):
    site = make_site()
    timeouts = ["0", "-1", "61", "nan", "inf", "1e1", "5s", "", "%D9%A3", "1&timeout=2"]
    cases = {f"view=items&timeout={each}": (400, "`timeout` is one number of seconds") for each in timeouts}
    cases |= {"": (400, "No view"), "views=items": (400, "Only `view`"), "view=": (404, "There is no view")}
    cases |= {"view=items&view=itens": (404, "There is no view 'itens'")}
    for query, (status, problem) in cases.items():
        answer = site.get(f"/wait?{query}")
        assert (answer.status, json.loads(answer.text)["problem"][: len(problem)]) == (status, problem), query


def test_web_page_cannot_make_the_source_write(make_site):
    site = make_site()
    for headers in ({"Sec-Fetch-Site": "cross-site"}, {"Sec-Fetch-Site": "same-site"}, {"Origin": "null"}):
        assert site.get(BRIEF, **headers).status == 403
    assert site.get(BRIEF, **{"User-Agent": FIREFOX}).status == 403
    assert site.get(BRIEF, **{"Sec-Fetch-Site": "none", "Sec-Purpose": "prefetch"}).status == 403
    assert site.get(BRIEF, Host="rebound.example").status == 421
    typed, node = {"User-Agent": FIREFOX, "Sec-Fetch-Site": "none"}, {"Sec-Fetch-Mode": "cors", "User-Agent": "node"}
    assert [site.get(BRIEF, **headers).status for headers in (typed, node, {})] == [504] * 3


def test_server_that_others_can_reach_needs_the_token(make_site):
    refused = make_site(names=["cdc.example"]).get(BRIEF, Authorization="Bearer ")
    assert (refused.status, "CDC_WAIT_TOKEN" in refused.text) == (403, True)
    with capture_logs() as entries:
        site = make_site(TOKEN)
        wrong = ["Bearer", f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}x", f"Basic {TOKEN}", "Bearer é"]
        answers = [site.get(BRIEF), site.get("/wait?view=unknown"), *(site.get(BRIEF, Authorization=x) for x in wrong)]
        assert {(each.status, each.headers["WWW-Authenticate"]) for each in answers} == {(401, "Bearer")}
        answers.append(site.get(BRIEF, Authorization=f"bearer {TOKEN}", Host="headrace.default.svc"))
    assert (answers[-1].status, TOKEN[:-1] in f"{entries}{answers}") == (504, False)


def test_weak_token_is_refused_and_not_shown():
    assert [wait.token_of({"CDC_WAIT_TOKEN": each}) for each in ("", f"{TOKEN}\r\n")] == [None, TOKEN]
    with pytest.raises(ConfigError, match="at least 16") as refusal:
        wait.token_of({"CDC_WAIT_TOKEN": "hunter2"})
    assert "hunter2" not in str(refusal.value)


def test_caller_past_the_limit_gets_429_while_probes_and_metrics_answer(make_site, monkeypatch):
    monkeypatch.setattr(wait, "MAX_CALLERS", 20)
    site = make_site()
    with ThreadPoolExecutor(wait.MAX_CALLERS + 1) as threads:
        asked = [threads.submit(site.get, "/wait?view=items&timeout=2") for _ in range(wait.MAX_CALLERS + 1)]
        refused = next(as_completed(asked)).result()
        assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
        assert [site.get(path).status for path in ("/healthz", "/readyz", "/metrics")] == [200] * 3
        assert sum(each.done() for each in asked) == 1
    assert sorted(each.result().status for each in asked) == [429] + [504] * wait.MAX_CALLERS
    assert site.get(BRIEF).status == 504


def test_caller_that_hangs_up_leaves_its_place(make_site, monkeypatch):
    monkeypatch.setattr(wait, "MAX_CALLERS", 1)
    site, has_come, begin = make_site(), threading.Event(), wait.WaitRoute._wait
    monkeypatch.setattr(wait.WaitRoute, "_wait", lambda *arguments: has_come.set() or begin(*arguments))
    with closing(HTTPConnection(urlsplit(site.url).netloc, timeout=60)) as connection:
        connection.request("GET", "/wait?view=items&timeout=60")
        assert has_come.wait(30) and site.get(BRIEF).status == 429
    eventually(lambda: site.get(BRIEF).status == 504, 15)


def test_requests_that_are_sent_together_are_answered_in_order_however_long(make_site):
    """Their keys are more than the socket takes while the process starts."""
    url, request = urlsplit(make_site().url), f"GET {BRIEF}&key={'k' * 60_000} HTTP/1.1\r\n\r\n".encode()
    with socket.create_connection((url.hostname, url.port), 60) as connection:
        connection.sendall(request * 8 + b"GET /wait?view=items&timeout=1 HTTP/1.0\r\n\r\n")
        answers = connection.makefile("rb").read().split(b"HTTP/1.1 504")[1:]
    assert [b"Gave up after 1 s." in each for each in answers] == [False] * 8 + [True]


def test_connection_is_kept_only_for_a_wait(make_site):
    with closing(HTTPConnection(urlsplit(make_site().url).netloc, timeout=60)) as connection:
        kept = []
        for path, body in ((BRIEF, None), (BRIEF, None), (BRIEF, "GET /healthz HTTP/1.1"), ("/healthz", None)):
            connection.request("GET", path, body)
            connection.getresponse().read()
            kept.append(connection.sock)
    assert (kept[0] is kept[1] is not None, kept[2:]) == (True, [None, None])
