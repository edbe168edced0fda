import json
from contextlib import closing

from tests.examples.example import set_up
from tests.support.receiver import SECRET, Receiver


def test_hooks_example_posts_paid_orders_and_evicts_changed_pages(rig):
    with closing(Receiver()) as receiver:
        rig.environment |= {"HOOK_URL": receiver.url, "HOOK_SECRET": SECRET}
        set_up(rig, "hooks")
        assert "send the changes from now on to the new view billing.paid" in rig.cdc("plan").stdout
        rig.cache.mset({f"{rig.name}:page:{slug}": "cached" for slug in ("hello", "hi", "prices")})
        running = rig.start()
        rig.wait()
        rig.sql("""
            UPDATE orders SET status = 'refunded' WHERE id = 1; UPDATE orders SET status = 'paid' WHERE id = 2;
            UPDATE posts SET slug = 'hi' WHERE id = 1
        """)
        rig.wait()
        assert receiver.take() == {
            "paid": [("d", {"id": 1, "total": "39.90"}, None), ("c", None, {"id": 2, "total": "24.00"})]
        }
        assert rig.keys("page:") == {"prices": "cached"}
        shown = json.loads(rig.cdc("status", "--json").stdout)
        assert shown["ok"] and [(each["name"], each["lag"]) for each in shown["views"]] == [("paid", 0), ("pages", 0)]
        running.stop()
