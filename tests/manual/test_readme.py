"""The README's commands. Only names change, since other tests share these servers."""

from tests.examples.example import CONFIG, write_file
from tests.manual.pages import ROOT, assert_shows_in_order, blocks, typed

README = (ROOT / "README.md").read_text()


def test_walk_through_finds_and_repairs_an_edit_and_leaves_no_slot(rig, stack):
    write_file(rig, "shop", search_view="products")
    [commands] = blocks(README.partition("## An example")[2], "sh")
    commands = commands[commands.index('psql "$') : commands.index("cdc dev down")]
    for old, new in {
        "config/shop.yaml products": f"config/shop.yaml {rig.name}-products",
        "config/shop.yaml": rig.file.name,
        "config/shop.sql": str(CONFIG / "shop.sql"),
        "/products/": f"/{rig.name}-products/",
        "product:1000": f"{rig.name}:product:1000",
    }.items():
        commands = commands.replace(old, new)
    output, failed = typed(commands, rig, stack)

    assert failed == [f"cdc verify -c {rig.file.name}"], output
    assert_shows_in_order(output, ['"name":"Teapot"', "\nTeapot\n", "1 different"])
    assert rig.keys("product:")["1000"]["price"] == rig.documents("products")["1000"]["price"] == "130.00"
    assert not rig.sql("SELECT FROM pg_replication_slots WHERE database = current_database()")
