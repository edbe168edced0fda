"""Edits of the pipeline file. Each is deployed to one instance after the other, and nobody runs `cdc rebuild`."""

import signal
import time
from collections.abc import Sequence
from dataclasses import replace
from random import Random
from typing import Any

from chaos.definition import Definition
from chaos.faults.processes import restart
from chaos.faults.scene import Scene
from chaos.progress import say
from chaos.waiting import within

REFUSAL_SECONDS = 400
_REFUSAL = b"search.products was not switched"

_NAME_TYPES = ["keyword", "text"]
_SHELVES = [(0, 1), (0, 1, 2), (0, 1, 3), (0, 1, 2, 3)]
_COLUMNS = [(), ("id", "name", "price", "rev"), ("id", "name", "price", "shelf", "rev")]
_EMBEDDED = [("name",), ("id", "name")]
_EXCLUDED = [(), ("secret",)]


def edit_mapping(scene: Scene, chance: Random) -> bool:
    return _edit(scene, chance, "name_type", _NAME_TYPES)


def edit_filter(scene: Scene, chance: Random) -> bool:
    return _edit(scene, chance, "shelves", _SHELVES)


def edit_columns(scene: Scene, chance: Random) -> bool:
    return _edit(scene, chance, "columns", _COLUMNS)


def edit_embed(scene: Scene, chance: Random) -> bool:
    return _edit(scene, chance, "embedded", _EMBEDDED)


def edit_exclude(scene: Scene, chance: Random) -> bool:
    return _edit(scene, chance, "excluded", _EXCLUDED)


def edit_transform(scene: Scene, chance: Random) -> bool:
    return _edit(scene, chance, "factor", range(2, 100))


def wrong_mapping(scene: Scene, chance: Random) -> bool:
    """It rejects every row. Once the switch has been refused, the file is corrected or put back."""

    def is_refused() -> bool:
        return any(_REFUSAL in instance.logged_since(start) for instance, start in starts.items())

    with scene.turns["edit"]:
        before, starts = scene.cluster.definition, {each: each.log.stat().st_size for each in scene.cluster.instances}
        _deploy(scene, chance, replace(before, name_type="long"))
        if not within(REFUSAL_SECONDS, is_refused):
            scene.problems.append("The switch to a mapping that rejects every row was not refused")
        _deploy(scene, chance, replace(before, name_type=chance.choice(_NAME_TYPES)))
    return True


def _edit(scene: Scene, chance: Random, setting: str, choices: Sequence[Any]) -> bool:
    with scene.turns["edit"]:
        before = scene.cluster.definition
        value = chance.choice([each for each in choices if each != getattr(before, setting)])
        _deploy(scene, chance, replace(before, **{setting: value}))
    return True


def _read_by(definition: Definition) -> object:
    return definition.embedded, definition.excluded


def _deploy(scene: Scene, chance: Random, definition: Definition) -> None:
    """The next edit may come before the views have been switched to this one."""
    cluster = scene.cluster
    # Earlier settings of the connector may show a hidden column only with `--rollback`.
    is_return = any(_read_by(each) == _read_by(definition) for each in cluster.definitions)
    file = cluster.add_definition(definition)
    say(f"    deploying {file.parent.name}: {definition}")
    for instance in cluster.instances:
        instance.options = ()  # `--rollback` was for the last deployment alone
    first, *others = chance.sample(cluster.instances, len(cluster.instances))
    for instance in (first, *others):
        if instance is not first and chance.random() < 0.5:
            restart(scene, instance, signal.SIGKILL)  # with the old file
            time.sleep(chance.uniform(0, 2))
        with scene.turns[instance]:
            instance.file, instance.options = file, ("--rollback",) if is_return else ()
        restart(scene, instance, chance.choice([signal.SIGTERM, signal.SIGTERM, signal.SIGKILL]))
        time.sleep(chance.uniform(0, 2))
