"""The conformance suite passes a correct sink, and fails each defect in the test that is named for it."""

import subprocess
import sys

import pytest

from cdc.conformance import Conformance
from tests.conformance.memory import Memory

CAUGHT_BY = [
    ("has no version check", "reordered_changes"),
    ("forgets deletes", "old_write_does_not_undo_a_delete"),
    ("counts a repeat twice", "duplicates"),
    ("counts a repeat twice", "write_that_landed"),
    ("counts a repeat twice", "batch_of_which_half_landed"),
    ("leaks its client's errors", "write_that_landed"),
    ("keeps versions in the worker", "late_batch"),
    ("goes by offsets alone", "changes_that_come_again_out_of_turn"),
    ("has no lock", "two_workers_at_once"),
    ("rounds versions", "versions_from_zero"),
    ("takes version 0 for none", "versions_from_zero"),
    ("ignores deadlines", "batch_past_its_deadline"),
    ("cuts keys short", "odd_text_keys"),
    ("rounds keys", "large_integer_keys"),
    ("joins keys naively", "composite_keys"),
    ("stores unstored columns", "shaped_rows"),
    ("creates twice", "workers_that_find_no_generation"),
    ("switches early", "readers_keep_the_old_rows"),
    ("keeps old rows", "readers_keep_the_old_rows"),
    ("inherits versions", "new_generation_owes_nothing"),
    ("lets old workers in", "worker_that_missed_the_switch"),
    ("reuses ids", "destroy_removes"),
    ("destroys nothing", "destroy_removes"),
    ("ignores empty batches", "offsets_follow"),
    ("skips lost writes", "offsets_do_not_pass_over"),
    ("moves offsets first", "offsets_do_not_pass_the_end"),
    ("scans one page", "inspector_finds"),
    ("fetches deleted rows", "inspector_fetches"),
    ("mends no delete", "mend_and_a_refresh"),
]


class TestCorrectSink(Conformance):
    @pytest.fixture
    def store(self):
        return Memory()


@pytest.mark.parametrize(("defect", "test"), CAUGHT_BY)
def test_sink_with_one_defect_fails(defect, test):
    [name] = [name for name in dir(Conformance) if name.startswith(f"test_{test}")]
    with pytest.raises((AssertionError, pytest.fail.Exception, ConnectionError)):
        getattr(Conformance(), name)(Memory(defect))


def test_headrace_itself_does_not_import_pytest():
    program = "import sys, cdc.cli, cdc.operations.child; assert 'pytest' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
