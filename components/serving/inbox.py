"""Where the server's thread leaves requests for the engine's."""

import contextlib
import socket
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from pawl.components.engines.base import Completion, Request
from pawl.components.episodes.exchange import Ask, Reply

Item = TypeVar("Item")


class Call(NamedTuple):
    """A turn of the episode with this secret."""

    secret: str
    ask: Ask
    answer: Callable[[Reply | Exception], None]
    is_wanted: Callable[[], bool]  # A client may give up, and ask again.


class Order(NamedTuple):
    """Belongs to no episode, and is not recorded."""

    request: Request
    answer: Callable[[Completion], None]
    is_wanted: Callable[[], bool]  # It may have waited through a whole update.


class Inbox:
    def __init__(self) -> None:
        self.bell, self._rope = socket.socketpair()  # The bell can be read when something has come.
        for end in (self.bell, self._rope):
            end.setblocking(False)
        self._calls: deque[Call] = deque()
        self._orders: deque[Order] = deque()

    def put(self, item: Call | Order) -> None:
        if isinstance(item, Call):
            self._calls.append(item)
        else:
            self._orders.append(item)
        with contextlib.suppress(BlockingIOError):
            self._rope.send(b".")

    def take_calls(self) -> list[Call]:
        with contextlib.suppress(BlockingIOError):
            self.bell.recv(1 << 16)
        return _drained(self._calls)

    def take_orders(self) -> list[Order]:
        return [order for order in _drained(self._orders) if order.is_wanted()]

    def close(self) -> None:
        self.bell.close()
        self._rope.close()


def _drained(items: deque[Item]) -> list[Item]:
    return [items.popleft() for _ in range(len(items))]
