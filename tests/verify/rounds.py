"""Rounds of the standing comparison, with no election and no rest."""

from contextlib import closing, contextmanager
from types import SimpleNamespace

from cdc.health.observer import Observer
from cdc.verify.journal import RoundStore
from cdc.verify.rounds import ViewRound


@contextmanager
def rounds(rig, rate=100_000, repairs=False):
    """Gives a function that makes the steps of a view's round, as the elected instance would."""
    pipeline = rig.pipeline()
    with Observer(pipeline) as observer, closing(RoundStore(pipeline)) as store:
        pacing = SimpleNamespace(rate=rate, repairs=repairs, spend=lambda rows: None)

        def steps(view):
            store.records.catch_up()
            return ViewRound(observer, pipeline.view(view), store, pacing).steps()

        def whole(view):
            list(steps(view))
            return store.records.of(pipeline.view(view).label).result

        yield SimpleNamespace(steps=steps, whole=whole, store=store, pacing=pacing)
