"""Names of tables and topics, as settings hold them."""

from typing import Annotated

from pydantic import AfterValidator, PlainValidator, WithJsonSchema

from cdc.config.settings import invalid
from cdc.config.spellings import TEXT
from cdc.log.names import is_topic_name
from cdc_postgres import identifiers


def _table(name: object) -> tuple[str, str]:
    pattern = identifiers.parse(name) if isinstance(name, str) else None
    if not (pattern and pattern.exact):
        raise invalid("expected one table's name, such as orders, sales.orders or '\"Order Lines\"'.")
    return pattern.exact


def _topic(name: str) -> str:
    if not is_topic_name(name):
        raise invalid("a topic's name is up to 249 letters, digits, '.', '_' or '-'.")
    return name


TableName = Annotated[tuple[str, str], PlainValidator(_table), WithJsonSchema(TEXT)]
TopicName = Annotated[str, AfterValidator(_topic)]
