"""`GET /wait`: who may ask, what a request may say, and the process that does the waiting.

It is a process for the reasons that the monitor is one. Its standard input is a socket, which carries lines of JSON:
first the pipeline file, and then orders to begin a wait or to give one up. Each wait gets one answer.

Waking a thread is most of what a wait costs here. So a caller's thread sends its order itself and then watches its
connection, and the thread that reads the answers also replies.
"""

import hashlib
import hmac
import os
import re
import select
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from email.message import Message
from functools import partial
from http import HTTPStatus
from itertools import count
from queue import SimpleQueue
from urllib.parse import parse_qs

import msgspec
import structlog

from cdc.config.file import PipelineFile
from cdc.errors import CdcError, ConfigError
from cdc.operations.barriers import WaitRequest
from cdc.operations.view_wait import UnfitKey, ViewWaiter
from cdc.pipeline import LoadedPipeline
from cdc.runtime.logs import configure_logging
from cdc.runtime.memory import release_periodically, use_one_heap
from cdc.runtime.supervisor import run_and_exit

log = structlog.get_logger()

NAME = "_wait"  # no connector or sink can have it
TOKEN_VARIABLE = "CDC_WAIT_TOKEN"
MAX_CALLERS = 500  # each takes a thread and a descriptor, of which a process may have only 1,024
DEFAULT_SECONDS, LONGEST_SECONDS = 10, 60
REASON_SECONDS = 0.5  # past a time-out, for the process to say what it was waiting for
HUNG_SECONDS = 20
LOOK_SECONDS = 1  # between a caller's looks at whether the process has ended
RESTART_SECONDS = 1
LINGER_SECONDS = 3600  # with no request for this long, the process ends
RELEASE_SECONDS = 60

_TOKEN = re.compile(r"[!-~]{16,}")
_SECONDS = re.compile(r"[0-9]{1,9}(\.[0-9]*)?|\.[0-9]+")
_USAGE = "Ask for /wait?view=NAME&timeout=SECONDS. `view` may repeat, and so may `key`."


class WaitRefused(CdcError):
    """Any answer but 200."""

    def __init__(self, status: HTTPStatus, problem: str, remedy: str = "") -> None:
        super().__init__(problem, remedy)
        self.status = status


class _WaitArguments(msgspec.Struct, frozen=True):
    """The file as the supervisor read it."""

    filename: str
    content: bytes
    linger_seconds: float


class _WaitOrder(msgspec.Struct, frozen=True, array_like=True):
    """Begins a wait, or with no view gives it up."""

    number: int
    views: list[str] = []
    keys: list[str] = []


class _WaitAnswer(msgspec.Struct, frozen=True, array_like=True):
    """How a wait ended. It has a problem unless the views are up to date."""

    number: int
    problem: str = ""
    remedy: str = ""
    was_given_up: bool = False
    status: HTTPStatus = HTTPStatus.GATEWAY_TIMEOUT  # if there is a problem


_NO_ANSWER = _WaitAnswer(
    0, "The process that waits is starting, or does not answer.", "Try again, or see the log of `cdc run`.", True
)


def token_of(environment: Mapping[str, str]) -> str | None:
    token = environment.get(TOKEN_VARIABLE, "").strip()
    if token and not _TOKEN.fullmatch(token):
        problem = f"{TOKEN_VARIABLE} must have at least 16 characters of ASCII, and no space."
        raise ConfigError(problem, "`openssl rand -hex 16` makes one.")
    return token or None


def is_from_a_web_page(headers: Message) -> bool:
    """Any page can have a browser ask a loopback address.

    The site is `none` for an address that the user typed, and for one that a page has the browser prefetch. A browser
    names no site for some addresses that lead here, such as 0.0.0.0. But each has Gecko in its own name.
    """
    if (site := headers["Sec-Fetch-Site"]) is None:
        return "Origin" in headers or "Gecko" in headers.get("User-Agent", "")
    return site != "none" or "Sec-Purpose" in headers


_Reply = Callable[[WaitRefused | None], None]  # it must not block, and any thread may call it


