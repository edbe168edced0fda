import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

from cdc.dev.servers import LOOPBACK


@contextmanager
def cutting_relay(port, turns):
    """An address that leads to `port`, and drops each connection when the server has answered `turns` times."""

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError), socket.create_connection((LOOPBACK, port)) as server:
                answers, speaker = 0, self.request
                while True:
                    former, speaker = speaker, select.select([server, self.request], [], [])[0][0]
                    answers += former is server and speaker is not server
                    if answers == turns or not (data := speaker.recv(65536)):
                        return
                    (self.request if speaker is server else server).sendall(data)

    with socketserver.ThreadingTCPServer((LOOPBACK, 0), Relay) as relay:
        relay.daemon_threads = True
        threading.Thread(target=relay.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"{LOOPBACK}:{relay.server_address[1]}"
        finally:
            relay.shutdown()
