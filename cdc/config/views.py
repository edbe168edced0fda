"""What a pipeline file says of any sink and any view. Each type of sink extends these."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from pydantic import Field

from cdc.config.conditions import Where
from cdc.config.settings import AnyCase, ColumnNames, Name, Settings


class ShapeSettings(Settings):
    """Applied in this order."""

    where: Where = ()
    columns: ColumnNames = ()
    rename: Mapping[str, str] = {}
    transform: str | None = None

    @property
    def shaping(self) -> dict[str, Any]:
        """Those that are set, as plain JSON values. They belong in the definition that a generation is made from."""
        given = {name: value for name in ShapeSettings.model_fields if (value := getattr(self, name))}
        return msgspec.json.decode(msgspec.json.encode(given), type=dict[str, Any])


class ViewSettings(ShapeSettings):
    source: str = Field(alias="from")


class SinkSettings(Settings):
    type: Annotated[str, AnyCase]
    views: Mapping[Name, ViewSettings] = Field(min_length=1)
