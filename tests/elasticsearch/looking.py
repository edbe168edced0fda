"""Ways to look into a view that is driven by hand."""

import json


def scanned(inspector):
    return {item.id: item for page in inspector.scan() for item in page}


def inspector_of(items):
    return items.view.inspect(items.generation, items.schema)


def hits(items, **search):
    items.view.make_readable(items.generation)
    return items.rig.search.search(index=items.generation.name, size=1000, **search)["hits"]["hits"]


def found(items, **search):
    return [hit["_id"] for hit in hits(items, **search)]


def mapped(items):
    name = items.generation.name
    return items.rig.search.indices.get_mapping(index=name)[name]["mappings"]


def index_settings(items):
    name = items.generation.name
    return items.rig.search.indices.get_settings(index=name, flat_settings=True)[name]["settings"]


def contents(things):
    return {item.id: json.loads(item.content) for item in things if item}
