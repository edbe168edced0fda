"""Flink's planner: it checks SQL, compiles it to a plan, and submits a plan as a job."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from cdc.schema import Column
from cdc.streams.flink.jvm import Jvm, java_errors
from cdc.streams.flink.syntax import Node
from cdc.streams.flink.types import our_type

OPTIONS = {
    "table.local-time-zone": "UTC",
    "table.plan.compile.catalog-objects": "IDENTIFIER",  # a table's options hold secrets
    "table.optimizer.agg-phase-strategy": "ONE_PHASE",
}


class Planner:
    """Use it from one thread."""

    def __init__(self, jvm: Jvm, options: Mapping[str, str]) -> None:
        self._jvm = jvm
        self._api = jvm.flink.table.api
        self._no_details = jvm.array(self._api.ExplainDetail, 0)
        configuration = jvm.flink.configuration.Configuration.fromMap({**OPTIONS, **options})
        settings = self._api.EnvironmentSettings.newInstance().withConfiguration(configuration).build()
        self._environment = self._api.TableEnvironment.create(settings)

    def declare(self, statements: Iterable[str]) -> None:
        with java_errors():
            for statement in statements:
                self._environment.executeSql(statement)

    def columns_of(self, query: str) -> tuple[Column, ...]:
        with java_errors():
            found = self._environment.sqlQuery(query).getResolvedSchema().getColumns()
            types = [(each.getName(), each.getDataType().getLogicalType()) for each in found]
            return tuple(Column(name, our_type(logical, name)) for name, logical in types)

    def syntax_of(self, query: str) -> Node:
        with java_errors():
            return msgspec.json.decode(self._jvm.own.Syntax.query(self._environment, query), type=Node)

    def algebra_of(self, query: str) -> Any:
        """Calcite's `RelNode`, before it is optimized."""
        with java_errors():
            return self._environment.sqlQuery(query).getQueryOperation().getCalciteTree()

    def compile(self, insert: str) -> str:
        with java_errors():
            plan = str(self._environment.compilePlanSql(insert).asJsonString())
            # Some mistakes show only when its code is generated.
            self._load(plan).explain(self._api.ExplainFormat.TEXT, self._no_details)
            return plan

    def submit(self, plan: str) -> str:
        """Returns the job's id."""
        with java_errors():
            return str(self._load(plan).execute().getJobClient().get().getJobID().toHexString())

    def _load(self, plan: str) -> Any:
        return self._environment.loadPlan(self._api.PlanReference.fromJsonString(plan))
