"""Why a table cannot be captured, and what would mend that."""

from cdc.config.settings import suggest
from cdc.finding import Finding, Place
from cdc_postgres.catalog.relations import Relation


class Refusal(Exception):
    """`problem` follows the table's name."""

    def __init__(self, problem: str, remedy: str, sql: str = "") -> None:
        self.problem = problem
        self.remedy = remedy
        self.sql = sql

    def finding(self, subject: str, at: Place) -> Finding:
        return Finding(f"{subject} {self.problem}", self.remedy, at, sql=self.sql)


def unknown_column(name: str, relation: Relation) -> Refusal:
    return Refusal(f"has no column '{name}'.", suggest(name, [each.name for each in relation.attributes]))


def require_met(needs: list[Refusal]) -> None:
    """Raises the first, with the SQL of all."""
    if needs:
        raise Refusal(needs[0].problem, needs[0].remedy, "\n".join(dict.fromkeys(need.sql for need in needs)))
