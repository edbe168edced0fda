"""What a file that `init` wrote comes to."""

from cdc.operations.check import check


def connector(rig):
    return rig.pipeline().file.data["connectors"]["store"]


def tables(rig):
    """The entries that are on, by name."""
    return {entry["name"]: entry for entry in connector(rig).get("tables", [])}


def embeds(rig):
    """The fields that are on, by document."""
    return {name: set(document["embed"]) for name, document in (connector(rig).get("documents") or {}).items()}


def assert_passes_check(rig):
    """With no warning either."""
    assert check(rig.pipeline()) == []
