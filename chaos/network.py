"""TCP proxies on loopback that cut, stall and lose traffic. All of them run on one thread."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from cdc.dev.servers import LOOPBACK

T = TypeVar("T")
IsWrite = Callable[[bytes], bool]


class Network:
    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.links: list[Link] = []
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()

    def link(self) -> "Link":
        self.links.append(Link(self))
        return self.links[-1]

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self.loop).result()

    def call(self, function: Callable[[], T]) -> T:
        async def on_the_loop() -> T:
            return function()

        return self.run(on_the_loop())

    def close(self) -> None:
        for link in self.links:
            link.close()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()


class Link:
    """All that lies between one client and one service, which may have several ports."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.pipes: set[Pipe] = set()
        self.refusing = False
        self.stalled = False
        self.delay = 0.0  # before each piece that a server sends
        self.doomed_write: IsWrite | None = None
        self.reply_lost = threading.Event()
        self._listeners: list[asyncio.Server] = []
        self._moved: dict[int, int] = {}

    def route(self, port: int) -> int:
        """A port that leads to this one."""

        def accept() -> asyncio.Protocol:
            return Pipe(self, self._moved.get(port, port)).client

        listener = self.network.run(self.network.loop.create_server(accept, LOOPBACK, 0))
        self._listeners.append(listener)
        return int(listener.sockets[0].getsockname()[1])

    def reroute(self, port: int, to: int) -> None:
        """New connections on the route to this port lead to another. Those that are open stay where they are."""
        self._moved[port] = to

    @contextmanager
    def cut(self) -> Iterator[int]:
        """Ends every connection, and each new one meanwhile. Gives how many there were."""
        self.refusing = True
        try:
            yield len(self._each(Pipe.end))
        finally:
            self.refusing = False

    @contextmanager
    def stall(self) -> Iterator[int]:
        """Holds all traffic, and delivers it afterwards, even if its sender has given up or died."""
        self.stalled = True
        try:
            yield len(self._each(Pipe.regulate))
        finally:
            self.stalled = False
            self._each(Pipe.regulate)

    def half_open(self, survivor: str) -> list["Pipe"]:
        """Closes one end of each connection. The `client` or `server` at the other end hears nothing more."""
        return self._each(lambda pipe: pipe.orphan(survivor))

    def reset(self, pipes: list["Pipe"]) -> None:
        self._each(lambda pipe: pipe.end() if pipe in pipes else None)

    def lose_reply(self, is_write: IsWrite, seconds: float) -> bool:
        """Lets the next write through, and hangs up in place of its reply. False if none came."""
        self.reply_lost.clear()
        self.doomed_write = is_write
        self.reply_lost.wait(seconds)
        self.doomed_write = None
        return self.reply_lost.is_set()

    def close(self) -> None:
        for listener in self._listeners:
            self.network.call(listener.close)
        self._each(Pipe.end)

    def _each(self, act: Callable[["Pipe"], None]) -> list["Pipe"]:
        def act_on_all() -> list[Pipe]:
            pipes = list(self.pipes)
            for pipe in pipes:
                act(pipe)
            return pipes

        return self.network.call(act_on_all)


class Pipe:
    """One connection."""

    def __init__(self, link: Link, port: int) -> None:
        self.link = link
        self.client, self.server = _End(self), _End(self)
        self._port = port
        self._orphaned = False
        self._doomed = False
        self._delaying = False

    def connected(self, end: "_End") -> None:
        if end is self.client:
            self.link.pipes.add(self)
            self._connecting = self.link.network.loop.create_task(self._connect())
        if self.link.refusing or self not in self.link.pipes:
            self.end()
        self.regulate()

    def received(self, end: "_End", data: bytes) -> None:
        link, other = self.link, self._other(end)
        if self._orphaned or other.transport is None:
            return
        if end is self.server and self._doomed:
            link.reply_lost.set()
            self.end()
            return
        if end is self.client and (is_write := link.doomed_write) and is_write(data):
            self._doomed, link.doomed_write = True, None
        if end is self.server and link.delay:
            self._delaying = True
            self.regulate()
            link.network.loop.call_later(link.delay, self._deliver_late, data)
        else:
            other.transport.write(data)

    def lost(self, end: "_End") -> None:
        end.transport = None
        if not self._orphaned or self._other(end).transport is None:
            self.end()

    def regulate(self) -> None:
        for end in (self.client, self.server):
            other = self._other(end)
            held = self.link.stalled or other.congested or other.transport is None or self._delaying
            if end.transport and held and not self._orphaned:
                end.transport.pause_reading()
            elif end.transport:
                end.transport.resume_reading()

    def orphan(self, survivor: str) -> None:
        if not self._orphaned and self.client.transport and self.server.transport:
            self._orphaned = True
            (self.server.transport if survivor == "client" else self.client.transport).abort()
            self.regulate()

    def end(self) -> None:
        self.link.pipes.discard(self)
        for end in (self.client, self.server):
            if end.transport:
                end.transport.close()

    def _other(self, end: "_End") -> "_End":
        return self.server if end is self.client else self.client

    def _deliver_late(self, data: bytes) -> None:
        if self.client.transport:
            self.client.transport.write(data)
        self._delaying = False
        self.regulate()

    async def _connect(self) -> None:
        try:
            await self.link.network.loop.create_connection(lambda: self.server, LOOPBACK, self._port)
        except OSError:
            self.end()


class _End(asyncio.Protocol):
    def __init__(self, pipe: Pipe) -> None:
        self._pipe = pipe
        self.transport: asyncio.Transport | None = None
        self.congested = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        # Not at once: early releases of Python 3.11 go on reading a transport that is paused from here.
        self._pipe.link.network.loop.call_soon(self._pipe.connected, self)

    def data_received(self, data: bytes) -> None:
        self._pipe.received(self, data)

    def connection_lost(self, _error: Exception | None) -> None:
        self._pipe.lost(self)

    def pause_writing(self) -> None:
        self.congested = True
        self._pipe.regulate()

    def resume_writing(self) -> None:
        self.congested = False
        self._pipe.regulate()
