import json
import socket
import subprocess
import sys
from contextlib import closing

from tests.examples.example import set_up
from tests.manual.pages import blocks, page
from tests.stateless.test_webhook import event, sink_of
from tests.support.receiver import SECRET, Receiver
from tests.support.waiting import eventually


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


def test_receiver_in_the_manual_takes_signed_events():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    program = blocks(page("webhooks"), "python")[0].replace("8000", str(port))
    command, output = [sys.executable, "-c", program], {"stdout": subprocess.PIPE, "text": True}
    with closing(Receiver()) as other, subprocess.Popen(command, env={"HOOK_SECRET": SECRET}, **output) as server:
        try:
            sink = sink_of(other, url=f"http://127.0.0.1:{port}/hook")
            eventually(lambda: sink.check() == [])
            sink.view("all").send([event(1)])
            assert server.stdout.readline() == "c {'id': 1} {'id': 1, 'text': 'fine'}\n"
        finally:
            server.kill()
