import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "tutorial.md"


def test_commands_of_the_tutorial_print_what_it_shows(rig, stack, tmp_path):
    """Its first step is the rig's. Only the pipeline's name changes, since other tests share these servers."""
    page = PAGE.read_text().partition("## 2.")[2].replace("library", rig.name)
    blocks = re.findall(r"(?ms)^```(\w+)\n(.*?)^```", page)
    script = "".join(text for kind, text in blocks if kind == "sh")
    script = script.replace("cdc check", f"sed -i 's/type: elasticsearch/type: {rig.search_type}/' cdc.yaml; cdc check")
    path = os.pathsep.join([str(Path(sys.executable).parent), str(stack.directory / "bin"), os.environ["PATH"]])
    shell = subprocess.Popen(
        ["bash", "-ec", script],
        cwd=tmp_path,
        env={**rig.environment, "PATH": path, "CDC_LISTEN": "off"},
        stdin=subprocess.DEVNULL,
        stdout=(log := tmp_path / "output").open("w"),
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    try:
        status = shell.wait(280)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    output = log.read_text()

    assert status == 0, output
    position = 0
    for line in (line for kind, text in blocks if kind == "text" for line in text.splitlines()):
        position = output.find(line, position)
        assert position >= 0, f"{line}\nis not in\n{output}"
    [excerpt] = [text for kind, text in blocks if kind == "yaml"]
    assert excerpt in (tmp_path / "cdc.yaml").read_text()
    assert not rig.sql("SELECT FROM pg_replication_slots WHERE database = current_database()")