@dataclass(eq=False)
class _HttpCaller:
    """A request that has a place among the `MAX_CALLERS`. The first thread to know how it ends replies."""

    order: _WaitOrder
    seconds: float
    connection: socket.socket
    reply: _Reply
    leave: Callable[[], None]

    def __post_init__(self) -> None:
        self.deadline, self.has_hung_up = time.monotonic() + self.seconds, False
        self.answered, self._lock = threading.Event(), threading.Lock()

    @property
    def is_waiting(self) -> bool:
        return not (self.answered.is_set() or self.has_hung_up) and time.monotonic() < self.deadline

    def pause(self) -> None:
        """A reply does not end it, but the client's next request does, and so does its hanging up."""
        seconds, watch = max(0, min(LOOK_SECONDS, self.deadline - time.monotonic())), select.poll()
        watch.register(self.connection, select.POLLIN)
        if watch.poll(seconds * 1000) and not self.answered.is_set():
            try:
                self.has_hung_up = not self.connection.recv(1, socket.MSG_PEEK)
            except OSError:
                self.has_hung_up = True
            self.answered.wait(0 if self.has_hung_up else seconds)

    def answer(self, answer: _WaitAnswer) -> None:
        """Once this has returned, no other thread writes to the connection."""
        with self._lock:
            if not self.answered.is_set():
                self.answered.set()
                self.leave()
                prefix = f"Gave up after {self.seconds:g} s. " if answer.was_given_up else ""
                self.reply(
                    WaitRefused(answer.status, prefix + answer.problem, answer.remedy) if answer.problem else None
                )


class WaitRoute:
    """Answers the requests of any number of threads. It starts the process for the first, and again if that ends."""

    def __init__(self, pipeline: LoadedPipeline, token: str | None = None) -> None:
        self.has_token = token is not None
        self._digest = _digest(token or "")
        self._pipeline = pipeline
        self._room = threading.Semaphore(MAX_CALLERS)
        self._numbers = count()
        self._lock = threading.Lock()
        self._process: _WaitProcess | None = None

    def answer(self, query: str, headers: Message, is_local: bool, connection: socket.socket, reply: _Reply) -> None:
        """Calls `reply` once, with no refusal if the views are up to date. It may return up to a second after that."""
        try:
            self._require_allowed(headers, is_local)
            caller = _HttpCaller(*self._parse(query), connection, reply, self._room.release)
            if not self._room.acquire(blocking=False):
                problem = f"{MAX_CALLERS} callers are waiting already."
                raise WaitRefused(HTTPStatus.TOO_MANY_REQUESTS, problem, "Try again, or ask another instance.")
        except WaitRefused as refusal:
            return reply(refusal)
        try:
            self._wait(caller)
        finally:
            caller.answer(_NO_ANSWER)

    def close(self) -> None:
        if self._process:
            self._process.kill()

    def _require_allowed(self, headers: Message, is_local: bool) -> None:
        """A wait makes the source write."""
        if self.has_token:
            scheme, _, given = headers.get("Authorization", "").partition(" ")
            if not (hmac.compare_digest(_digest(given.strip()), self._digest) and scheme.lower() == "bearer"):
                remedy = f"Send the value of {TOKEN_VARIABLE} in the header `Authorization: Bearer TOKEN`."
                raise WaitRefused(HTTPStatus.UNAUTHORIZED, "The token is missing or wrong.", remedy)
        elif not is_local:
            remedy = f"Start `cdc run` with {TOKEN_VARIABLE} set, and send that as a bearer token."
            raise WaitRefused(HTTPStatus.FORBIDDEN, "Others can reach this server, so /wait needs a token.", remedy)
        elif is_from_a_web_page(headers):
            raise WaitRefused(HTTPStatus.FORBIDDEN, "A web page may not ask for /wait.", "Ask from your server's code.")

    def _parse(self, query: str) -> tuple[_WaitOrder, float]:
        given = parse_qs(query, keep_blank_values=True)
        if given.keys() - {"view", "key", "timeout"}:
            raise WaitRefused(HTTPStatus.BAD_REQUEST, "Only `view`, `key` and `timeout` may be given.", _USAGE)
        if "view" not in given:
            raise WaitRefused(HTTPStatus.BAD_REQUEST, "No view is named.", _USAGE)
        timeout, *more = given.get("timeout", [str(DEFAULT_SECONDS)])
        if more or not (_SECONDS.fullmatch(timeout) and 0 < float(timeout) <= LONGEST_SECONDS):
            problem = f"`timeout` is one number of seconds, above 0 and at most {LONGEST_SECONDS}."
            raise WaitRefused(HTTPStatus.BAD_REQUEST, problem, _USAGE)
        try:
            labels = [self._pipeline.view(name).label for name in dict.fromkeys(given["view"])]
        except ConfigError as error:
            raise WaitRefused(HTTPStatus.NOT_FOUND, error.problem, error.remedy) from None
        return _WaitOrder(next(self._numbers), labels, given.get("key", [])), float(timeout)

    def _wait(self, caller: _HttpCaller) -> None:
        """If the process ends, the next one begins the wait again. Its barrier still follows the request."""
        while caller.is_waiting:
            with self._lock:
                process = self._process
                if process is None or (process.has_ended and time.monotonic() > process.started_at + RESTART_SECONDS):
                    process = self._process = _WaitProcess(self._pipeline)
            if process.has_ended:
                time.sleep(RESTART_SECONDS / 10)
            else:
                process.wait(caller)


