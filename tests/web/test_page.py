"""The status page, in Firefox."""

import pytest
from msgspec.structs import replace
from selenium.common import JavascriptException

from cdc.connector import Progress
from cdc.health.figures import Completion, DeadLetterSummary, Health, Verification
from cdc.health.probes import InstanceHealth
from cdc.kafka.verification import DriftedItem, Findings
from cdc.web.server import ListenAddress, serve
from tests.support.waiting import eventually
from tests.web.browser import Page, running_firefox
from tests.web.samples import NOON_MS, healthy_look, large_look, without_figures
from tests.web.serving import Site

MARKUP = "<img src=x onerror=alert(1)>"
DASH = "\N{EN DASH}"  # for a figure that is not known
STREAM_NAMES = ["shop.store.public.t000", "clicks", "spend", "shop.spend", "search.spend"]


@pytest.fixture(scope="module")
def browser():
    with running_firefox() as driver:
        yield Page(driver)


@pytest.fixture
def page(browser):
    browser.reset()
    return browser


@pytest.fixture
def show(page):
    """Opens the page on a sample, which the test may go on to change."""

    def show(look, names=()):
        page.open(f"http://{serve(ListenAddress('127.0.0.1', 0), lambda: look, lambda: InstanceHealth([]), names)}/")

    yield show
    assert page.complaints == []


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
    page.resize(390, 400)
    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    assert page.evaluate("scrollY") > 400
    assert 0 <= page.box("[role=alert]")["top"] < page.box("[role=alert]")["bottom"] < 200


def test_200_tables_and_a_stream_are_drawn_with_trouble_first_and_can_be_filtered(large_site, page):
    def tables(count):
        return eventually(lambda: len(names := page.texts(".table .name")) == count and names)

    page.open(large_site.url)
    assert tables(25)[:3] == ["public.t199", "public.t198", "public.t000"]
    assert page.evaluate("document.querySelector('progress').position") == 0.25
    assert "delayedDelay5 minLag12,345 offsets" in page.texts(".view")[0]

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
    page.click("//label[contains(., 'Only what needs attention')]")
    for width in (390, 700, 1000, 1280):
        page.resize(width)
        assert page.overflowing() == []
    assert page.complaints == []

    # The policy would hold even if the page itself went wrong.
    with pytest.raises(JavascriptException, match="Sink type mismatch violation blocked by CSP"):
        page.evaluate("document.body.innerHTML = arguments[0]", MARKUP)
    page.evaluate("setTimeout(() => document.body.innerHTML = arguments[0])", MARKUP)
    eventually(lambda: page.complaints)  # so the list would have shown an earlier one


def test_tables_of_a_document_or_a_merged_topic_are_shown_and_the_filter_finds_them(page, show):
    look = healthy_look()
    document, merged, _ = look.status.connectors[0].tables
    document.name, document.tables = "product", ["public.products", MARKUP]
    merged.name, merged.tables = "orders", [f"tenant_{number}.orders" for number in range(300)]
    show(look)
    tenants = "from tenant_0.orders, tenant_1.orders, tenant_2.orders, tenant_3.orders and 296 more"
    page.shows(".members", [f"from public.products, {MARKUP}", tenants])

    page.type("#filter", "Public.Prod")
    page.shows(".table .name", ["product"])
    page.type("#filter", "tenant_299")
    page.shows(".table .name", ["orders"])
    assert page.texts(".members bdi")[0] == "tenant_299.orders"
    page.click("//button[.='and 296 more']")
    assert len(page.texts(".members bdi")) == 300


def test_long_dead_letter_is_readable_on_a_phone_and_says_where_it_is_cut(page, show):
    look, key, reason = healthy_look(), "k" * 500, "It is refused. " * 100
    look.status.views[0].dead_letters, look.letters = 1, [DeadLetterSummary("search.t000", key, reason, NOON_MS)]
    page.resize(390)
    show(look)
    page.shows("#letters .key", [f"{key[:100]}… Show all 500 characters"])
    assert page.texts("#letters .reason") == [f"{reason[:300]}… Show all 1,500 characters"]
    assert page.box("#letters .reason")["width"] > 320

    page.click("//button[.='Show all 500 characters']")
    page.click("//button[.='Show all 1,500 characters']")
    assert page.texts("#letters bdi") == [key, reason]
    assert page.overflowing() == []


