"""The Dockerfile and docker-compose.yml, as far as they can be tested with no Docker engine."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from psycopg.conninfo import make_conninfo

from cdc import packages
from cdc.dev.servers import LOOPBACK, KafkaBroker, Postgres, Redis
from cdc_flink.settings import FlinkSettings
from tests.conftest import MAJOR
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]
PASSWORD = "p@ss/word#1"


def compose_config(password):
    program = packages.conda("docker-compose-5", "docker-compose 5.*") / "bin" / "docker-compose"
    command = [program, "--env-file", os.devnull, "--file", ROOT / "docker-compose.yml", "config", "--format=json"]
    return subprocess.run(command, env={"POSTGRES_PASSWORD": password}, capture_output=True, text=True)


@pytest.fixture(scope="module")
def services():
    done = compose_config(PASSWORD)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


def instructions(name):
    """The arguments of each such instruction, in the Dockerfile's last stage."""
    return re.findall(rf"(?m)^{name} (.*)", (ROOT / "Dockerfile").read_text().rpartition("\nFROM ")[2])


def image_variables():
    return dict(each.split("=") for each in instructions("ENV"))


def test_compose_file_needs_a_password():
    assert "in a file called .env" in compose_config("").stderr


def test_ports_are_on_loopback_and_the_pipeline_waits_for_healthy_servers(services):
    assert {port["host_ip"] for service in services.values() for port in service["ports"]} == {LOOPBACK}
    assert all(service["healthcheck"]["test"] for service in services.values())
    waits = {name: each["condition"] for name, each in services["pipeline"]["depends_on"].items()}
    assert waits == dict.fromkeys(["postgres", "kafka", "elasticsearch", "redis"], "service_healthy")


def test_state_of_streams_is_on_a_volume_that_the_images_user_owns(services):
    file = Path(image_variables()["CDC_CONFIG"])
    volumes = [each["target"] for each in services["pipeline"]["volumes"] if each["type"] == "volume"]
    assert any((file.parent / FlinkSettings().state).is_relative_to(each) for each in volumes)
    owned = re.search(rf"install -d -o {instructions('USER')[-1]} (.*)", instructions("RUN")[0])[1]
    assert sorted(owned.split()) == sorted(volumes)


def test_images_have_the_versions_that_are_tested(services):
    tags = {name: service["image"].rpartition(":")[2] for name, service in services.items() if "image" in service}
    assert tags == {
        "postgres": str(packages.POSTGRES_MAJOR),
        "kafka": packages.KAFKA,
        "elasticsearch": packages.ELASTICSEARCH,
        "redis": packages.REDIS,
    }


def test_image_is_not_run_as_root_and_is_sent_all_that_it_is_built_from():
    assert int(instructions("USER")[-1]) > 0
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    folders = project["tool"]["setuptools"]["packages"]["find"]["where"]
    needed = {"pyproject.toml", "setup.py", project["project"]["readme"], "cdc", *folders} - {"."}
    assert needed <= set(re.findall(r"(?m)^!(.*)", (ROOT / ".dockerignore").read_text()))
    extras = re.search(r"pip install .*'\.\[(.*)\]'", (ROOT / "Dockerfile").read_text())[1].split(",")
    assert set(extras) <= project["project"]["optional-dependencies"].keys()


