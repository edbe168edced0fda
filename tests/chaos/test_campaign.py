"""A short campaign: each kind of fault once, but for the slow ones and most edits."""

from dataclasses import replace

import pytest

from chaos.campaign import campaign
from chaos.faults import KINDS


@pytest.mark.early
@pytest.mark.extended
@pytest.mark.servers
@pytest.mark.timeout(900)
def test_every_promise_holds_through_each_quick_kind_of_fault():
    kinds = [replace(kind, weight=1) for kind in KINDS.values() if not kind.slow and kind.group != "edits"]
    kinds.append(KINDS["edit_columns"])
    outcome = campaign(seed=1, kinds=kinds, count=len(kinds), per_round=len(kinds) // 2)
    assert outcome.problems == []
    assert outcome.faults == {kind.name: 1 for kind in kinds}
    assert outcome.quiet_points >= 3 and outcome.unhealed_rounds >= 1
    assert outcome.streamed > 0 and outcome.posted > 0 and outcome.looks > 0 and outcome.bursts > 0