def test_characters_that_reorder_or_hide_text_are_shown_as_escapes(page, show):
    look, key, shown = (
        healthy_look(),
        "a\u202eb\u2067\x1b\u200b שלום 👩\u200d🔧",
        "a\\u202eb\\u2067\\u001b\\u200b שלום 👩\u200d🔧",
    )
    view = look.status.views[0]
    view.dead_letters, look.letters = 1, [DeadLetterSummary(view.label, key, f"The id {key} is refused.", NOON_MS)]
    view.health, look.status.connectors[0].tables[0].name = Health("stopped", "view", view.label, key), key
    show(look)
    page.shows("#letters bdi", [shown, f"The id {shown} is refused."])
    assert page.texts(".cause .reason")[0] == page.texts(".table .name")[0] == shown


def test_badge_leads_to_the_dead_letters_of_its_own_view_or_topic(page, show):
    look = healthy_look(tables=20)
    (noisy, quiet, *_), table = look.status.views, look.status.connectors[0].tables[2]
    noisy.dead_letters, quiet.dead_letters, table.dead_letters = 5000, 2, 1
    look.letters = [DeadLetterSummary(noisy.label, str(number), "No.", NOON_MS) for number in range(20)]
    look.letters += [DeadLetterSummary(quiet.label, "old", "No.", 0, live) for live in (True, False)]
    look.letters += [DeadLetterSummary(table.topic, "large", "No.", 0)]
    show(look)
    page.shows_within("#letters .heading", "The newest 10 of 5,003.")

    page.click("//a[.='2 dead letters']")
    page.shows("#letters td:first-child", ["search.t001", "search.t001in the rebuild"])
    assert page.box("header")["bottom"] <= page.box("#letters")["top"] < page.box("#letters")["bottom"] < 800
    page.click("//a[.='1 dead letter']")
    page.shows("#letters .key", ["large"])
    page.click("//button[.='Show every view and topic']")
    page.click("//button[.='Show all 23']")
    assert len(page.texts("#letters .key")) == 23

    page.click("//a[.='2 dead letters']")
    quiet.dead_letters = 0
    page.shows("#letters h2", ["Dead letters"])


def test_page_that_others_can_reach_says_where_the_dead_letters_are(page, show):
    look = healthy_look()
    look.status.views[0].dead_letters, look.letters = 1, [DeadLetterSummary("search.t000", "secret", "No.", NOON_MS)]
    show(look, names=["cdc.example.com"])
    page.shows("#letters", ["Dead lettersTheir keys and reasons are not shown here. cdc dlq list has them."])


def test_rebuild_shows_a_bar_and_the_time_left_and_needs_attention_only_if_it_stands_still(page, show):
    look = healthy_look()
    view = look.status.views[0]
    view.live, view.applied, view.lag, view.lag_seconds = False, 3000, 9000, 40 * 86400
    view.health = Health("rebuilding", "view", view.label, "It is being rebuilt.")
    look.standstills[view.label], look.apply_rates[view.label], look.write_rates[view.topic] = 5, 400, 100
    show(look)
    page.shows("#verdict", ["Not current yet"])
    figures, bar = "Lag9,000 offsetsApplied{} records/s", "25%: 3,000 of 12,000 offsets"
    assert page.texts(".view")[0] == f"search.t000rebuildingTime left30 s{figures.format(400)}{bar}"
    assert page.evaluate("document.querySelector('.view progress').position") == 0.25

    look.standstills[view.label], look.apply_rates[view.label] = 61, 0
    page.shows("#verdict", ["Needs attention"])
    page.shows_within(".view", f"search.t000delayedTime left{DASH}{figures.format(0)}{bar}")
    page.shows_within("#causes", "The filling of search.t000 has not moved for over 60 s")


def test_time_left_of_a_first_fill_counts_the_rows_that_are_yet_to_be_read(page, show):
    look = healthy_look()
    view, table = look.status.views[0], look.status.connectors[0].tables[0]
    table.refresh, table.health = Progress(4000, 10_000), Health("filling", "topic", table.topic, "It is being filled.")
    view.lag, look.apply_rates[view.label], look.write_rates[view.topic] = 3000, 300, 600
    show(look)
    page.shows("#verdict", ["Not current yet"])
    assert "Time left30 s" in page.texts(".view")[0]


def test_many_fills_do_not_hide_the_cause_that_needs_attention(page, show):
    look = healthy_look(tables=9)
    for view in look.status.views:
        view.health = Health("filling", "view", view.label, "It is being filled.")
    look.status.views[8].dead_letters = 1
    show(look)
    page.shows(".cause .state", ["incomplete", "filling", "filling", "filling"])
    page.click("//label[contains(., 'Only what needs attention')]")
    page.shows(".view .name", ["search.t008"])


