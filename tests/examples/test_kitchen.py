from tests.examples.example import set_up, succeeds
from tests.manual.pages import blocks, page
from tests.support.embeddings import opensearch_if_extended, real_model


@opensearch_if_extended
def test_something_to_boil_water_in_finds_the_kettle(search_rig):
    rig, manual = search_rig, {}
    exec(blocks(page("vectors"), "python")[0], manual)

    def best(question):
        [vector] = real_model().run([question])
        body = manual[f"for_{rig.search_type}"](vector)
        path, headers = f"/{rig.name}-kitchen/_search", dict.fromkeys(("accept", "content-type"), "application/json")
        return rig.search.perform_request("POST", path, headers=headers, body=body)["hits"]["hits"][0]["_source"]

    set_up(rig, "kitchen", "kitchen")
    rig.start()
    rig.wait()
    assert best("something to boil water in")["name"] == "Kettle"
    rig.sql("UPDATE products SET price = 35 WHERE id = 1; UPDATE products SET name = 'Umbrella' WHERE id = 7")
    rig.wait()
    assert best("something to boil water in")["price"] == "35.00"
    assert best("staying dry in the rain") == {"id": 7, "name": "Umbrella", "description": None, "price": "7.50"}
    succeeds(rig, "verify")
