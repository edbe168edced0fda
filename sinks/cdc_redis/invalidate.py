"""`as: invalidate`: deletes the keys of a cache that the application fills, whenever their rows change."""

from collections.abc import Iterator, Mapping, Sequence

from cdc import ChangeEvent, Finding, Schema, StatelessView
from cdc.rows import decode_row, text_of
from cdc.settings import digest
from cdc_redis.checks import column_findings
from cdc_redis.contributions import BOOKKEEPING_PREFIX, KeyTemplate
from cdc_redis.deployment import RedisDeployment
from cdc_redis.meta import KeyLayout
from cdc_redis.settings import RedisViewSettings


class InvalidatingView(StatelessView):
    """Deletes the key that a row made before a change, and the one that it makes after. It writes nothing."""

    batch_size = 1000

    def __init__(
        self, deployment: RedisDeployment, settings: RedisViewSettings, stored: Mapping[str, KeyLayout]
    ) -> None:
        self._deployment = deployment
        self._settings = settings
        self._template = KeyTemplate(settings.key)
        self._stored = stored  # the sink's views that hold rows

    def check(self, schema: Schema) -> list[Finding]:
        return list(column_findings(self._settings, schema)) or list(self._overlaps(schema))

    def needs_before(self, schema: Schema) -> bool:
        return not set(self._template.columns) <= set(schema.key)

    def send(self, events: Sequence[ChangeEvent]) -> None:
        self._deployment.delete({key.encode() for event in events for key in keys_of(self._template, event)})

    def server_id(self) -> str:
        """A restart from a dump, or a failover to a replica that lags, brings deleted keys back."""
        return digest(sorted(str(info.get("run_id")) for info in self._deployment.infos("server")))

    def _overlaps(self, schema: Schema) -> Iterator[Finding]:
        layout = KeyLayout.of(self._settings, schema)
        for name, theirs in self._stored.items():
            example = theirs.template.fill(dict.fromkeys(theirs.template.columns, "1")) or ""
            if layout.values_in(example) is not None:
                problem = f"This could delete a key of the view {name}, such as {example}."
                yield Finding(problem, "Give each view a prefix that the other's keys cannot start with.", ("key",))


def keys_of(template: KeyTemplate, event: ChangeEvent) -> Iterator[str]:
    """The application has made these keys, so no value in them is escaped. A NULL makes none."""
    kinds = {column.name: column.type.kind for column in event.schema.usable_columns}
    key_fields = decode_row(event.key)
    for row in (event.before, event.after):
        fields = decode_row(row) | key_fields if row else key_fields
        texts = [text_of(fields[name], kinds.get(name, "text")) for name in template.columns if name in fields]
        if len(texts) == len(template.columns) and None not in texts:
            key = "".join(literal + (text or "") for literal, text in zip(template.literals, [*texts, ""], strict=True))
            if not key.startswith(BOOKKEEPING_PREFIX):
                yield key
