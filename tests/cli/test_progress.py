from structlog.testing import capture_logs

from cdc.cli.terminal import progress_bar


def test_work_that_ends_within_the_quiet_time_logs_no_progress():
    for quiet_seconds, lines in [(0, 1), (3600, 0)]:
        with capture_logs() as logged, progress_bar("Verifying", quiet_seconds) as show:
            show(1, 0)
        assert len(logged) == lines
