"""Which columns the settings select and mask. Each is followed by its number, so that no rename uncovers it."""

from cdc_postgres.catalog.refusal import Refusal, unknown_column
from cdc_postgres.catalog.relations import Relation
from cdc_postgres.catalog.table import Pins, Table
from cdc_postgres.identifiers import quote
from cdc_postgres.scope import Rules
from cdc_postgres.values.masks import Mask


def pin_columns(relation: Relation, rules: Rules, previous: Table | None) -> Pins:
    numbers = {each.name: each.number for each in relation.attributes}
    pins = {}
    for name in (*rules.exclude, *rules.mask, *rules.columns, *rules.key):
        earlier = previous.pins.get(name, []) if previous else []
        current = [numbers[name]] if name in numbers else []
        if pinned := [number for number in earlier if number not in current] + current:
            pins[name] = pinned
        elif name in (*rules.columns, *rules.key):
            raise unknown_column(name, relation)
    return pins


def selected_columns(relation: Relation, rules: Rules, pins: Pins, key: tuple[str, ...]) -> tuple[str, ...]:
    hidden = {number for name in rules.exclude for number in pins.get(name, [])}
    listed = {pins[name][-1] for name in rules.columns}
    selected = tuple(
        each.name for each in relation.attributes if each.number not in hidden and (not listed or each.number in listed)
    )
    if left_out := [name for name in key if name not in selected]:
        raise Refusal(f"needs its key column {quote(left_out[0])} in every event.", "Do not leave that column out.")
    return selected


def masked_columns(relation: Relation, rules: Rules, pins: Pins, key: tuple[str, ...]) -> dict[str, Mask]:
    by_number = {number: mask for name, mask in rules.mask.items() for number in pins.get(name, [])}
    masks = {each.name: by_number[each.number] for each in relation.attributes if each.number in by_number}
    if in_key := [name for name in key if name in masks]:
        raise Refusal(
            f"cannot have its key column {quote(in_key[0])} masked, since rows are looked up again by their keys.",
            "Choose another key with `key:`.",
        )
    return masks
