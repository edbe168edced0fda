"""Finds Flink and a JDK in the cache, and fetches them on first use."""

import hashlib
import subprocess
from dataclasses import dataclass
from pathlib import Path

from cdc.errors import FatalError

_SOURCES = sorted(Path(__file__).parent.glob("*.java"))
_OPENED = ("io", "lang", "lang.reflect", "net", "nio", "text", "time", "util", "util.concurrent")
# Flink reaches into these by reflection, and so does py4j for a file lock.
JAVA_OPTIONS = [
    *(f"--add-opens=java.base/java.{name}=ALL-UNNAMED" for name in _OPENED),
    "--add-opens=java.base/sun.nio.ch=ALL-UNNAMED",
]


@dataclass(frozen=True)
class Installation:
    java: Path
    own_jars: list[Path]  # what any Flink has
    job_jars: list[Path]  # what a job must bring to a cluster


def install() -> Installation:
    try:
        from cdc.dev import packages  # slow to import, and only a process that runs Flink needs it
    except ModuleNotFoundError as error:
        remedy = "Install Headrace with its `local` extra: pip install '.[local]' in a clone."
        raise FatalError(f"Fetching Flink needs the package {error.name}.", remedy) from None
    jdk, flink = packages.java_home() / "bin", packages.flink()

    def build(target: Path) -> None:
        options = ["--release", "11", "-proc:none", "-nowarn", "-cp", f"{flink}/lib/*", "-d", str(target)]
        subprocess.run([jdk / "javac", *options, *_SOURCES], check=True)
        subprocess.run([jdk / "jar", "--create", "--file=functions.jar", "cdc"], cwd=target, check=True)

    digest = hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES))).hexdigest()[:12]
    functions = packages.installed(f"flink-{packages.FLINK}-functions-{digest}", build) / "functions.jar"
    return Installation(jdk / "java", sorted(flink.glob("lib/*.jar")), [flink / "kafka.jar", functions])
