"""PGSync as a contestant, from a virtual environment of its own, since its libraries clash with ours."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
from psycopg.conninfo import conninfo_to_dict

from cdc import packages
from tests.support.rig import Rig

VERSION = "7.3.0"
TUNING = {
    "ELASTICSEARCH_HTTP_COMPRESS": "false",  # on loopback it only costs
    "ELASTICSEARCH_TIMEOUT": "120",
    "GENERAL_LOGGING_LEVEL": "WARNING",
    "REDIS_SOCKET_TIMEOUT": "120",
}


def programs() -> Path:
    def install(target: Path) -> None:
        subprocess.run([sys.executable, "-m", "venv", target], check=True)
        pip = [target / "bin" / "python", "-m", "pip", "--disable-pip-version-check"]
        subprocess.run([*pip, "install", "--quiet", f"pgsync=={VERSION}"], check=True)

    return packages.installed(f"pgsync-{VERSION}", install) / "bin"


class PGSync:
    def __init__(self, rig: Rig, nodes: Mapping[str, Any]) -> None:
        self._rig = rig
        self._directory = rig.file.with_suffix(".pgsync")
        self._directory.mkdir()
        schema = [{"database": rig.name, "index": f"{rig.name}-documents", "nodes": nodes}]
        (self._directory / "schema.json").write_text(json.dumps(schema))

    @contextmanager
    def running(self, *options: str) -> Iterator[psutil.Process]:
        rig, database = self._rig, conninfo_to_dict(self._rig.url)
        environment = {
            "PATH": os.defpath,
            **{f"PG_{key.upper()}": str(database[key]) for key in ("host", "port", "user", "password")},
            **{variable: rig.addresses[variable] for variable in ("ELASTICSEARCH_URL", "REDIS_URL")},
            "OPENSEARCH": "true",
            **TUNING,
        }
        command = [programs() / "pgsync", "--config=schema.json", *options]
        with (
            (self._directory / "log").open("ab") as log,
            psutil.Popen(command, cwd=self._directory, env=environment, stdout=log, stderr=log) as process,
        ):
            try:
                yield process
            finally:
                if process.poll() is None:
                    process.kill()
