"""Servers that would not make an index as we ask for it."""

import json

import pytest

from cdc import Column, ConfigError, FatalError, Schema, Type
from cdc.dev.servers import Elasticsearch
from tests.elasticsearch.looking import contents, inspector_of, scanned
from tests.sinks.direct import Direct
from tests.sinks.proxy import search_proxy

# Of the settings that we may send, those in Elastic's list of "Serverless index settings".
SERVERLESS_SETTINGS = {"index.mapping.total_fields.limit"}


def check(rig):
    return rig.pipeline().sinks["search"].check()


def test_name_that_a_template_keeps_for_data_streams_is_refused_with_the_cause(rig):
    def put_template(name, priority, **more):
        body = {"index_patterns": [f"{rig.name}-items-*-*"], "priority": priority, **more}
        rig.search.indices.put_index_template(name=f"{rig.name}-{name}", body=body)

    items = Direct(rig, "search", create=False)
    try:
        put_template("streams", 100, data_stream={})
        cause = f"its template '{rig.name}-streams' keeps that name for data streams"
        assert [(each.level, cause in each.problem) for each in check(rig)] == [("error", True)]
        with pytest.raises(FatalError, match=f"(?s){cause}.*`index:`"):
            items.create()
        put_template("plain", 501)
        assert check(rig) == []
        items.create()
        rig.search.indices.delete_index_template(name=f"{rig.name}-plain")
        assert [each.level for each in check(rig)] == ["warning"]
    finally:
        rig.search.indices.delete_index_template(name=f"{rig.name}-*")


def test_built_in_templates_are_assumed_where_we_may_not_list_them(rig):
    denied = 403, {"error": {"type": "security_exception", "reason": "action is unauthorized"}}
    names = ["logs", "metrics", "synthetics", "logs-app", "logs_app", "app-logs"]
    with search_proxy(rig) as proxy:
        proxy.intercept = lambda request, _: request.path.partition("?")[0] in ("/", "/_index_template") and denied
        rig.configure(["items"], search={name: {"from": "items", "index": name} for name in names})
        assert [each.at[1] for each in check(rig)] == (names[:4] if rig.search_type == "elasticsearch" else [])


def test_elastic_serverless_is_refused_with_the_cause(make_rig):
    def as_serverless(request, body):
        if request.path == "/":
            return 200, {"version": {"number": "8.11.0", "build_flavor": "serverless"}}
        if request.command == "PUT" and (others := json.loads(body)["settings"].keys() - SERVERLESS_SETTINGS):
            reason = f"Settings [{','.join(others)}] are not available when running in serverless mode"
            return 400, {"error": {"type": "illegal_argument_exception", "reason": reason}}
        return None

    rig = make_rig(search="elasticsearch")
    with search_proxy(rig) as proxy:
        proxy.intercept = as_serverless
        with pytest.raises(FatalError, match=r"Serverless project, where index\.gc_deletes cannot be set") as raised:
            Direct(rig, "search")
        assert [each.problem for each in check(rig)] == [raised.value.problem]


def test_amazon_serverless_is_refused_in_the_file(offline_rig):
    offline_rig.search_type = "opensearch"
    offline_rig.environment["ELASTICSEARCH_URL"] = "https://collection.us-east-1.aoss.example"
    offline_rig.configure(["items"], search={"items": {"from": "items"}})
    with pytest.raises(ConfigError, match=r"url: .*Amazon OpenSearch Serverless"):
        offline_rig.pipeline()


def test_vectors_stay_in_the_source_and_an_index_without_them_needs_a_rebuild(make_rig, monkeypatch):
    vector = Type("array", "vector(2)", Type("float", "real"))
    schema = Schema("items", (Column("id", Type("integer", "integer")), Column("meaning", vector)), ("id",))
    with monkeypatch.context() as patch:
        patch.setattr("cdc_elasticsearch.indexes.has_vectors", lambda _: False)
        own = {"meaning": {"type": "dense_vector", "dims": 2}}
        items = Direct(make_rig(search="elasticsearch"), "search", schema, mappings=own)
    assert bool(items.view.needs_rebuild(items.generation, schema)) == (not Elasticsearch.version.startswith("8."))
    items.create()
    assert items.view.needs_rebuild(items.generation, schema) is None
    row = {"id": 1, "meaning": [0.1, 1]}
    assert items.apply(items.put(1, **row)) == []
    inspector = inspector_of(items)
    assert contents(scanned(inspector).values()) == contents(inspector.fetch(["1"])) == {"1": row}
