"""One whole comparison of a view with its source."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from cdc.schema import Schema
from cdc.verify.audit import Audit
from cdc.verify.expectation import Expectation
from cdc.verify.first_look import FirstLook
from cdc.verify.judge import Judge
from cdc.verify.patience import Stalled
from cdc.verify.reasons import explain
from cdc.verify.spill import spill
from cdc.verify.subject import Subject, Superseded
from cdc.verify.suspects import Suspects
from cdc.verify.trail import Trail


@dataclass(frozen=True)
class Comparison:
    subject: Subject
    expectation: Expectation
    first_look: FirstLook
    suspects: Suspects
    stalled: Stalled | None  # if so, its drift may be mere lag
    audit: Audit | None  # of the stream that feeds it


@contextmanager
def compare(subject: Subject, show: Callable[[int, int], None]) -> Iterator[Comparison]:
    with spill() as database:
        expectation, suspects = Expectation(subject, subject.schema), Suspects(database)
        first_look = FirstLook(database, subject, expectation)
        # All that lies before these is in what the first look reads, since the log never runs ahead of the source.
        start = subject.ends(settled=True)
        stream = subject.pipeline.streams.get(subject.connector.name)
        audit = Audit(database, subject, stream) if stream else None
        with closing(audit.rows if audit else subject.connector.rows(subject.topic.name, subject.state)) as rows:
            if _layout(rows.schema) != _layout(subject.schema):
                raise Superseded(f"The columns that feed {subject.plan.label} have changed.")
            stalled = audit.settle() if audit else None
            first_look.scan(rows, show)
            if first_look.name_suspects():
                suspects.index()
                judge = Judge(subject, expectation, rows, suspects, first_look.page_size)
                try:
                    if stalled:
                        raise stalled
                    with closing(Trail(subject, start)) as trail:
                        judge.judge(trail)
                except Stalled as error:
                    judge.judge_unguarded()
                    stalled = error if suspects.has_drift() else stalled
                explain(database, subject, suspects)
            if audit:
                audit.conclude(expectation, suspects)
        subject.require_unchanged()
        yield Comparison(subject, expectation, first_look, suspects, stalled, audit)


def _layout(schema: Schema) -> object:
    return [(column.name, column.type) for column in schema.columns], schema.key
