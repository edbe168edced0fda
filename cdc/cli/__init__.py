"""The `cdc` command. Exit status: 0 fine, 1 a finding or failure, 2 bad usage or configuration."""

import os
import sys

import typer

from cdc.cli import develop, operate, report
from cdc.errors import CdcError, ConfigError
from cdc.operations.wait import AbandonedWait
from cdc.runtime.logs import configure_logging

app = typer.Typer(
    help="Keeps Elasticsearch and Redis views equal to Postgres, through Kafka.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they print local variables, which can hold secrets
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (  # in the order of the help
    develop.init_command,
    report.check_command,
    operate.plan_command,
    operate.run_command,
    report.wait_command,
    report.status_command,
    report.tail_command,
    develop.sql_command,
    develop.schema_command,
    report.verify_command,
    report.why_command,
    operate.refresh_command,
    operate.rebuild_command,
    operate.destroy_command,
    develop.demo_command,
):
    app.command(command.__name__.removesuffix("_command"))(command)
app.add_typer(operate.dlq_commands, name="dlq")
app.add_typer(develop.dev_commands, name="dev")


def main() -> None:
    configure_logging()
    try:
        app(prog_name="cdc")
    except CdcError as error:
        print(error, file=sys.stderr, flush=True)
        if isinstance(error, AbandonedWait):
            os._exit(1)  # Python would wait for any thread that the work has started
        sys.exit(2 if isinstance(error, ConfigError) else 1)
