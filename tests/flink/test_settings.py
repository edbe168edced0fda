import subprocess
import sys

import pytest

from cdc.errors import ConfigError
from cdc.pipeline import load

FILE = """\
name: shop
kafka: {brokers: "127.0.0.1:1"}
connectors:
  store: {type: postgres, url: "postgresql://127.0.0.1:1/shop", tables: [public.*]}
streams:
  spend:
    from: payments
    watermark: 0s
    window: {tumbling: 10m}
    compute: {total: sum(amount)}
    late: dead_letter
  joined:
    inputs: {p: {from: spend}}
    sql: SELECT * FROM p
    key: id
"""


def loaded(tmp_path, old="", new=""):
    assert old in FILE
    (path := tmp_path / "shop.yaml").write_text(FILE.replace(old, new, 1))
    return load(path, {})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("{tumbling: 10m}\n    compute: {total: sum(amount)}\n    late: dead_letter",
         "{sliding: 10m}\n    compute: {total: sum(amount)}\n    late: {correct: 1h}", ":11: .*only tumbling"),
        ("key: id", "key: id\n    late: {correct: 1h}", ":16: .*raise `watermark`"),
        ("late: dead_letter", "state_ttl: 1h", ":11: .*could only lose events"),
        ("late: dead_letter", "late: ignore", ":11: .*dead_letter, drop, or"),
        ("late: dead_letter", "key: [a]", ":11: .*only with `sql`"),
        ("key: id", "key: id\n    watermark: 1m", ":16: .*belongs to a window"),
        ("SELECT * FROM p", r'''"SELECT '\ud83d' FROM p"''', ":14: .*half of a surrogate pair"),
        ("    key: id\n", "", "joined.key: this key is required"),
        ("{tumbling: 10m}", "{tumbling: 10m, session: 1m}", ":9: .*give one of"),
        ("{tumbling: 10m}", "{hopping: 10m}", ":9: .*go together"),
        ("{tumbling: 10m}", "{hopping: 10m, every: 3m}", ":9: .*1 to 1000 times this"),
        ("{tumbling: 10m}", "{hopping: 1d, every: 1s}", ":9: .*1 to 1000 times this"),
        ("10m}", "1d, timezone: Europe/Berln}", ":9: .*Did you mean 'Europe/Berlin'"),
        ("10m}", "1d, timezone: new york}", ":9: .*Did you mean 'America/New_York'"),
        ("10m}", "1d, timezone: CET}", ":9: .*full name"),
        ("{tumbling: 10m}", "{session: 1d, timezone: Europe/Berlin}", ":9: .*only tumbling and hopping"),
        ("{tumbling: 10m}", "{hopping: 1 month, every: 1d}", ":9: .*months differ in length"),
        ("{tumbling: 10m}", "{tumbling: 3 years}", ":9: .*at most 999 days"),
        ("{tumbling: 10m}", "{tumbling: monthly}", ":9: .*1 week or 1 month"),
        ("watermark: 0s", "as: table", ":8: .*window with no `late`. Remove"),
        ("watermark: 0s", "watermark: 5", ":8: .*with its unit"),
        ("watermark: 0s", "time: {column: a, received: b}", ":8: .*needs `sent`"),
        ("from: payments", "from: joined", ":7: .*only the streams above it"),
        ("from: payments", "from: {topic: other}", ":7: .*only those have a schema"),
        ("  spend:", "  store:", ":6: .*has this name too"),
        ("streams:", "flink: {cluster: 'flink:8081'}\nstreams:", ":5: .*a cluster needs `state`"),
        ("streams:", "flink: {cluster: 'http://u:hunter2@flink', state: /s}\nstreams:", r":5: .*no user\.$"),
        ("streams:", "flink: {state: 's3://bucket'}\nstreams:", ":5: .*path of a folder"),
    ],
)  # fmt: skip
def test_what_cannot_keep_the_promise_is_refused(tmp_path, old, new, message):
    with pytest.raises(ConfigError, match=message):
        loaded(tmp_path, old, new)


def test_only_a_change_of_logic_asks_for_a_rebuild(tmp_path):
    def definition(*edit):
        return loaded(tmp_path, *edit).streams["spend"].context.settings.definition

    for edit in [
        ("10m", "600 seconds"),
        ("dead_letter", "Dead-Letter"),
        ("watermark: 0s", "idle: 1m\n    parallelism: 4\n    when_quiet: hold"),
        ("late: dead_letter", "as: events"),
        ("10m", "10m, timezone: utc"),
    ]:
        assert definition(*edit) == definition()
    assert definition("10m", "11m") != definition() != definition("late: dead_letter", "")
    assert (
        definition() == '{"from":"payments","window":{"tumbling":"PT10M"},"compute":{"total":"sum(amount)"}}'
    )  # as in 0.1.0


def test_stream_hides_a_table_of_its_name_only_from_what_follows_it(tmp_path):
    pipeline = loaded(tmp_path, "from: payments", "from: spend")
    assert pipeline.streams["spend"].context.upstreams["events"].topic == pipeline.source("public.spend").topic
    assert pipeline.streams["joined"].context.upstreams["p"].topic == "shop.spend.results"


def test_pipeline_with_no_streams_loads_nothing_of_flink(tmp_path):
    (path := tmp_path / "shop.yaml").write_text(FILE.partition("streams:")[0])
    program = f"""
import sys, pathlib, cdc.cli, cdc.operations.child
cdc.pipeline.load(pathlib.Path({str(path)!r}))
print([name for name in sys.modules if name.startswith(("cdc_flink", "py4j"))])"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "[]\n"


def test_escaped_surrogate_pair_in_sql_is_its_character(tmp_path):
    def digest(text):
        return loaded(tmp_path, "SELECT * FROM p", f'''"SELECT '{text}' AS id FROM p"''').streams["joined"].digest

    assert digest(r"\ud83d\ude00") == digest("😀") != digest("?")
