"""Sets up an example of config/ as its header says."""

import json
import re
from pathlib import Path

CONFIG = Path(__file__).parents[2] / "config"


def set_up(rig, name, search_view=None):
    rig.sql((CONFIG / f"{name}.sql").read_text())
    write_file(rig, name, search_view)
    assert json.loads(rig.cdc("check", "--json").stdout)["findings"] == []


def write_file(rig, name, search_view):
    """Only names change, since other tests share these servers: indexes and keys get the rig's prefix."""
    text = (CONFIG / f"{name}.yaml").read_text()
    text = re.sub(r"(?m)^name: \w+", f"name: {rig.name}", text)
    text = re.sub(r'(?m)^ +key: "', rf"\g<0>{rig.name}:", text)
    if search_view:
        text = text.replace(f"      {search_view}:", f"      {rig.name}-{search_view}:")
    rig.file.write_text(text.replace("type: elasticsearch", f"type: {rig.search_type}"))


def succeeds(rig, *command):
    result = rig.cdc(*command)
    assert result.returncode == 0, result.stdout + result.stderr
