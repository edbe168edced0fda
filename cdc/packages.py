"""Installs pinned server software from conda-forge and Maven Central into a cache."""

import asyncio
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs
import rattler
from filelock import FileLock
from jgo.maven import MavenContext, PythonResolver
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from cdc.errors import FatalError

POSTGRES_MAJOR = 18
KAFKA = "4.4.0"
ELASTICSEARCH = "8.19.21"
OPENSEARCH = "3.5.0"
REDIS = "8.8"
VALKEY = "9.1"
JDK = "21"
FLINK = "2.2.1"
FLINK_KAFKA = "5.0.0-2.2"
_FLINK_MODULES = (
    "cep",
    "clients",
    "connector-base",
    "json",
    "statebackend-rocksdb",
    "table-planner_2.12",
    "table-runtime",
)

console = Console(stderr=True, highlight=False)


def cache_directory() -> Path:
    if chosen := os.environ.get("CDC_CACHE_DIR"):
        return Path(chosen).resolve()
    # Root's servers run as an unprivileged user, who cannot enter root's home.
    return platformdirs.site_cache_path("headrace") if os.geteuid() == 0 else platformdirs.user_cache_path("headrace")


def postgres(major: int) -> Path:
    return conda(f"postgres-{major}", f"postgresql {major}.*", "pgvector")


def redis() -> Path:
    return conda(f"redis-{REDIS}", f"redis-server {REDIS}.*")


def valkey() -> Path:
    return conda(f"valkey-{VALKEY}", f"valkey-server {VALKEY}.*")


def java_home() -> Path:
    return conda(f"jdk-{JDK}", f"openjdk {JDK}.*") / "lib" / "jvm"


def kafka() -> Path:
    """A folder of the broker's jars."""
    return installed(f"kafka-{KAFKA}", lambda target: _copy_jars(target, f"org.apache.kafka:kafka_2.13:{KAFKA}"))


def flink() -> Path:
    """A folder with Flink's jars in `lib`, and beside that its Kafka connector, which a cluster lacks."""

    def download(target: Path) -> None:
        (target / "lib").mkdir()
        _copy_jars(target / "lib", *(f"org.apache.flink:flink-{module}:{FLINK}" for module in _FLINK_MODULES))
        with _maven() as maven:  # apart, since it would bring in the older Flink that it was built with
            connector = maven.project("org.apache.flink", "flink-sql-connector-kafka").at_version(FLINK_KAFKA)
            shutil.copy(connector.artifact().resolve(), target / "kafka.jar")

    return installed(f"flink-{FLINK}", download)


def elasticsearch(version: str = ELASTICSEARCH) -> Path:
    """The home folder of Elastic's own minimal build."""

    def download(target: Path) -> None:
        with _maven() as maven:
            project = maven.project("org.elasticsearch.distribution.integ-test-zip", "elasticsearch")
            with zipfile.ZipFile(project.at_version(version).artifact(packaging="zip").resolve()) as archive:
                archive.extractall(target)
        for script in target.glob("*/bin/*"):
            script.chmod(0o755)

    return installed(f"elasticsearch-{version}", download) / f"elasticsearch-{version}"


def opensearch() -> Path:
    """The home folder of OpenSearch, with its k-NN plugin. That lacks its native engines, and so has only Lucene's."""
    home = Path("libexec", "opensearch")

    def download(target: Path) -> None:
        asyncio.run(_install_conda(target, f"opensearch =={OPENSEARCH}"))
        with _maven() as maven:
            plugin = maven.project("org.opensearch.plugin", "opensearch-knn").at_version(f"{OPENSEARCH}.0")
            with zipfile.ZipFile(plugin.artifact(packaging="zip").resolve()) as archive:
                archive.extractall(target / home / "plugins" / "opensearch-knn")

    return installed(f"opensearch-{OPENSEARCH}-knn", download) / home


def conda(name: str, *specs: str) -> Path:
    """A conda-forge environment that holds `specs`."""
    return installed(name, lambda target: asyncio.run(_install_conda(target, *specs)))


async def _install_conda(target: Path, *specs: str) -> None:
    records = await rattler.solve(
        ["conda-forge"],
        specs,
        gateway=rattler.Gateway(cache_dir=target.parent / "repodata"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, target, cache_dir=target.parent / "archives", show_progress=console.is_terminal)


def installed(name: str, download: Callable[[Path], None]) -> Path:
    target = cache_directory() / name
    complete = target / ".complete"
    if complete.exists():
        return target
    umask = os.umask(0o022)  # another user may run what root installs
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.parent / "install.lock"):
            if not complete.exists():
                console.print(f"Downloading {name} ...")
                shutil.rmtree(target, ignore_errors=True)
                target.mkdir()
                download(target)
                complete.touch()
    except Exception as error:  # the two installers' errors share no narrower class
        raise FatalError(
            f"Could not install {name} in {target.parent}: {error}",
            "Check the network, and that the folder is writable (CDC_CACHE_DIR names another). Then try again.",
        ) from error
    finally:
        os.umask(umask)
    return target


def _copy_jars(target: Path, *coordinates: str) -> None:
    """Copies these Maven artifacts, their dependencies and a logger."""
    with _maven() as maven:
        roots = [maven.create_dependency(each) for each in (*coordinates, "org.slf4j:slf4j-simple:1.7.36")]
        direct, transitive = maven.resolver.resolve(roots)
        for dependency in direct + transitive:
            shutil.copy(dependency.artifact.resolve(), target)


@contextmanager
def _maven() -> Iterator[MavenContext]:
    # A repository of its own each time, because jgo would trust a file that an interrupted download left.
    columns = (*Progress.get_default_columns(), DownloadColumn())
    with (
        tempfile.TemporaryDirectory() as repository,
        Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress,
    ):

        @contextmanager
        def show(filename: str, size: int) -> Iterator[Callable[[int], None]]:
            task = progress.add_task(filename, total=size)
            yield lambda count: progress.advance(task, count)
            progress.remove_task(task)

        yield MavenContext(repo_cache=Path(repository), resolver=PythonResolver(progress_callback=show))
