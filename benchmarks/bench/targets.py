"""What each ratio must reach and aims at, and whether it did."""

from dataclasses import dataclass

from benchmarks.bench.results import EVERYONE, Results

Bounds = tuple[float, float]  # what must be reached, and the aim


@dataclass(frozen=True)
class Target:
    title: str
    measure: str
    figure: str
    peers: tuple[str, ...]  # the best of them counts
    must: float
    aim: float
    ours: str = "headrace"
    base: float = 0  # what it is set against, where it has no peer

    @property
    def more_is_better(self) -> bool:
        return self.aim > self.must

    def margin(self, ratio: float, bound: float) -> float:
        """1 or more where the bound is met."""
        return ratio / bound if self.more_is_better else bound / ratio


@dataclass(frozen=True)
class Standing:
    target: Target
    verdict: str
    ratio: float | None = None


def _against_debezium(title: str, measure: str, rate: Bounds, cpu: Bounds = (0.25, 0.2)) -> list[Target]:
    return [
        Target(f"{title}: rate ÷ Debezium's", measure, "late_rate", ("debezium",), *rate),
        Target(f"{title}: CPU per row ÷ Debezium's", measure, "cpu_us", ("debezium",), *cpu),
        Target(f"{title}: peak memory ÷ Debezium's", measure, "peak_mb", ("debezium",), 1 / 4, 1 / 5),
    ]


def _against_ourselves(title: str, ours: str, base: str, time: Bounds = (1.2, 1)) -> list[Target]:
    return [
        Target(title.format("time per row"), "scaling", "row_us", (base,), *time, ours),
        Target(title.format("peak memory"), "scaling", "peak_mb", (base,), 1.2, 1, ours),
    ]


def _embedded(title: str, case: str, figure: str, peer: str | None, must: float, aim: float) -> Target:
    peers = (peer,) if peer else ()
    return Target(f"Embedded {case}: {title}", "document-cost", figure, peers, must, aim, f"embedded {case}, 10N", 1)


_PGSYNC = ("pgsync", "pgsync --wal")
_MODELS_ALONE = ("model alone", "model alone, spinning")
_USERS = "10,000 users"