class Host:
    """Runs the containers' commands on this machine, with its ports in place of theirs."""

    def __init__(self, services, stack, own_server, folder):
        self._services, self._folder = services, folder
        self.postgres = own_server(Postgres, start=False, major=MAJOR)
        self.kafka, self.redis = own_server(KafkaBroker, start=False), own_server(Redis, start=False)
        self._ports = {
            "5432": self.postgres.port(),
            "9092": self.kafka.port(),
            "19092": self.kafka.port("containers"),
            "19093": self.kafka.port("controller"),
            "9200": stack.elasticsearch.port(),
            "6379": self.redis.port(),
            "8642": self.redis.port("pipeline"),
        }
        programs = (Path(sys.executable), self.postgres.program("psql"), packages.redis() / "bin" / "redis-cli")
        self._path = os.pathsep.join([*(str(each.parent) for each in programs), os.environ["PATH"]])

    def local(self, text):
        text = re.sub(rf"(\b(?:{'|'.join(self._services)}|0\.0\.0\.0)|(?<=//))(?=:\d)", LOOPBACK, text)
        return re.sub(rf"(?<![\d.])({'|'.join(self._ports)})\b", lambda match: str(self._ports[match[1]]), text)

    def mounted(self, service, target):
        [source] = [each["source"] for each in self._services[service]["volumes"] if each["target"].startswith(target)]
        return Path(source)

    def start_servers(self):
        variables = self._services["kafka"]["environment"]
        settings = {
            name.removeprefix("KAFKA_").lower().replace("_", "."): self.local(value)
            for name, value in variables.items()
            if name.startswith("KAFKA_")
        }
        self.kafka.settings = settings | {"log.dirs": "data"}
        self.postgres.settings = {"wal_level": "replica"} | dict(
            each.split("=") for each in self._services["postgres"]["command"][2::2]
        )
        self.redis.options = self._services["redis"]["command"][1:]
        for server in (self.kafka, self.postgres, self.redis):
            server.launch()
        for server in (self.kafka, self.postgres, self.redis):
            server.wait_until_ready()

        # As the image's entry point does.
        variables = self._services["postgres"]["environment"]
        psql = [self.postgres.program("psql"), "--set=ON_ERROR_STOP=1"]
        address, database = self.postgres.address, variables["POSTGRES_DB"]
        subprocess.run([*psql, address, "-c", f"CREATE DATABASE {database}"], check=True)
        script = self.mounted("postgres", "/docker-entrypoint-initdb.d/")
        password = f"ALTER ROLE postgres PASSWORD '{variables['POSTGRES_PASSWORD']}'"
        subprocess.run([*psql, make_conninfo(address, dbname=database), "-f", script, "-c", password], check=True)

    def use_pipeline_file(self, index):
        """Only the index's name changes, since other tests share that server."""
        image = image_variables()
        text = self.mounted("pipeline", image["CDC_CONFIG"]).read_text()
        (self._folder / "cdc.yaml").write_text(text.replace("      products:", f"      {index}:"))
        variables = image | self._services["pipeline"]["environment"]
        self._environment = {name: self.local(value) for name, value in variables.items()} | {
            "PATH": self._path,
            "CDC_CONFIG": str(self._folder / "cdc.yaml"),
            "PGHOST": LOOPBACK,
            "PGPORT": str(self.postgres.port()),
        }

    def start(self, command, **options):
        words = [self.local(word) for word in command]
        if words[0] == "redis-cli" and "-p" not in words:
            words[1:1] = ["-p", str(self.redis.port())]
        return subprocess.Popen(words, env=self._environment, cwd=self._folder, text=True, **options)

    def is_healthy(self, service):
        form, *command = self._services[service]["healthcheck"]["test"]
        assert form == "CMD"
        return self.start(command).wait() == 0


@pytest.mark.extended
def test_pipeline_runs_on_the_settings_and_commands_of_the_containers(services, stack, own_server, make_rig, tmp_path):
    rig = make_rig(search="elasticsearch")
    host = Host(services, stack, own_server, tmp_path)
    host.use_pipeline_file(f"{rig.name}-products")
    assert not any(map(host.is_healthy, ["postgres", "redis", "pipeline"]))
    host.start_servers()
    assert all(map(host.is_healthy, ["postgres", "redis", "elasticsearch"]))

    pipeline = host.start(json.loads(instructions("ENTRYPOINT")[0]) + json.loads(instructions("CMD")[0]))
    try:
        lines = re.findall(r"(?m)^docker compose exec \w+ (.*)", (ROOT / "docs/start/docker.md").read_text())
        printed = ""
        for line in lines:
            command = host.start(shlex.split(line), stdout=subprocess.PIPE)
            try:
                printed += command.communicate(timeout=150)[0]
            finally:
                command.kill()
            assert command.returncode == 0, line
        assert "price\n130.00" in printed
        assert rig.documents("products")["1000"]["name"] == "Teapot"
        eventually(lambda: host.is_healthy("pipeline"))
        assert host.start(json.loads(instructions("HEALTHCHECK")[0].partition(" CMD ")[2])).wait() == 0
        pipeline.send_signal(signal.SIGTERM)
        assert pipeline.wait(60) == 0
    finally:
        pipeline.kill()
        pipeline.wait()
