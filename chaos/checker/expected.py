"""What each view and topic should hold, as Postgres computes it."""

from collections.abc import Mapping

from chaos.checker.history import Row
from chaos.definition import Definition

_ORDER = "to_jsonb(o) || jsonb_build_object('amount', o.amount::text)"

# Each query gives a key and its JSON.
_ACCOUNTS = "SELECT id::text, to_jsonb(a) FROM accounts a"
_ORDERS = f"SELECT id::text, {_ORDER} FROM orders o"
_SPEND = """
    SELECT account_id::text, jsonb_build_object('n', count(*)::text, 'total', sum(amount)::text)
      FROM orders GROUP BY account_id
"""
_STATEMENTS = """
    SELECT id::text, jsonb_build_object('id', id, 'name', name, 'rev', rev) || (
               SELECT jsonb_build_object('orders', count(*), 'total', sum(amount)::text, 'largest', sum(most))
                 FROM orders LEFT JOIN (SELECT order_id, max(quantity) most FROM lines GROUP BY 1) l ON order_id = id
                WHERE account_id = a.id)
      FROM accounts a
"""
READINGS = """
    SELECT id::text, to_jsonb(r) || jsonb_build_object(
               'value', value::text, 'taken_at', to_char(taken_at AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS"Z"'))
      FROM readings r
"""


def topics(definition: Definition) -> dict[str, str]:
    queries = {"public.accounts": _ACCOUNTS, "public.orders": _ORDERS, "invoice": _invoices(definition)}
    if definition.has_products:
        queries["public.products"] = f"SELECT id::text, {_product(definition)} FROM products p"
    if definition.has_bursts:
        queries |= {"public.readings": READINGS, "statement": _STATEMENTS}
    return {f"chaos.store.{name}": query for name, query in queries.items()}


def views(definition: Definition) -> dict[str, str]:
    """By an alias, or by the start of a Redis key."""
    queries = {
        "chaos-accounts": _ACCOUNTS,
        "chaos-invoices": _invoices(definition),
        "order:": as_hashes(_ORDERS),
        "spend:": _SPEND,
    }
    if definition.has_products:
        shaped = f"""
            SELECT id::text, {_object(definition.columns) or _product(definition)}
                             || jsonb_build_object('gross', price * {definition.factor})
              FROM products p WHERE shelf IN {definition.shelves}
        """
        queries |= {"chaos-products": shaped, "product:": as_hashes(shaped)}
    if definition.has_bursts:
        queries["chaos-statements"] = _STATEMENTS
    return queries


def differences(name: str, found: Mapping[str, Row], expected: Mapping[str, Row]) -> list[str]:
    return [
        f"wrong row: {name} has {found.get(key)} for {key}, and Postgres {expected.get(key)}"
        for key in sorted(found.keys() | expected.keys())
        if found.get(key) != expected.get(key)
    ]


def _invoices(definition: Definition) -> str:
    return f"""
        SELECT id::text, {_ORDER} || jsonb_build_object(
            'account', (SELECT {_object(definition.embedded)} FROM accounts WHERE id = o.account_id),
            'lines', (SELECT coalesce(jsonb_agg(l ORDER BY l.id), '[]') FROM lines l WHERE order_id = o.id))
          FROM orders o
    """


def _product(definition: Definition) -> str:
    return f"""(to_jsonb(p) - '{{{",".join(definition.excluded)}}}'::text[])"""


def _object(columns: tuple[str, ...]) -> str:
    pairs = ", ".join(f"'{column}', {column}" for column in columns)
    return pairs and f"jsonb_build_object({pairs})"


def as_hashes(query: str) -> str:
    return f"""
        SELECT id, (SELECT jsonb_object_agg(key, value) FROM jsonb_each_text(item) WHERE value IS NOT NULL)
          FROM ({query}) rows (id, item)
    """
