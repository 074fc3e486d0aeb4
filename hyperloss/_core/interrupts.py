"""Holding back Ctrl-C while the user's module is half changed."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A Ctrl-C that arrives during the block takes effect at its end."""
    handler, arrived = signal.getsignal(signal.SIGINT), []
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield  # No Python handler can run in this thread.
        return
    try:
        signal.signal(signal.SIGINT, lambda *arguments: arrived.append(arguments))
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrived:
            handler(*arrived[0])