class _WaitProcess:
    """The supervisor's end of one process. No caller blocks on its socket, so none outstays its time-out."""

    def __init__(self, pipeline: LoadedPipeline) -> None:
        self.started_at, self.has_ended = time.monotonic(), False
        self._socket, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", __name__, NAME]
            self._process = subprocess.Popen(command, stdin=theirs.fileno(), process_group=0)
        log.info("Started", component=NAME, pid=self._process.pid)
        self._callers: dict[int, _HttpCaller] = {}
        self._silent_since: float | None = None  # when it first failed to give a reason
        self._sending = threading.Lock()
        self._unsent: SimpleQueue[bytes | None] = SimpleQueue()  # what the socket had no room for
        self._unsent_bytes = 0
        self._send(_WaitArguments(pipeline.file.filename, pipeline.file.content, LINGER_SECONDS))
        for work in (self._send_the_rest, self._receive):
            threading.Thread(target=work, daemon=True).start()

    def wait(self, caller: _HttpCaller) -> None:
        """The caller is left with no answer if the process has ended, or gives none."""
        number = caller.order.number
        self._callers[number] = caller
        try:
            self._send(caller.order)
            while caller.is_waiting and not self.has_ended:
                caller.pause()
            if caller.answered.is_set() or self.has_ended:
                return
            self._send(_WaitOrder(number))
            if not caller.answered.wait(REASON_SECONDS):
                self._silent_since = since = self._silent_since or time.monotonic()
                if time.monotonic() - since > HUNG_SECONDS and not self.has_ended:
                    log.warning("The process that waits hangs. Replacing it", component=NAME)
                    self.kill()
        finally:
            del self._callers[number]

    def kill(self) -> None:
        self._process.kill()

    def _send(self, message: msgspec.Struct) -> None:
        line = msgspec.json.encode(message) + b"\n"
        with self._sending:
            if not self._unsent_bytes:
                with suppress(OSError):
                    line = line[self._socket.send(line, socket.MSG_DONTWAIT) :]
            if line:
                self._unsent_bytes += len(line)
                self._unsent.put(line)

    def _send_the_rest(self) -> None:
        with suppress(OSError):  # `_receive` finds that it has ended
            while (rest := self._unsent.get()) is not None:
                self._socket.sendall(rest)
                with self._sending:
                    self._unsent_bytes -= len(rest)
        with self._sending:
            self._socket.close()

    def _receive(self) -> None:
        decode = msgspec.json.Decoder(_WaitAnswer).decode
        with suppress(OSError, msgspec.DecodeError), self._socket.makefile("rb") as lines:
            for answer in map(decode, lines):
                self._silent_since = None
                if caller := self._callers.get(answer.number):
                    caller.answer(answer)
        self.has_ended = True
        self._unsent.put(None)
        self.kill()
        self._process.wait()  # so that it leaves no zombie


def _digest(token: str) -> bytes:
    """Digests are what is compared, so that the time taken does not tell a token's length either."""
    return hashlib.sha256(token.encode(errors="replace")).digest()


def main() -> None:
    configure_logging(component=NAME)
    use_one_heap()
    supervisor, sending = socket.socket(fileno=sys.stdin.fileno()), threading.Lock()
    requests: dict[int, WaitRequest] = {}

    def answer(number: int, outcome: Future[None]) -> None:
        request, ending = requests.pop(number), _WaitAnswer(number)
        if outcome.cancelled():
            ending = _WaitAnswer(number, request.obstacle(), "`cdc status` shows the state of each part.", True)
        elif isinstance(error := outcome.exception(), UnfitKey):
            ending = _WaitAnswer(number, error.problem, error.remedy, status=HTTPStatus.BAD_REQUEST)
        elif isinstance(error, CdcError):
            ending = _WaitAnswer(number, error.problem, error.remedy)
        elif error:
            ending = _WaitAnswer(number, "The wait crashed.", "The log of `cdc run` has the cause.")
        with sending, suppress(OSError):
            supervisor.sendall(msgspec.json.encode(ending) + b"\n")

    with suppress(OSError, msgspec.DecodeError), supervisor.makefile("rb") as lines:  # a time-out, or it has gone
        arguments = msgspec.json.decode(lines.readline(), type=_WaitArguments)
        pipeline = LoadedPipeline(PipelineFile(arguments.filename, arguments.content, os.environ))
        waiter, plans = ViewWaiter(pipeline), {plan.label: plan for plan in pipeline.views}
        release_periodically(RELEASE_SECONDS)
        supervisor.settimeout(arguments.linger_seconds)
        for order in map(msgspec.json.Decoder(_WaitOrder).decode, lines):
            if order.views:
                request = requests[order.number] = waiter.begin([plans[label] for label in order.views], order.keys)
                request.outcome.add_done_callback(partial(answer, order.number))
            elif unfinished := requests.get(order.number):
                unfinished.outcome.cancel()


if __name__ == "__main__":
    run_and_exit(main)