@pytest.mark.parametrize(("state", "verdict"), [("unknown", "Not measured yet"), ("starting", "Starting")])
def test_pipeline_that_is_yet_to_be_measured_or_to_start_does_not_need_attention(page, show, state, verdict):
    look = without_figures(healthy_look(tables=60), Health(state, "reader", "store", "There is no answer yet."))
    for connector in look.status.connectors:
        connector.reading = True
    show(look)
    page.shows("#verdict", [verdict])
    assert page.texts(".bad, .warn") == []


def test_view_says_when_it_was_proved_and_what_has_drifted(page, show):
    look, drift = healthy_look(), Findings(missing=1, examples=(DriftedItem("missing", MARKUP),))
    look.status.views[0].verification = Verification(
        "equal", "equal 3 h ago", NOON_MS, progress=Completion(1, 4, "rows")
    )
    look.status.views[1].verification = Verification("drifted", "1 drifted", findings=drift)
    show(look)
    page.shows(".verified", ["Verified: equal 3 h ago (comparing: 25%)", "Verified: 1 drifted"])
    assert f"missing {MARKUP}" in page.texts(".cause.warn .reason")[0]


def test_views_of_another_instance_are_named(page, show):
    look = healthy_look()
    look.status.views, look.status.connectors[0].tables[2].read_by = [], []
    show(look)
    elsewhere = [f"search.{name} runs in another instance" for name in ("t000", "t001", "spend")]
    page.shows(".onward", [elsewhere[0], "spend stream", *elsewhere[1:]])
    assert page.texts(".lane:has(.unread) .table .name") == ["public.t002"]
    assert page.texts(".unread") == ["No view reads it"]


def test_kafka_outage_is_one_cause_and_every_topic_keeps_its_place_with_no_figure(page, show):
    outage = Health("failing", "topic", "Kafka", "Kafka at broker:9092 does not answer.")
    show(without_figures(healthy_look(), outage))
    page.shows("#verdict.bad", ["Needs attention"])
    affects = "Affects store, spend, search.t000, search.t001 and 2 more"
    assert page.texts(".cause") == [f"failing at Kafka{outage.problem}{affects}"]
    assert set(page.texts("#flow .state")) == {"failing at Kafka"}
    assert page.texts(".group h3") == ["store", "spend"]
    assert page.texts(".streamed .name") == STREAM_NAMES
    assert set(page.texts("#flow dd, .tile b")) == {DASH}
    assert page.texts(".unread") == []


def test_stream_card_shows_its_figures_and_its_views_name_it_when_it_fails(page, show):
    look = healthy_look()
    connector = look.status.connectors[1]
    connector.stream = replace(connector.stream, delay_seconds=3)
    show(look)
    page.shows("#verdict", ["Healthy"])
    assert page.texts(".streamed .name") == STREAM_NAMES
    assert page.texts(".group:has(.streamed) .facts div") == ["Delay3 s", "Lag4 offsets", "Checkpoint8 s ago"]
    times = ["Watermark2026-01-01 11:57:00 UTC", "Newest event2026-01-01 12:00:00 UTC", "Held back byclicks[1]"]
    counts = ["Events counted1,200 (7 corrected)", "Late31", "Unreadable2", "Changes ignored5"]
    assert page.texts(".stream .figures div") == times + counts

    connector.stream, connector.health = None, Health("failing", "stream", "spend", "Its job keeps restarting.")
    page.shows(".streamed .state", ["failing", "failing at the stream"])
    assert page.texts(".origin .name") == ["spend"]
    assert page.texts(".streamed .name") == STREAM_NAMES
    assert page.texts(".cause") == ["failing at the streamspendIts job keeps restarting.Affects search.spend"]


def test_strict_probe_is_strict_however_it_is_spelt(large_site):
    paths = ["/readyz", "/readyz?strict", "/readyz?strict=1", "/readyz?verbose&strict=true"]
    assert [large_site.get(path).status for path in paths] == [200, 503, 503, 503]


def test_server_refuses_other_hosts_other_methods_and_other_files(large_site):
    for path in ("/", "/status.json", "/metrics", "/healthz"):
        hosts = ("localhost:1", "CDC.example.com", "rebound.example.com")
        assert [large_site.get(path, Host=host).status for host in hosts] == [200, 200, 421]
    assert large_site.get("/", "POST").status == 501
    assert large_site.get("/healthz?verbose", "HEAD")[:2] == (200, "")
    assert [large_site.get(path).status for path in ("/../routes.py", "/static/page.js", "/%2e%2e/")] == [404] * 3
    assert large_site.get("/").headers["Content-Security-Policy"].startswith("default-src 'none'; script-src 'self';")
