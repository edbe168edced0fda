"""The embedded Flink runs code for whoever it lets in, so it lets in only the process that started it."""

import signal
import socket
import ssl
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import product

import psutil

from cdc_flink.build import StreamNames
from cdc_flink.cluster import LOOPBACK, embedded_cluster
from cdc_flink.jvm import Jvm
from tests.flink.streaming import IN_SHARED_JVM

pytestmark = IN_SHARED_JVM

# A harmless request in each protocol, and how the answer starts if it is served.
REQUESTS = {
    "rest": (b"GET /overview HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n", b"HTTP/1.1 200"),
    "blob": (b"\0\0\x01\x01\0\0\0x\xff\xff\xff\xff", b"\0"),  # stores one byte
    "py4j": (b"c\nz:java.lang.System\ncurrentTimeMillis\ne\n", b"!y"),
}


def is_served(port, protocol, with_tls):
    """As a client with no credentials."""
    request, served = REQUESTS[protocol]
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    plain = socket.create_connection((LOOPBACK, port), 2)
    with plain, suppress(OSError), tls.wrap_socket(plain) if with_tls else plain as connection:
        connection.sendall(request)
        return connection.recv(100).startswith(served)
    return False


def embedded(jvm, state, stream):
    names = StreamNames("shop", stream)
    return embedded_cluster(jvm, names, state / names.prefix, 2)


def test_no_port_of_the_jvm_serves_a_client_without_credentials(jvm, tmp_path):
    process = psutil.Process(jvm.java.lang.ProcessHandle.current().pid())
    with embedded(jvm, tmp_path, "a") as cluster, embedded(jvm, tmp_path, "b"):
        assert cluster.live_jobs("") == {}  # so it does serve us
        listening = [each.laddr for each in process.net_connections() if each.status == psutil.CONN_LISTEN]
        assert [address.ip for address in listening] == [LOOPBACK] * len(REQUESTS)
        tries = list(product([address.port for address in listening], REQUESTS, [False, True]))
        with ThreadPoolExecutor(len(tries)) as clients:
            served = clients.map(lambda each: is_served(*each) and each, tries)
        assert list(filter(None, served)) == []
        [store] = tmp_path.rglob("*.jks")
        assert stat.S_IMODE(store.parent.stat().st_mode) == 0o700


def test_jvm_whose_exit_hangs_is_killed_when_its_process_is_gone():
    jvm = Jvm(["-XX:TieredStopAtLevel=1"])
    never_ends = jvm.java.util.concurrent.FutureTask(
        jvm.java.util.concurrent.Executors.callable(jvm.java.lang.Thread())
    )
    waiter = jvm.java.beans.EventHandler.create(jvm.java.lang.Class.forName("java.lang.Runnable"), never_ends, "get")
    jvm.java.lang.Runtime.getRuntime().addShutdownHook(jvm.java.lang.Thread(waiter))
    try:
        jvm._process.stdin.close()
        assert jvm._process.wait(30) == -signal.SIGKILL
    finally:
        jvm.kill()
