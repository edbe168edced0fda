import json
import re

from tests.examples.example import CONFIG, set_up, succeeds


def test_products_are_found_by_their_reviews_and_their_category(rig):
    def found(query):
        hits = rig.search.search(index=f"{rig.name}-catalog", query=query)["hits"]["hits"]
        return {hit["_source"]["name"] for hit in hits}

    in_header = re.search(r"-d '(.*?)'", (CONFIG / "catalog.yaml").read_text(), re.DOTALL)[1]
    praised_as_quiet = json.loads(in_header.replace("#", ""))["query"]
    set_up(rig, "catalog", search_view="catalog")
    rig.start()
    rig.wait()
    assert rig.documents("catalog")["2"] == {
        "id": 2,
        "category_id": 1,
        "name": "Coffee grinder",
        "price": "54.00",
        "discontinued": False,
        "category": {"name": "Kitchen"},
        "reviews": [{"stars": 2, "body": "Anything but quiet"}, {"stars": 5, "body": "Grinds evenly"}],
    }
    assert found(praised_as_quiet) == found({"match": {"name": "kettle"}}) == {"Steel kettle"}

    rig.sql("""UPDATE categories SET name = 'Cooking' WHERE name = 'Kitchen';
               UPDATE reviews SET approved = true WHERE id = 4""")
    rig.wait()
    assert found({"match": {"category.name": "cooking"}}) == {"Steel kettle", "Coffee grinder"}
    assert found({"match": {"category.name": "kitchen"}}) == set()
    assert found(praised_as_quiet) == {"Steel kettle", "Watering can"}

    rig.sql("DELETE FROM reviews WHERE id = 1")
    rig.wait()
    assert found(praised_as_quiet) == {"Watering can"}
    succeeds(rig, "verify")
