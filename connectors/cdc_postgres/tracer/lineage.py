"""How an expression's lineage follows from those of its operands."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from cdc_postgres.tracer.paths import BoundTerm, Lineage, RelationFacts, Term

UNKNOWN = Lineage()


def of_column(use: int, table: RelationFacts, name: str) -> Lineage:
    column = next(each for each in table.columns if each.name == name)
    unique = (name,) in table.unique
    bound = (BoundTerm(use, Term((name,)), column.type_name, column.exact, column.is_array, unique=unique),)
    return Lineage(bound, bound, frozenset({(use, name)}))


def of_constant(sql: str, uses: Collection[int]) -> Lineage:
    """A SELECT whose constant is not the wanted value has no row that matters."""
    type_name = "integer" if sql.isdecimal() else "text"
    return Lineage(tuple(BoundTerm(use, Term((), sql), type_name) for use in sorted(uses)))


def of_extreme(value: Lineage) -> Lineage:
    """A minimum or a maximum is the value of some row, though not of the row that gave the columns beside it."""
    return Lineage(origins=tuple(replace(each, of_any_row=True, is_array=False) for each in value.origins))


def of_either(values: Sequence[Lineage]) -> Lineage:
    """The lineage of a column that comes from any of these, as in a union."""
    known = all(each.origins for each in values)
    return Lineage(
        tuple(replace(sink, unique=False) for each in values for sink in each.sinks),
        tuple(origin for each in values for origin in each.origins) if known else (),
        frozenset().union(*(each.reads for each in values)),
    )


def of_elements(array: Lineage) -> Lineage:
    def elements(terms: Sequence[BoundTerm]) -> tuple[BoundTerm, ...]:
        return tuple(BoundTerm(a.use, Term(a.term.columns, elements=True), exact=False) for a in terms if a.is_array)

    known = all(each.is_array for each in array.origins)
    return Lineage(elements(array.sinks), elements(array.origins) if known else ())


def of_operation(sql: str, type_name: str, operands: Sequence[Lineage | str]) -> Lineage:
    """Applies an operation that cannot fail and is NULL if any operand is. A `str` is a constant's SQL."""
    values = [each for each in operands if isinstance(each, Lineage)]

    def over(use: int, side: str) -> BoundTerm | None:
        terms, exact = [], True
        for operand in operands:
            if isinstance(operand, str):
                terms.append(Term((), operand))
                continue
            found = [each for each in getattr(operand, side) if each.use == use]
            if len(found) != 1 or found[0].of_any_row or found[0].term.elements:
                return None
            terms.append(found[0].term)
            exact &= found[0].exact
        columns = tuple(column for term in terms for column in term.columns)
        return BoundTerm(use, Term(columns, sql.format(*(term.sql for term in terms))), type_name, exact)

    if not values:
        return UNKNOWN
    sinks = (over(each.use, "sinks") for each in values[0].sinks)
    origins = [over(each.use, "origins") for each in values[0].origins]
    of_one_row = len(values) == 1 or all(len(each.origins) == 1 for each in values)
    return Lineage(tuple(filter(None, sinks)), tuple(filter(None, origins)) if of_one_row and all(origins) else ())


def has_type(value: Lineage, *names: str) -> bool:
    return all(each.type_name in names for each in (*value.sinks, *value.origins))


def within(value: Lineage, uses: Collection[int]) -> Lineage:
    """Lets a condition on the value through only to these uses."""
    return replace(value, sinks=tuple(each for each in value.sinks if each.use in uses))


def after_grouping(value: Lineage) -> Lineage:
    """A group has one spelling of its value, which need not be the changed row's."""
    return replace(value, sinks=tuple(each for each in value.sinks if each.exact or each.unique))
