"""What each view and topic should hold, as Postgres computes it."""

from collections.abc import Mapping

from chaos.checker.history import Row

_ORDER = "to_jsonb(o) || jsonb_build_object('amount', o.amount::text)"

# Each query gives a key and its JSON.
ACCOUNTS = "SELECT id::text, to_jsonb(a) FROM accounts a"
ORDERS = f"SELECT id::text, {_ORDER} FROM orders o"
INVOICES = f"""
    SELECT id::text, {_ORDER} || jsonb_build_object(
        'account', (SELECT jsonb_build_object('name', name) FROM accounts WHERE id = o.account_id),
        'lines', (SELECT coalesce(jsonb_agg(l ORDER BY l.id), '[]') FROM lines l WHERE order_id = o.id))
      FROM orders o
"""
ORDER_HASHES = """
    SELECT id::text, (SELECT jsonb_object_agg(key, value) FROM jsonb_each_text(to_jsonb(o)) WHERE value IS NOT NULL)
      FROM orders o
"""
SPEND = """
    SELECT account_id::text, jsonb_build_object('n', count(*)::text, 'total', sum(amount)::text)
      FROM orders GROUP BY account_id
"""


def differences(name: str, found: Mapping[str, Row], expected: Mapping[str, Row]) -> list[str]:
    return [
        f"wrong row: {name} has {found.get(key)} for {key}, and Postgres {expected.get(key)}"
        for key in sorted(found.keys() | expected.keys())
        if found.get(key) != expected.get(key)
    ]
