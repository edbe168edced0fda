"""The manual's text, and a shell in which to type its commands."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]
INDEX = ROOT / "docs/README.md"
MANUAL = sorted(ROOT.glob("docs/*/*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", INDEX, *MANUAL]


def blocks(text, language):
    return re.findall(rf"(?ms)^ *```{language}\n(.*?)^ *```", text)


def page(name):
    [path] = ROOT.glob(f"docs/*/{name}.md")
    return path.read_text()


def typed(script, rig, stack):
    """Runs it beside the rig's file. Returns what it printed, and the commands that failed."""
    folder = rig.file.parent
    output, failures = folder / "output", folder / "failures"
    failures.write_text("")
    path = os.pathsep.join([str(Path(sys.executable).parent), str(stack.directory / "bin"), os.environ["PATH"]])
    with output.open("w") as log:
        shell = subprocess.Popen(
            ["bash", "-c", f"trap 'echo \"$BASH_COMMAND\" >> failures' ERR\n{script}"],
            cwd=folder,
            env={**rig.environment, "PATH": path, "CDC_LISTEN": "off"},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        shell.wait(280)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    return output.read_text(), failures.read_text().splitlines()


def with_search_type(script, rig):
    """`cdc init` writes a sink for Elasticsearch."""
    return script.replace("cdc check", f"sed -i 's/type: elasticsearch/type: {rig.search_type}/' cdc.yaml; cdc check")


def assert_shows_in_order(output, lines):
    position = 0
    for line in lines:
        position = output.find(line, position)
        assert position >= 0, f"{line}\nis not in its place in\n{output}"
