"""Commit 40430c8, which is release 0.1.0 and format 1, installed in an environment of its own."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from cdc import packages

COMMIT = "40430c8"
ROOT = Path(__file__).parents[2]


def released_cdc(compiled=False):
    """The command. It ignores the working folder and PYTHONPATH, where today's code may be.

    The compiled decoder writes the same bytes as the plain one, and takes long to build. Only a benchmark needs it.
    """
    name = f"headrace-{COMMIT}-{sys.implementation.cache_tag}" + "-compiled" * compiled
    return [packages.installed(name, partial(_install, compiled)) / "bin" / "python", "-I", "-m", "cdc"]


def _install(compiled, target):
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "headrace.tar")
        if subprocess.run(["git", "archive", "--prefix=headrace/", "--output", source, COMMIT], cwd=ROOT).returncode:
            raise LookupError(f"this clone lacks the commit {COMMIT}. `git fetch --unshallow` brings it")
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", target], check=True)
        pip = [sys.executable, "-m", "pip", "--python", target / "bin" / "python", "install", "--quiet", "--no-compile"]
        environment = {**os.environ, "PYTHONPATH": ""} | ({} if compiled else {"CC": "false"})
        subprocess.run([*pip, f"headrace[local] @ {source.as_uri()}"], check=True, cwd=scratch, env=environment)
        if compiled:  # the install succeeds without a C compiler too
            subprocess.run([target / "bin" / "python", "-I", "-c", "import cdc_postgres._decoder"], check=True)
