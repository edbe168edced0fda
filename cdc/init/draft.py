"""A whole pipeline file around what a connector suggests."""

from collections.abc import Mapping
from dataclasses import dataclass

from cdc.init.yaml_text import Variable, as_yaml
from cdc.suggestion import Entry, Suggestion

CONNECTOR = "store"
MANY_VIEWS = 50  # past this, the default partitions of so many topics would weigh on a small Kafka
CROWDED_VIEWS = 400  # an index and its replica are two shards, and a node takes 1,000
VARIABLES = {
    **dict.fromkeys(("DATABASE_URL", "CDC_DATABASE_URL"), "the URL that you gave, which stays out of the file"),
    "KAFKA_BROKERS": "as host:port",
    "ELASTICSEARCH_URL": "as http://host:9200",
}

_HEADER = (
    "Written by `cdc init`, and yours to edit. Delete what you will not search: each view is a topic and an index.",
    "What is commented out needs the SQL that stands above it. To take it, run that SQL and delete the first #",
    "of its lines. A table or a whole document also has a view to turn on, at the end of the file.",
)


@dataclass(frozen=True)
class Draft:
    text: str
    unset: Mapping[str, str]  # the variables that it needs and the environment lacks, with what each should hold
    warnings: list[str]


def draft(kind: str, url: str, suggestion: Suggestion, environment: Mapping[str, str]) -> Draft:
    address = _address(url, suggestion.url_is_secret, environment)
    unset = [name for name in ("KAFKA_BROKERS", "ELASTICSEARCH_URL") if not environment.get(name)]
    if isinstance(address, Variable) and environment.get(address.name) != url:
        unset.insert(0, address.name)

    count = sum(not view.off for view in suggestion.views)
    kafka = [Entry("brokers", Variable("KAFKA_BROKERS"))]
    if count > MANY_VIEWS:
        kafka.append(Entry("partitions", 1, notes=["Of each topic. More would let several workers share a view."]))
    connector = [Entry("type", kind), Entry("url", address), *suggestion.settings]
    sections = [
        Entry(notes=_HEADER),
        Entry("name", suggestion.pipeline, notes=["Topics, the slot and the publication are named after it."]),
        Entry("kafka", entries=kafka),
        Entry("connectors", entries=[Entry(CONNECTOR, entries=connector)]),
        Entry("sinks", entries=[_search_sink(suggestion)]),
    ]
    crowded = f"{count} views need as many indexes, and a search node takes 1,000 shards. Choose fewer with --table."
    return Draft(
        as_yaml(sections), {name: VARIABLES[name] for name in unset}, [crowded] if count > CROWDED_VIEWS else []
    )


def index_of(suggestion: Suggestion, view: str) -> str:
    """With a prefix, since the cluster may well have an index that is named after a table."""
    return f"{suggestion.pipeline.lower()}-{view}"


def _address(url: str, secret: bool, environment: Mapping[str, str]) -> Variable | str:
    usual = environment.get("DATABASE_URL")
    if usual == url or (secret and not usual):
        return Variable("DATABASE_URL")
    return Variable("CDC_DATABASE_URL") if secret else url  # the usual one leads elsewhere


def _search_sink(suggestion: Suggestion) -> Entry:
    views = [
        Entry(view.name, {"from": view.source, "index": index_of(suggestion, view.name)}, off=view.off)
        for view in suggestion.views
    ]
    settings = [
        Entry("type", "elasticsearch", notes=["Or opensearch."]),
        Entry("url", Variable("ELASTICSEARCH_URL")),
        Entry("views", entries=views, notes=["Search each by the name in its `index`."]),
    ]
    return Entry("search", entries=settings)
