"""A stop that meets a job as it fails. A real Flink does that only by chance."""

from unittest.mock import Mock

import pytest

from cdc_flink.cluster import FlinkCluster


@pytest.mark.parametrize("end", ["FAILED", "CANCELED", "SUSPENDED"])
def test_stop_gives_up_the_savepoint_of_a_job_that_has_ended_without_it(end):
    cluster = Mock(spec=FlinkCluster)
    cluster._request.side_effect = [{"request-id": "1"}, *[{"status": {"id": "IN_PROGRESS"}}] * 2]
    cluster.state.side_effect = ["RUNNING", end]
    assert FlinkCluster.stop_with_savepoint(cluster, "job", "file:///folder") is False
