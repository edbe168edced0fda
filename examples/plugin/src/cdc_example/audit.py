import os
from collections.abc import Sequence
from pathlib import Path

from cdc import ChangeEvent, Sink, SinkSettings, StatelessView


class AuditSettings(SinkSettings):
    folder: Path


class AuditLog(StatelessView):
    def __init__(self, path: Path) -> None:
        self.path = path

    def send(self, events: Sequence[ChangeEvent]) -> None:
        with self.path.open("ab") as file:
            file.write(b"".join(event.to_json() + b"\n" for event in events))
            file.flush()
            os.fsync(file.fileno())


class AuditSink(Sink):
    Settings = AuditSettings
    settings: AuditSettings

    def view(self, name: str) -> AuditLog:
        return AuditLog(self.settings.folder / f"{name}.jsonl")
