"""Sizes a view's batches, so that a slow transform or store finishes each of them long before its deadline."""

TRIAL_RECORDS = 50  # the size of the first batch, and the largest after a failure
AIM_SECONDS = 8  # so that a loop beats, and a stop is obeyed, in good time
_LONGEST_AIM_SECONDS = 20  # a batch that was read ahead must last through its predecessor's write too
_GROWTH = 8


class BatchSize:
    """How many records to take next, judging by how long the last batch took."""

    def __init__(self, most: int) -> None:
        self.records = min(TRIAL_RECORDS, most)
        self._most = most
        self._aim_seconds: float = AIM_SECONDS

    def succeeded(self, records: int, seconds: float) -> None:
        if not records:
            return
        if records <= TRIAL_RECORDS:  # where each request is slow whatever its size, small batches would gain nothing
            self._aim_seconds = min(max(AIM_SECONDS, 2 * seconds), _LONGEST_AIM_SECONDS)
        in_time = records * self._aim_seconds / max(seconds, 1e-6)
        self.records = max(1, int(min(in_time, max(self.records, _GROWTH * records), self._most)))

    def failed(self) -> None:
        """Halving ends at one record, so a batch that fails by its size or by chance gets through in the end."""
        self.records = max(1, min(TRIAL_RECORDS, self.records // 2))
