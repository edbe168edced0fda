"""The status page, in Chromium."""

import pytest
from playwright.sync_api import expect, sync_playwright

from cdc.supervisor.health import Health
from cdc.web.address import Address
from cdc.web.routes import Routes
from cdc.web.server import serve
from tests.support.waiting import eventually
from tests.web.samples import large_look
from tests.web.serving import Site, tool

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
MARKUP = "<img src=x onerror=alert(1)>"

expect.set_options(timeout=60_000)


@pytest.fixture
def page():
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=tool("chromium"), args=FLAGS) as it,
    ):
        page = it.new_page(viewport={"width": 1280, "height": 800})
        page.complaints, page.asked = [], []
        page.on("pageerror", lambda error: page.complaints.append(error.message))
        page.on("console", lambda message: page.complaints.append(message.text))
        page.on("request", lambda request: page.asked.append(request.url))
        yield page


@pytest.fixture(scope="module")
def large_site():
    routes = Routes(large_look, lambda: Health([]))
    return Site(f"http://{serve(Address('127.0.0.1', 0), routes, ['cdc.example.com'])}/")


def test_page_follows_a_running_pipeline_shows_rows_as_text_and_says_when_it_has_lost_contact(rig, page):
    rig.sql(f'CREATE TABLE "{MARKUP}" (id text PRIMARY KEY, stock text)')
    typed = {"from": f'"{MARKUP}"', "mappings": {"properties": {"stock": {"type": "integer"}}}}
    rig.configure([f'"{MARKUP}"'], search={"items": typed})
    running = rig.run("--listen", "127.0.0.1:0")
    site = Site.of(running)
    page.goto(site.url)
    verdict, view = page.locator("#verdict"), page.locator(".view")
    expect(verdict).to_have_text("Healthy")
    expect(page.locator(".table .name")).to_contain_text(MARKUP)
    expect(page.locator(".topic .name")).to_contain_text(f"{rig.name}.store.public.")
    expect(view).to_contain_text("search.itemslive")

    def flows():
        rig.sql(f'INSERT INTO "{MARKUP}" SELECT random(), i FROM generate_series(1, 50) i; SELECT pg_sleep(0.5)')
        return page.locator(".link.moving ~ .readers .branch.moving").count()

    eventually(flows, 120)
    rig.sql(f'INSERT INTO "{MARKUP}" VALUES (%s, %s)', [MARKUP, f"</td><script>alert(2)</script>{MARKUP}"])
    expect(verdict).to_have_text("Needs attention")
    expect(view).to_contain_text("1 dead letter")
    expect(page.locator("#letters td").nth(1)).to_have_text(f'{{"id":"{MARKUP}"}}')
    expect(page.locator("#letters td").nth(2)).to_contain_text("</td><script>alert(2)</script>")
    assert page.locator("main img, main script").count() == 0
    assert page.locator(".tile .line").first.get_attribute("d").count(",") > 3
    assert site.scrape()("cdc_view_dead_letters") == 1
    assert page.complaints == []
    assert all(url.startswith(site.url) for url in page.asked)

    running.stop()
    expect(verdict).to_have_text("No contact")
    expect(page.get_by_role("alert")).to_contain_text("The figures below are old.")


def test_200_tables_and_a_stream_are_drawn_with_trouble_first_and_can_be_filtered(large_site, page):
    page.goto(large_site.url)
    tables = page.locator(".table .name")
    expect(tables).to_have_count(25)
    assert tables.all_inner_texts()[:3] == ["public.t199", "public.t198", "public.t000"]
    assert page.locator("progress").evaluate("bar => bar.position") == 0.25
    expect(page.locator(".view").first).to_contain_text("lagging5 min12,345 behind")

    streamed = page.locator(".streamed")
    order = ["shop.store.public.t000", "clicks", "spend", "shop.spend", "search.spend"]
    assert streamed.locator(".name").all_inner_texts() == order
    for figure in ("Watermark2026-01-01 11:57:00 UTC", "Held back byclicks[1]", "Late31"):
        expect(streamed).to_contain_text(figure)

    page.get_by_role("button", name="Show all 200").click()
    expect(tables).to_have_count(200)
    page.get_by_label("Filter by name").fill("T15")
    expect(tables).to_have_count(10)
    page.get_by_label("Filter by name").fill("")
    page.get_by_label("Only what needs attention").check()
    expect(tables).to_have_text(["public.t199"])

    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(background) != light
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 400
    assert page.complaints == []

    # The policy would hold even if the page itself went wrong.
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("markup => document.body.innerHTML = markup", MARKUP)


def test_only_a_rebuild_that_stands_still_needs_attention(page):
    look = large_look(tables=3)
    for view, seconds in zip(look.status.views, [61, 5], strict=False):
        view.live, look.standstills[view.label] = False, seconds
    routes = Routes(lambda: look, lambda: Health([]))
    page.goto(f"http://{serve(Address('127.0.0.1', 0), routes, [])}/")
    expect(page.locator(".view", has_text="search.t000")).to_contain_text("rebuild stuck")
    expect(page.locator(".view", has_text="search.t001")).to_contain_text("rebuilding")
    expect(page.get_by_text("The rebuild has not moved for over 60 s").first).to_be_visible()


def test_server_refuses_other_hosts_other_methods_and_other_files(large_site):
    for path in ("/", "/status.json", "/metrics", "/healthz"):
        hosts = ("localhost:1", "CDC.example.com", "rebound.example.com")
        assert [large_site.get(path, Host=host).status for host in hosts] == [200, 200, 421]
    assert large_site.get("/", "POST").status == 501
    assert large_site.get("/healthz?verbose", "HEAD")[:2] == (200, "")
    assert [large_site.get(path).status for path in ("/../routes.py", "/static/page.js", "/%2e%2e/")] == [404] * 3
    assert large_site.get("/").headers["Content-Security-Policy"].startswith("default-src 'none'; script-src 'self';")
