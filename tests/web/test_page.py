"""The status page, in Firefox."""

import pytest
from selenium.common import JavascriptException

from cdc.health.figures import Health
from cdc.health.probes import InstanceHealth
from cdc.web.server import ListenAddress, serve
from tests.support.waiting import eventually
from tests.web.browser import Page, running_firefox
from tests.web.samples import large_look
from tests.web.serving import Site

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    with running_firefox() as driver:
        yield Page(driver)


@pytest.fixture
def page(browser):
    browser.reset()
    return browser


@pytest.fixture(scope="module")
def large_site():
    sources = large_look, lambda: InstanceHealth([])
    return Site(f"http://{serve(ListenAddress('127.0.0.1', 0), *sources, ['cdc.example.com'])}/")


def test_page_follows_a_running_pipeline_shows_rows_as_text_and_says_when_it_has_lost_contact(rig, page):
    rig.sql(f'CREATE TABLE "{MARKUP}" (id text PRIMARY KEY, stock text)')
    typed = {"from": f'"{MARKUP}"', "mappings": {"properties": {"stock": {"type": "integer"}}}}
    rig.configure([f'"{MARKUP}"'], search={"items": typed})
    running = rig.run("--listen", "127.0.0.1:0")
    site = Site.of(running)
    page.open(site.url)
    page.shows("#verdict", ["Healthy"])
    page.shows_within(".table .name", MARKUP)
    page.shows_within(".topic .name", f"{rig.name}.store.public.")
    page.shows_within(".view", "search.itemslive")

    def flows():
        rig.sql(f'INSERT INTO "{MARKUP}" SELECT random(), i FROM generate_series(1, 50) i; SELECT pg_sleep(0.5)')
        return page.texts(".link.moving ~ .readers .branch.moving")

    eventually(flows, 120)
    rig.sql(f'INSERT INTO "{MARKUP}" VALUES (%s, %s)', [MARKUP, f"</td><script>alert(2)</script>{MARKUP}"])
    page.shows("#verdict", ["Needs attention"])
    page.shows_within(".view", "1 dead letter")
    page.shows("#letters td:nth-child(2)", [f'{{"id":"{MARKUP}"}}'])
    page.shows_within("#letters td:nth-child(3)", "</td><script>alert(2)</script>")
    assert page.texts("main img, main script") == []
    assert page.evaluate("document.querySelector('.tile .line').getAttribute('d')").count(",") > 3
    assert site.scrape()("cdc_view_dead_letters") == 1
    assert page.complaints == []
    assert page.asked() and all(url.startswith(site.url) for url in page.asked())

    running.stop()
    page.shows("#verdict", ["Disconnected"])
    page.shows_within("[role=alert]", "The figures below are old.")


def test_200_tables_and_a_stream_are_drawn_with_trouble_first_and_can_be_filtered(large_site, page):
    def tables(count):
        return eventually(lambda: len(names := page.texts(".table .name")) == count and names)

    page.open(large_site.url)
    assert tables(25)[:3] == ["public.t199", "public.t198", "public.t000"]
    assert page.evaluate("document.querySelector('progress').position") == 0.25
    assert "delayed5 min12,345 offsets" in page.texts(".view")[0]

    assert page.texts(".streamed .name") == ["shop.store.public.t000", "clicks", "spend", "shop.spend", "search.spend"]
    for figure in ("Watermark2026-01-01 11:57:00 UTC", "Held back byclicks[1]", "Late31"):
        page.shows_within(".streamed", figure)

    page.click("//button[.='Show all 200']")
    tables(200)
    page.type("[aria-label='Filter by name']", "T15")
    tables(10)
    page.type("[aria-label='Filter by name']", "")
    page.click("//label[contains(., 'Only what needs attention')]")
    page.shows(".table .name", ["public.t199"])

    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.prefer("dark")
    eventually(lambda: page.evaluate(background) != light)
    page.resize(400)
    assert page.evaluate("document.documentElement.scrollWidth") == 400
    assert page.complaints == []

    # The policy would hold even if the page itself went wrong.
    with pytest.raises(JavascriptException, match="Sink type mismatch violation blocked by CSP"):
        page.evaluate("document.body.innerHTML = arguments[0]", MARKUP)
    page.evaluate("setTimeout(() => document.body.innerHTML = arguments[0])", MARKUP)
    eventually(lambda: page.complaints)  # so the list would have shown an earlier one


def test_only_a_rebuild_that_stands_still_needs_attention(page):
    look = large_look(tables=3)
    for view, seconds in zip(look.status.views, [61, 5], strict=False):
        view.live, look.standstills[view.label] = False, seconds
        view.health = Health("rebuilding", "view", view.label, "It is being rebuilt.")
    sources = lambda: look, lambda: InstanceHealth([])
    page.open(f"http://{serve(ListenAddress('127.0.0.1', 0), *sources, [])}/")
    page.shows_within(".view", "search.t000delayed")
    page.shows_within(".view", "search.t001rebuilding")
    page.shows_within("#attention", "The filling of search.t000 has not moved for over 60 s")


def test_server_refuses_other_hosts_other_methods_and_other_files(large_site):
    for path in ("/", "/status.json", "/metrics", "/healthz"):
        hosts = ("localhost:1", "CDC.example.com", "rebound.example.com")
        assert [large_site.get(path, Host=host).status for host in hosts] == [200, 200, 421]
    assert large_site.get("/", "POST").status == 501
    assert large_site.get("/healthz?verbose", "HEAD")[:2] == (200, "")
    assert [large_site.get(path).status for path in ("/../routes.py", "/static/page.js", "/%2e%2e/")] == [404] * 3
    assert large_site.get("/").headers["Content-Security-Policy"].startswith("default-src 'none'; script-src 'self';")
