import re
import subprocess
import sys
from pathlib import Path

import pytest

import cdc
from tests.examples.example import CONFIG
from tests.support.waiting import eventually


def test_example_in_the_manual(rig, tmp_path, monkeypatch):
    """Only names change, since other tests share these servers."""
    rig.sql((CONFIG / "shop.sql").read_text())
    text = (CONFIG / "shop.yaml").read_text().replace("name: shop", f"name: {rig.name}")
    text = text.replace("      products:", f"      {rig.name}-products:").replace('"product:', f'"{rig.name}:product:')
    (tmp_path / "config").mkdir()
    (tmp_path / "config/shop.yaml").write_text(text.replace("type: elasticsearch", f"type: {rig.search_type}"))
    monkeypatch.chdir(tmp_path)
    for name in ("DATABASE_URL", "KAFKA_BROKERS", "ELASTICSEARCH_URL", "REDIS_URL"):
        monkeypatch.setenv(name, rig.environment[name])
    page = (Path(__file__).parents[2] / "docs/guides/python.md").read_text()
    [code], names = re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE), {}
    exec(code.replace('"product:', f'"{rig.name}:product:'), names)

    names["test_new_price_reaches_the_cache"]()
    assert rig.keys() == {}
    assert rig.sql("SELECT 1 FROM pg_replication_slots WHERE slot_name = %s", [rig.slot]) == []


def test_drift_raises_until_it_is_repaired(rig):
    rig.sql((CONFIG / "shop.sql").read_text())
    foreign = {"from": {"topic": rig.topic("products")}, "key": "copy:{id}"}
    rig.configure(["products"], cache={"product": {"from": "products", "key": "product:{id}"}, "copy": foreign})
    pipeline = cdc.load(rig.file, rig.environment)
    rig.start()
    pipeline.wait()
    rig.cache.hset(f"{rig.name}:product:1", "name", "Pot")

    with pytest.raises(cdc.VerificationError, match='name: expected "Kettle", found "Pot"') as caught:
        pipeline.verify("product")
    assert caught.value.reports["cache.product"].different == 1
    with pytest.warns(UserWarning, match="cache.copy cannot be verified"):
        assert {label: each.repaired for label, each in pipeline.verify(repair=True).items()} == {"cache.product": 1}
    with pytest.raises(cdc.ConfigError, match="cannot be verified"):
        pipeline.verify("copy")


def test_run_that_cannot_start_says_why(rig):
    rig.configure(["absent"])
    pipeline = cdc.load(rig.file, rig.environment)
    [finding] = pipeline.check()
    with pytest.raises(cdc.FatalError, match=re.escape(finding.problem)), pipeline.running():
        pytest.fail("the block ran")


def test_run_that_ends_by_itself_fails_the_wait_and_the_block(rig):
    rig.sql((CONFIG / "shop.sql").read_text())
    rig.configure(["products"])
    with pytest.raises(cdc.FatalError, match="ended with status"), cdc.load(rig.file, rig.environment).running() as run:
        run._process.kill()
        eventually(lambda: run._process.poll())
        with pytest.raises(cdc.FatalError, match="ended with status -9"):
            run.wait(timeout=10)
    assert "Started" in run.log


def test_reader_of_another_instance_does_not_pass_for_a_start(rig):
    rig.sql((CONFIG / "shop.sql").read_text())
    rig.configure(["products"])
    rig.start()
    rig.wait()
    with pytest.raises(cdc.FatalError, match="has not started"), cdc.load(rig.file, rig.environment).running(timeout=0):
        pytest.fail("the block ran")


def test_importing_cdc_loads_no_client():
    code = "import cdc, sys; print(*{'confluent_kafka', 'psycopg', 'redis', 'typer', 'cdc.api'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"
