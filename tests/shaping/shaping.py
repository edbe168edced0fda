"""Shapes rows by hand, with no server."""

import json

from cdc import Change, Column, Schema, Type
from cdc.schema import ViewSchema
from cdc.view_settings import ShapeSettings
from cdc.worker.shaping import RowShaper

FOREIGN = ViewSchema("theirs", (Column("id", Type("integer", "integer")),), ("id",), open=True)


def schema_of(**types):
    """Each column's Type, or just its kind. The key is `id`."""
    types = {"id": "integer", **types}
    columns = (Column(name, Type(each, each) if isinstance(each, str) else each) for name, each in types.items())
    return Schema("items", tuple(columns), ("id",), id=1)


def shape(folder=None, **settings):
    return RowShaper(ShapeSettings.model_validate(settings), folder)


def change(schema, row, key=1):
    """`row` is JSON text, or None for a delete."""
    return Change(json.dumps({"id": key}).encode(), 10, row and row.encode(), schema, 0, key)


def shaped(schema, row, **settings):
    [result], rejections = shape(**settings).apply([change(schema, row)])
    assert rejections == []
    return result


def findings(schema, **settings):
    return [(each.at, str(each)) for each in shape(**settings).check(schema)]
