"""The package in examples/plugin, installed as its author would, and run with no other way to find it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from cdc.conformance import Conformance

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin"


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    target = tmp_path_factory.mktemp("installed")

    def run(*arguments, **variables):
        environment = {**os.environ, **variables, "PYTHONPATH": str(target)}
        done = subprocess.run([sys.executable, *arguments], env=environment, cwd=target, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check")
    run("-m", "pip", "install", *offline, "--target", target, EXAMPLE)
    return run


def test_example_conforms_runs_and_joins_the_reference(python, stack, tmp_path):
    alone = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    alone |= {"KAFKA_BROKERS": stack.addresses()["KAFKA_BROKERS"]}
    output = python("-m", "pytest", "-v", "-p", "no:cacheprovider", "--basetemp", tmp_path / "work", EXAMPLE, **alone)
    passed = set(re.findall(r"::(test_\w+) PASSED", output))
    assert passed > {name for name in dir(Conformance) if name.startswith("test_")}
    assert "test_whole_lines_reach_sqlite_and_damage_is_repaired" in passed

    reference = python("-m", "cdc", "schema", "--markdown")
    assert "with the `type` `lines`" in reference
    assert "| `path` | text | required | The database file" in reference


def test_code_in_the_guide_is_the_example_s():
    source = "".join(path.read_text() for path in EXAMPLE.rglob("*") if path.suffix in (".py", ".toml"))
    guide = (EXAMPLE.parents[1] / "docs/guides/plugins.md").read_text()
    blocks = re.findall(r"^```(?:python|toml)\n(.*?)^```", guide, re.DOTALL | re.MULTILINE)
    assert blocks
    assert [block for block in blocks if block not in source] == []
