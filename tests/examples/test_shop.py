from tests.examples.example import set_up


def test_shop_example_fills_and_follows_its_views(rig):
    set_up(rig, "shop", search_view="products")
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
