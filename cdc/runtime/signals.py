"""How a command ends on Ctrl-C or SIGTERM."""

import os
import signal
import threading

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def exit_on_signals(status: int | None = None) -> None:
    """Exits at once, for work with nothing to undo. The status is the shell's 128 + signal, unless one is given.

    Unwinding instead would wait for each request to a silent server to time out.
    """
    for number in _SIGNALS:
        signal.signal(number, lambda received, _: os._exit(128 + received if status is None else status))


def unwind_on_signals() -> None:
    """Makes SIGTERM raise `KeyboardInterrupt`, as Ctrl-C does, for work that must clean up."""
    for number in _SIGNALS:
        signal.signal(number, signal.default_int_handler)


def stop_on_signals() -> threading.Event:
    """Returns an event that a signal sets, for work that should finish its step first."""
    stop = threading.Event()
    for number in _SIGNALS:
        # From a thread, because the handler may have interrupted the very code that holds the event's lock.
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())
    return stop
