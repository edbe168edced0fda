"""Faults of the pipeline's own processes."""

import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from random import Random

import psutil

from chaos.faults.scene import Scene
from chaos.instances import READER, STREAMS, VERIFIER, Instance
from chaos.waiting import within

FIND_SECONDS = 10
TAKEOVER_SECONDS = 7  # the group's session time-out, and time for the next owner to get ahead
PAST_BATCH_LIFETIME_SECONDS = 65


def kill_reader(scene: Scene, chance: Random) -> bool:
    within(FIND_SECONDS, scene.reading)
    reading = scene.reading()
    return reading is not None and _signal(scene, reading[0], READER, signal.SIGKILL)


def kill_worker(scene: Scene, chance: Random) -> bool:
    return _signal(
        scene, chance.choice(scene.cluster.instances), chance.choice(scene.cluster.definition.sinks), signal.SIGKILL
    )


def kill_stream(scene: Scene, chance: Random) -> bool:
    """The process that runs it, or its JVM."""
    with scene.turns[STREAMS], suppress(psutil.NoSuchProcess):
        if family := _running_stream(scene):
            chance.choice(family).kill()
            return True
    return False


def zombie_stream(scene: Scene, chance: Random) -> bool:
    """Frozen with its JVM, for long enough that the other instance takes it over."""
    with scene.turns[STREAMS], suppress(psutil.NoSuchProcess), ExitStack() as thaw:
        for process in (family := _running_stream(scene)):
            thaw.enter_context(suppress(psutil.NoSuchProcess))
            process.suspend()
            thaw.callback(process.resume)
        time.sleep(PAST_BATCH_LIFETIME_SECONDS if family else 0)
        return bool(family)
    return False


def _running_stream(scene: Scene) -> list[psutil.Process]:
    """Its process and its JVM."""

    def find() -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            for instance in scene.cluster.instances:
                if (process := _at_work(instance, STREAMS)) and (jvm := process.children()):
                    return [process, *jvm]
        return []

    within(FIND_SECONDS, find)
    return find()


def kill_verifier(scene: Scene, chance: Random) -> bool:
    return _signal(scene, _verifying(scene), VERIFIER, signal.SIGKILL)


def zombie_verifier(scene: Scene, chance: Random) -> bool:
    """It wakes with rows that it read long before, and another instance has taken its place."""
    with _frozen(scene, _verifying(scene), VERIFIER, None) as frozen:
        time.sleep(TAKEOVER_SECONDS if frozen else 0)
        return frozen


def _verifying(scene: Scene) -> Instance:
    """The elected one has the most clients of Kafka, and so the most threads."""

    def threads(instance: Instance) -> int:
        with suppress(psutil.NoSuchProcess):
            return process.num_threads() if (process := _at_work(instance, VERIFIER)) else 0
        return 0

    return max(scene.cluster.instances, key=threads)


def rebalance(scene: Scene, chance: Random) -> bool:
    """A worker leaves its groups in good order, and its successor joins them."""
    return _signal(
        scene, chance.choice(scene.cluster.instances), chance.choice(scene.cluster.definition.sinks), signal.SIGTERM
    )


def kill_copy(scene: Scene, chance: Random) -> bool:
    restart(scene, chance.choice(scene.cluster.instances), signal.SIGKILL)
    return True


def restart(scene: Scene, instance: Instance, how: signal.Signals) -> None:
    def has_started() -> bool:
        if not instance.running:  # `cdc run` does not start while a server is away
            instance.start()
        return instance.child(READER) is not None

    with scene.turns[instance]:
        if not instance.running:  # the restart would hide that from the checker
            scene.problems.append(f"{instance.name} had stopped by itself")
        instance.stop(how)
        if not within(300, has_started):
            scene.problems.append(f"{instance.name} does not start again")


def zombie_reader(scene: Scene, chance: Random) -> bool:
    """Frozen with a batch on its way to Kafka. Its WAL sender is ended, to spare the 30 s that Postgres would wait."""
    with scene.turns[READER]:
        within(FIND_SECONDS, scene.reading)
        if not (reading := scene.reading()):
            return False
        instance, sender = reading
        with _frozen(scene, instance, READER, "kafka" if chance.random() < 0.7 else None) as frozen:
            if not frozen:
                return False
            scene.try_query(f"SELECT pg_terminate_backend({sender})")
            return _is_replaced(scene, instance, FIND_SECONDS)


def long_zombie_reader(scene: Scene, chance: Random) -> bool:
    """Frozen until Postgres gives up on it."""
    with scene.turns[READER]:
        within(FIND_SECONDS, scene.reading)
        if not (reading := scene.reading()):
            return False
        with _frozen(scene, reading[0], READER, None) as frozen:
            if frozen:
                time.sleep(32)
            return frozen and _is_replaced(scene, reading[0], 40)


def zombie_worker(scene: Scene, chance: Random) -> bool:
    return freeze_worker(scene, chance, chance.choice(scene.cluster.definition.sinks))


def freeze_worker(scene: Scene, chance: Random, sink: str) -> bool:
    """Often with a write on its way, which lands after the next owner's later ones."""
    instance = chance.choice(scene.cluster.instances)
    with _frozen(scene, instance, sink, sink if chance.random() < 0.7 and sink in instance.links else None) as frozen:
        time.sleep(TAKEOVER_SECONDS + chance.uniform(0, 3) if frozen else 0)
        return frozen


def long_zombie_worker(scene: Scene, chance: Random) -> bool:
    with _frozen(
        scene, chance.choice(scene.cluster.instances), chance.choice(scene.cluster.definition.sinks), None
    ) as frozen:
        time.sleep(PAST_BATCH_LIFETIME_SECONDS if frozen else 0)
        return frozen


def _is_replaced(scene: Scene, instance: Instance, seconds: float) -> bool:
    replaced = within(seconds, lambda: (now := scene.reading()) and now[0] is not instance)
    time.sleep(1)  # for the successor to commit
    return replaced


def _at_work(instance: Instance, component: str) -> psutil.Process | None:
    """One that is still importing its code would not count as a victim."""
    with suppress(psutil.NoSuchProcess):
        if (process := instance.child(component)) and process.status() != psutil.STATUS_STOPPED:
            return process if process.num_threads() > 8 else None  # Kafka's clients bring most of them
    return None


def _signal(scene: Scene, instance: Instance, component: str, how: signal.Signals) -> bool:
    within(FIND_SECONDS, lambda: _at_work(instance, component))
    with suppress(psutil.NoSuchProcess):
        if process := _at_work(instance, component):
            process.send_signal(how)
            return True
    return False


@contextmanager
def _frozen(scene: Scene, instance: Instance, component: str, held_service: str | None) -> Iterator[bool]:
    within(FIND_SECONDS, lambda: _at_work(instance, component))
    with ExitStack() as thaw:
        if held_service and scene.turns[link := instance.links[held_service]].acquire(blocking=False):
            thaw.callback(scene.turns[link].release)
            thaw.enter_context(link.stall())
            time.sleep(0.5)
        if process := _at_work(instance, component):
            thaw.enter_context(suppress(psutil.NoSuchProcess))
            with suppress(psutil.NoSuchProcess):
                process.suspend()
            thaw.callback(process.resume)
        yield process is not None
