import re

import psycopg
import pytest
import typer
from psycopg.conninfo import make_conninfo

from cdc.cli.develop import init_command


@pytest.fixture
def init(rig, monkeypatch, capsys):
    """Runs `cdc init` in this process, into the rig's file. Returns what it printed."""

    def run(url=None, status=0, **options):
        for name in ("DATABASE_URL", "KAFKA_BROKERS", "ELASTICSEARCH_URL"):
            monkeypatch.setenv(name, rig.environment[name])
        with pytest.raises(typer.Exit) as end:
            init_command(url or rig.environment["DATABASE_URL"], rig.file, **options)
        assert end.value.exit_code == status
        rig.file.write_text(rig.file.read_text().replace("type: elasticsearch", f"type: {rig.search_type}"))
        return capsys.readouterr().out

    return run


@pytest.fixture
def take_suggestions(rig):
    """Runs the SQL in the file's comments, and turns on all that is commented out."""

    def take():
        text = rig.file.read_text()
        statements = re.findall(r"(?m)# ((?:ALTER|CREATE|GRANT|COMMENT) .*;)$", text)
        for statement in dict.fromkeys(statements):
            rig.sql(statement)
        rig.file.write_text(re.sub(r"(?m)^( +)#(?=\S|  )", r"\1", text))

    return take


@pytest.fixture
def role(rig):
    """The pipeline's own, which is no superuser."""
    rig.sql(f"CREATE ROLE {rig.name} LOGIN REPLICATION PASSWORD 'hunter2'")
    rig.environment["DATABASE_URL"] = make_conninfo(rig.url, user=rig.name, password="hunter2")
    yield rig.name
    rig.close()  # the database holds what the role owns
    with psycopg.connect(rig.addresses["DATABASE_URL"], autocommit=True) as admin:
        admin.execute(f"DROP ROLE {rig.name}")
