"""A bounded cache that threads can share."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, TypeVar

from hyperloss._core.forking import fork_safe_lock

T = TypeVar("T")

_LOCK = fork_safe_lock()


class Recent:
    """A dict that keeps the `size` entries which were used last."""

    def __init__(self, size: int = 256) -> None:
        self._size = size
        self._entries: OrderedDict[Hashable, Any] = OrderedDict()
        self._last: tuple[Hashable, Any] = None, None

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Hashable) -> Any:
        last_key, value = self._last
        if key == last_key:  # Comparing is quicker than hashing.
            return value
        with _LOCK:
            value = self._entries.get(key)
            if value is not None:
                self._entries.move_to_end(key)
                self._last = key, value
            return value

    def put(self, key: Hashable, value: T) -> T:
        with _LOCK:
            self._entries[key] = value
            self._last = key, value
            if len(self._entries) > self._size:
                self._entries.popitem(last=False)
        return value