TARGETS = [
    Target("Postgres to a search index: rate ÷ the peer stack's", "to-search", "rate", ("debezium",), 2, 3),
    Target("Postgres to Redis: rate ÷ the peer stack's", "to-redis", "rate", ("debezium",), 2, 3),
    *_against_debezium("Narrow inserts", "narrow", (2.3, 3), (0.22, 0.15)),
    *_against_debezium("pgbench", "pgbench", (1.5, 3)),
    *_against_debezium("Wide jsonb rows", "wide", (2, 3)),
    *_against_debezium("Snapshot", "snapshot", (2.5, 4), (0.2, 0.1)),
    Target(
        "Elasticsearch worker: rate ÷ that of prebuilt requests", "elasticsearch", "late_rate", ("prebuilt",), 0.8, 0.95
    ),
    Target("Redis worker: rate ÷ that of prebuilt calls", "redis", "late_rate", ("prebuilt",), 0.8, 0.9),
    Target("Commit to Redis: p99 ÷ Debezium's p99 to Kafka", "latency", "p99_ms", ("debezium to kafka",), 2, 1),
    Target("/wait: what it adds to the p99 to Redis ÷ 50 ms", "wait", "added_ms", (), 1, 0.5, base=50),
    Target("/wait: barriers a second ÷ 100", "wait", "barrier_rate", (), 1, 0.8, base=100),
    Target("/wait, two instances: barriers a second ÷ 100", "wait", "barrier_rate", (), 1, 0.8, "two instances", 100),
    Target("Nested documents, load: rate ÷ PGSync's", "nested", "rate", _PGSYNC, 4, 8),
    Target("Nested documents, updates: rate ÷ PGSync's", "nested", "update_rate", _PGSYNC, 2, 5),
    _embedded("events a document", "UPDATE", "events_a_document", None, 3, 1),
    _embedded("reads a row", "UPDATE", "reads_a_row", None, 5, 2),
    _embedded("CPU at 10N ÷ that at N", "UPDATE", "cpu_seconds", "embedded UPDATE, N", 12, 10),
    _embedded("other table's delay ÷ a plain one's", "UPDATE", "other_table_ms", "plain UPDATE, 10N", 2, 1),
    _embedded("CPU ÷ a plain table's", "transactions", "cpu_seconds", "plain transactions, 10N", 10, 3),
    Target("Document by fields, load: rate ÷ by embed", "fields", "rate", ("embed",), 1, 1.2, "fields"),
    Target("Document by fields, updates: rate ÷ by embed", "fields", "update_rate", ("embed",), 1, 1.2, "fields"),
    *(
        Target(
            f"One child by {form}: {name} at 10N ÷ at N", "one-child", figure, (f"{form}, N",), 1.2, 1, f"{form}, 10N"
        )
        for form in ("fields", "sql")
        for name, figure in (("rows read", "reads_a_change"), ("delay", "p50_ms"))
    ),
    Target(
        "TRUNCATE: other table's delay ÷ an UPDATE's",
        "migrations",
        "other_table_ms",
        ("UPDATE, 10N",),
        2,
        1,
        "TRUNCATE, 10N",
    ),
    Target("Live change during a refresh: p99 in seconds", "live-refresh", "p99_ms", (), 2, 1, "10N", 1000),
    *_against_ourselves("Ten times the rows: {} ÷ the base case's", "ten times the rows", "one table"),
    *_against_ourselves("500 tables: {} ÷ one table's", "many tables", "ten times the rows", (1.3, 1.1)),
    *(
        Target(f"Verify of {title}: rate ÷ 0.1.0's", measure, "rate", (f"0.1.0, {form}",), 3, 4, f"headrace, {form}")
        for title, measure, form in (
            ("an index", "verify-search", "documents"),
            ("Redis hashes", "verify-redis", "hash"),
            ("Redis JSON", "verify-redis", "json"),
        )
    ),
    *(
        Target(
            f"Verify of 100 views{size}: time ÷ one view's",
            "verify-views",
            "command_seconds",
            (f"one view{size}",),
            3,
            1.5,
            f"100 views{size}",
        )
        for size in ("", ", ten times the rows")
    ),
    Target(
        "`cdc why` among ten million records: time ÷ 3 s",
        "why",
        "command_seconds",
        (),
        1,
        0.5,
        "the slowest verdict",
        3,
    ),
    *(
        Target(
            f"Always verified, {way}: peak memory at 10N rows ÷ at N",
            "always-verified",
            "peak_mb",
            (f"{way}, N",),
            1.2,
            1,
            f"{way}, 10N",
        )
        for way in ("slices", "whole")
    ),
    Target("Always verified: rate ÷ its `rate`", "always-verified", "rate", (), 1.05, 1, "slices, 10N", 20_000),
    Target("100 idle views: CPU ÷ 5% of a core", "idle", "idle_percent", (), 1, 0.5, "100 views", 5),
    Target("Slow transform: rate ÷ its own", "slow", "own_rate_percent", (), 0.8, 0.95, "transform, 10,000 rows", 100),
    Target("Slow store: rate ÷ its own", "slow", "own_rate_percent", (), 0.8, 0.95, "store, 10,000 rows", 100),
    Target("Vectors: rate ÷ that of the model alone", "vectors", "rate", _MODELS_ALONE, 0.8, 0.95),
    Target("Window that follows its table: rate ÷ plain Flink's", "window", "rate", ("flink",), 0.5, 1),
    Target("Closed window: rate ÷ plain Flink's", "closed-window", "rate", ("flink",), 0.5, 1),
    Target("spend.yaml: rate ÷ 200,000 payments in 3 minutes", "top-n", "rate", (), 1, 3, _USERS, 200_000 / 180),
    Target(
        "spend.yaml, ten times the users: CPU ÷ the base case's",
        "top-n",
        "cpu_us",
        (_USERS,),
        10,
        2,
        "100,000 users",
    ),
]


def standing(target: Target, results: Results) -> Standing:
    if target.measure not in results.measures:
        return Standing(target, "not run")
    outcomes = results.measures[target.measure].outcomes
    if EVERYONE in outcomes:
        return Standing(target, "failed")
    names = (target.ours, *target.peers)
    if failures := [name for name in names if outcomes[name].failure]:
        return Standing(target, f"{', '.join(failures)} failed")
    ours, *peers = figures = [outcomes[name].figures.get(target.figure, 0) for name in names]
    if not all(figures) or any(outcomes[name].too_short for name in names):
        return Standing(target, "too few rows to time")
    ratio = ours / (max if target.more_is_better else min)(peers or [target.base])
    if target.margin(ratio, target.aim) >= 1:
        return Standing(target, "aim met", ratio)
    return Standing(target, "met" if target.margin(ratio, target.must) >= 1 else "missed", ratio)
