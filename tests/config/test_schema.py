"""The JSON Schema and the reference: up to date, and of one mind with the loader."""

import json
import re
from pathlib import Path

import pytest
from jsonschema import Draft7Validator
from ruamel.yaml import YAML
from typer.testing import CliRunner

from cdc.cli import app
from cdc.config.json_schema import plain_schema
from tests.config.conftest import FILE

ROOT = Path(__file__).parents[2]
SCHEMA = json.loads((ROOT / "config" / "schema.json").read_text())
EXAMPLES = [*sorted(ROOT.glob("config/*.yaml")), ROOT / "cdc/dev/demo.yaml"]

KAFKA, CONNECTOR, TABLE, VIEW, CACHE = (
    "kafka:\n",
    "    type: postgres\n",
    "- products",
    "from: products}",
    "        key:",
)
STREAM = "streams: {s: {from: products, compute: {n: count(*)}, %s}}\nsinks:"
WINDOW = STREAM % "window: {tumbling: 1m}, %s"
EMBED = "    documents: {d: {table: a, embed: {b: {table: b, %s}}}}\n" + CONNECTOR


def kafka(line):
    return KAFKA, f"{KAFKA}  {line}\n"


def view(keys):
    return VIEW, f"from: products, {keys}}}"


def errors(text):
    data = YAML(typ="safe", pure=True).load(text)
    return problems(json.loads(json.dumps(data, default=str)))  # an editor takes a date for text


def problems(data):
    return [error.message for error in Draft7Validator(SCHEMA).iter_errors(data)]


@pytest.mark.parametrize(
    ("file", "options"), [("config/schema.json", []), ("docs/reference/settings.md", ["--markdown"])]
)
def test_committed_file_is_what_the_models_give(file, options):
    printed = CliRunner().invoke(app, ["schema", *options], catch_exceptions=False).stdout
    up_to_date = printed == (ROOT / file).read_text()
    assert up_to_date, "run `make reference`"


def test_schema_is_valid_and_every_key_is_described():
    Draft7Validator.check_schema(SCHEMA)
    root = plain_schema()
    models = [root, *root["definitions"].values()]
    assert [
        (m["title"], key) for m in models for key, field in m["properties"].items() if "description" not in field
    ] == []


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_example_is_valid(path):
    assert errors(path.read_text()) == []


def test_yaml_in_the_manual_is_valid():
    """A fragment is put in its place in a whole file."""
    whole, checked = YAML(typ="safe", pure=True).load(FILE), 0
    store, search = whole["connectors"]["store"], whole["sinks"]["search"]
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        for block in re.findall(r"^```yaml\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
            part = YAML(typ="safe", pure=True).load(block)
            keys = part.keys() if isinstance(part, dict) else set()
            if keys & SCHEMA["properties"].keys():
                placed = part
            elif keys & {"tables", "documents", "outbox"}:
                placed = {"connectors": {"store": store | part}}
            elif "sentinel" in keys:
                placed = {"sinks": {"cache": whole["sinks"]["cache"] | part}}
            elif "views" in keys:
                placed = {"sinks": {"search": search | part}}
            elif keys and all(isinstance(each, dict) and "inputs" in each for each in part.values()):
                placed = {"streams": part}
            else:
                continue  # no part of a pipeline, or less than a view
            assert problems(whole | placed) == [], page.name
            checked += 1
    assert checked >= 12


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *map(kafka, ["partitions: ${N}", "partitions: '8'", "partitions:", "replication: ${R:-1}"]),
        *map(
            kafka,
            [
                "history: 1.5 Hours",
                "history: 2W",
                "history: ${N}d",
                "properties: {linger.ms: 5, socket.keepalive.enable: true}",
            ],
        ),
        ("127.0.0.1:1\n", "[127.0.0.1:1, 127.0.0.1:2]\n"),
        ("name: shop", "name: ${NAME:-shop}"),
        ("type: postgres", "type: Postgres"),
        ("type: redis", "type: ${TYPE:-redis}"),
        (CONNECTOR, f"{CONNECTOR}    password: 12345\n    tls: {{}}\n    slot:\n"),
        (TABLE, "- {name: products, exclude: secret, key: [id], mask: {card: {constant: 0}}}"),
        (CONNECTOR, EMBED % "join: b_id, through: links, order_by: n desc, embed: {c: {table: c}}"),
        (CONNECTOR, EMBED % "join: {b_id: id}, through: {table: links, join: a_id}"),
        *map(view, ["where: {a: null, b: [1, x, null], c: {GT: 2024-02-29}, d: true}", "columns: name"]),
        (VIEW, "from: {topic: prices, format: JSON, key: sku}}"),
        (CACHE, f"        as: JSON\n        ttl: 30 min\n{CACHE}"),
        ("redis://127.0.0.1:1", "redis://primary\n    sentinel: {hosts: 'a:1,b:2'}"),
        ("sinks:", WINDOW % "watermark: 0, time: paid_at, late: Dead-Letter, early: yes, by: id"),
        ("sinks:", WINDOW % "watermark: 0s, time: {column: at, sent: s}, late: {correct: 1h}, parallelism: '${N}'"),
        ("sinks:", "flink: {checkpoint: 2s}\nsinks:"),
    ],
)
def test_spelling_that_loads_is_valid(loaded, old, new):
    loaded(old, new, N="3")
    assert errors(FILE.replace(old, new, 1)) == []


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("sinks:", "sink: {}\nsinks:"),
        *map(kafka, ["partition: 1", "partitions: many", "partitions: 0", "history: 7", "history: 500ms"]),
        ("name: shop", "name: my shop"),
        ("name: shop", "name:"),
        ("  store:", "  my store:"),
        ("type: postgres", "type: mysql"),
        (CONNECTOR, ""),
        (CONNECTOR, "    type: POSTGRES\n    tabels: [a]\n"),
        (CONNECTOR, f"{CONNECTOR}    tls: {{authority: ca.pem}}\n"),
        (TABLE, "- {name: products, excluded: secret}"),
        (CONNECTOR, EMBED % "embed: {c: {table: c, order: n}}"),
        *map(view, ["key: '{id}'", "where: {a: {above: 1}}", "where: {a: []}", "where: a > 1"]),
        (VIEW, "from: {topic: prices, format: avro}}"),
        (CACHE, f"        as: list\n{CACHE}"),
        (CACHE, f"        index: products\n{CACHE}"),
        ("sinks:", STREAM % "window: {tumble: 1m}"),
        ("sinks:", WINDOW % "late: never"),
        ("sinks:", "flink: {checkpoints: 2s}\nsinks:"),
    ],
)
def test_mistake_that_the_loader_refuses_is_invalid(refused, old, new):
    refused(old, new)
    assert errors(FILE.replace(old, new, 1))
