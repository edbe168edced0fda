"""Real snapshots, in a repository of one test's own."""

from contextlib import contextmanager


class Snapshots:
    def __init__(self, rig):
        self._search, self._named = rig.search, {"repository": rig.name, "snapshot": "only"}

    def take(self, index):
        self._search.snapshot.create(**self._named, indices=index, include_global_state=False, wait_for_completion=True)

    def restore(self, **options):
        self._search.snapshot.restore(**self._named, wait_for_completion=True, **options)


@contextmanager
def repository(rig):
    rig.search.snapshot.create_repository(name=rig.name, body={"type": "fs", "settings": {"location": rig.name}})
    try:
        yield Snapshots(rig)
    finally:
        rig.search.snapshot.delete_repository(name=rig.name)
