from tests.examples.example import CONFIG
from tests.manual.pages import assert_shows_in_order, blocks, page, typed, with_search_type


def test_opening_commands_make_a_database_searchable(rig, stack):
    rig.sql((CONFIG / "shop.sql").read_text())
    output, failed = typed(with_search_type(blocks(page("tutorial"), "sh")[0], rig), rig, stack)
    assert failed == [], output
    assert "search.products: equal to its 3 rows." in output


def test_commands_of_the_tutorial_print_what_it_shows(rig, stack, tmp_path):
    """Its first step is the rig's. Only the pipeline's name changes, since other tests share these servers."""
    text = page("tutorial").partition("## 2.")[2].partition("## 8.")[0].replace("library", rig.name)
    output, failed = typed(with_search_type("".join(blocks(text, "sh")), rig), rig, stack)

    assert failed == [], output
    assert_shows_in_order(output, "".join(blocks(text, "text")).splitlines())
    [excerpt] = blocks(text, "yaml")
    assert excerpt in (tmp_path / "cdc.yaml").read_text()
    assert not rig.sql("SELECT FROM pg_replication_slots WHERE database = current_database()")


def test_product_search_of_the_tutorial_is_short_and_prints_what_it_shows(rig, stack, tmp_path):
    text = page("tutorial").partition("## 8.")[2].replace("market", rig.name)
    [file] = blocks(text, "yaml")
    assert len(file.splitlines()) < 25
    (tmp_path / "shop.yaml").write_text(file.replace("type: elasticsearch", f"type: {rig.search_type}"))
    output, failed = typed("".join(blocks(text, "sh")), rig, stack)

    assert failed == [], output
    assert_shows_in_order(output, ["Each change to public.categories", *"".join(blocks(text, "text")).splitlines()])
    assert not rig.sql("SELECT FROM pg_replication_slots WHERE database = current_database()")
