"""The example in config/ runs as it is written."""

import json
from pathlib import Path

CONFIG = Path(__file__).parents[2] / "config"


def test_shop_example_fills_and_follows_its_views(rig):
    rig.sql((CONFIG / "shop.sql").read_text())
    # Only the names change, since other tests share these servers.
    text = (CONFIG / "shop.yaml").read_text().replace("name: shop", f"name: {rig.name}")
    text = text.replace("      products:", f"      {rig.name}-products:").replace('"product:', f'"{rig.name}:product:')
    rig.file.write_text(text)
    assert json.loads(rig.cdc("check", "--json").stdout) == {"ok": True, "findings": []}

    rig.start()
    rig.wait()
    rig.sql("UPDATE products SET price = 130 WHERE id = 999; DELETE FROM products WHERE id = 2")
    rig.wait()
    assert rig.documents("products") == {
        "1": {"id": 1, "name": "Kettle", "price": "39.90"},
        "999": {"id": 999, "name": "Espresso machine", "price": "130.00"},
    }
    assert rig.keys("product:") == {
        "1": {"id": "1", "name": "Kettle", "price": "39.90"},
        "999": {"id": "999", "name": "Espresso machine", "price": "130.00"},
    }
