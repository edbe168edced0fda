"""The names of a stream's topics, groups and job."""

from dataclasses import dataclass

from cdc.log.names import topic_name


@dataclass(frozen=True)
class StreamNames:
    pipeline: str
    stream: str

    @property
    def prefix(self) -> str:
        return f"{self.pipeline}.{self.stream}"

    @property
    def topic(self) -> str:
        return f"{self.prefix}.results"

    @property
    def requests(self) -> str:
        return f"{self.prefix}._requests"

    @property
    def lock(self) -> str:
        return f"{self.prefix}._lock"

    @property
    def builds(self) -> str:
        """What the names of every build start with."""
        return f"{self.prefix}._build-"


@dataclass(frozen=True)
class BuildNames:
    stream: StreamNames
    id: str

    @property
    def job(self) -> str:
        """Also its group, and the start of its transactional ids."""
        return self.stream.builds + self.id

    @property
    def output(self) -> str:
        return f"{self.job}.out"

    @property
    def late(self) -> str:
        return f"{self.job}.late"

    def staged(self, input_name: str) -> str:
        return f"{self.job}.{topic_name('in', input_name)}"
