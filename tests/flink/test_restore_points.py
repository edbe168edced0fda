import os
import shutil
import time

import pytest

from cdc.errors import FatalError
from cdc_flink.runner.job import RestorePoints

HOUR = 3600


def write(folder, *paths, age=0):
    for path in paths:
        (folder / path).mkdir(parents=True)
        (metadata := folder / path / "_metadata").touch()
        os.utime(metadata, (time.time() - age,) * 2)


def chosen(folder, known_ms=None):
    point = RestorePoints(folder).choose(known_ms)
    return point and str(point.path.relative_to(folder))


def test_newest_whole_checkpoint_or_savepoint_is_chosen(tmp_path):
    assert chosen(tmp_path) is None
    write(tmp_path, "9/job/chk-9", "9/job/chk-10")
    (tmp_path / "9/job/chk-11").mkdir()
    assert chosen(tmp_path) == "9/job/chk-10"
    write(tmp_path, "10/savepoint-ab", age=HOUR)
    assert chosen(tmp_path) == "10/savepoint-ab"


def test_checkpoint_whose_transaction_may_have_expired_is_never_resumed(tmp_path):
    write(tmp_path, "1/job/chk-1", "1/job/chk-2", age=HOUR)
    assert chosen(tmp_path) == chosen(tmp_path) == "1/job/chk-1"
    write(tmp_path, "2/job/chk-2")  # a copy, with a new date
    assert chosen(tmp_path, known_ms=(time.time() - HOUR) * 1000) == "1/job/chk-1"


def test_job_that_was_frozen_goes_back_to_before_that(tmp_path):
    write(tmp_path, "1/job/chk-7", "1/job/chk-8", age=HOUR)
    assert not RestorePoints(tmp_path).has_pause()
    write(tmp_path, "1/job/chk-9", "1/job/chk-10")
    assert RestorePoints(tmp_path).has_pause()
    assert chosen(tmp_path) == "1/job/chk-7"
    assert not RestorePoints(tmp_path).has_pause()
    shutil.rmtree(tmp_path / "1/job/chk-7")
    with pytest.raises(FatalError, match="needs a rebuild"):
        chosen(tmp_path)


def test_runs_are_kept_until_two_later_points_stand(tmp_path):
    def pruned():
        RestorePoints(tmp_path).prune()
        return sorted(path.name for path in tmp_path.iterdir())

    write(tmp_path, "1/job/chk-1", "2/savepoint-ab", "4/job/chk-3")
    (tmp_path / "3").mkdir()
    assert pruned() == ["2", "4"]
    write(tmp_path, "4/job/chk-4")
    assert pruned() == ["4"]
