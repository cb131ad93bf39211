"""Carries outputs from the engine's threads to the event loops of their requests."""

import asyncio
import itertools
import threading
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TypeAlias

from . import _native


class Interruption(Enum):
    ABORT = auto()
    SHUTDOWN = auto()


# A string says why the request has failed.
Item: TypeAlias = "_native.SequenceOutput | str | Interruption"


@dataclass(eq=False)
class Stream:
    """One request's outputs."""

    key: int
    request_id: str
    loop: asyncio.AbstractEventLoop
    items: "asyncio.Queue[Item]" = field(default_factory=asyncio.Queue)
    ticket: _native.Ticket | None = None


class Streams:
    """One thread waits for the outputs of all streams. It runs only while there are some."""

    def __init__(self, engine: _native.LLMEngine) -> None:
        self.queue = _native.OutputQueue(engine)
        self._keys = itertools.count()
        self._lock = threading.Lock()
        self._open: dict[int, Stream] = {}
        self._thread: threading.Thread | None = None
        self._is_shut_down = False

    def all(self) -> list[Stream]:
        with self._lock:
            return list(self._open.values())

    def open(self, request_id: str) -> Stream:
        stream = Stream(next(self._keys), request_id, asyncio.get_running_loop())
        with self._lock:
            self._open[stream.key] = stream
            if self._thread is None:
                self._thread = threading.Thread(target=self._deliver_outputs, name="tokenmill outputs", daemon=True)
                self._thread.start()
        return stream

    def attach(self, stream: Stream, ticket: _native.Ticket) -> None:
        """The stream may have been closed while its request was submitted."""
        with self._lock:
            if stream.key in self._open:
                stream.ticket = ticket
            else:
                ticket.close()

    def close(self, stream: Stream) -> None:
        """Aborts the request, unless it has finished."""
        with self._lock:
            self._open.pop(stream.key, None)
        if stream.ticket:
            stream.ticket.close()

    def interrupt(self, stream: Stream, interruption: Interruption) -> None:
        self._deliver(stream.loop, [(stream, interruption)])
        self.close(stream)

    def shutdown(self, timeout: float | None) -> None:
        self._is_shut_down = True
        for stream in self.all():
            self.interrupt(stream, Interruption.SHUTDOWN)
        if thread := self._thread:
            thread.join(timeout)

    def _deliver_outputs(self) -> None:
        while True:
            items = self.queue.get()
            by_loop: dict[asyncio.AbstractEventLoop, list[tuple[Stream, Item]]] = {}
            with self._lock:
                if not self._open or self._is_shut_down:
                    self._thread = None
                    return
                for key, item in items:
                    if stream := self._open.get(key):
                        by_loop.setdefault(stream.loop, []).append((stream, item))
            for loop, batch in by_loop.items():
                self._deliver(loop, batch)

    def _deliver(self, loop: asyncio.AbstractEventLoop, batch: list[tuple[Stream, Item]]) -> None:
        try:
            loop.call_soon_threadsafe(_enqueue, batch)
        except RuntimeError:
            # The loop is closed, so nobody will read these streams.
            for stream, _ in batch:
                self.close(stream)


def _enqueue(batch: list[tuple[Stream, Item]]) -> None:
    for stream, item in batch:
        stream.items.put_nowait(item)
