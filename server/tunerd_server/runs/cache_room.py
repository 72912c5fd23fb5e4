"""Sets cache space aside for each encoding before it begins, so that together they stay within --cache-size."""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from tunerd_trainer.core.windows import free_bytes


class CacheRoom:
    def __init__(self) -> None:
        self.limit = math.inf
        self._prune: Callable[[float], Awaitable[object]] = lambda target: asyncio.sleep(0)
        self._granting = asyncio.Lock()
        self._entries = math.inf  # Their size, less `_released` as it stood before they were measured.
        self._others = 0
        self._reserved = self._released = 0

    def enforce(self, limit: float, prune: Callable[[float], Awaitable[object]]) -> None:
        """`prune` shrinks the cache towards a size, and reports what is left through `measuring`."""
        self.limit, self._prune = limit, prune

    @contextmanager
    def measuring(self) -> Iterator[Callable[[int, int], None]]:
        """Yields the function to call with the size of the entries and of all else. Later writes count on top."""
        released = self._released

        def record(entries: int, others: int) -> None:
            self._entries, self._others = entries - released, others

        yield record

    @asynccontextmanager
    async def reserved(self, least: int, most: int) -> AsyncIterator[int | None]:
        """Yields as many bytes as there is room for, up to `most`; or None if that is below `least`."""
        if self.limit == math.inf:
            yield most
            return
        async with self._granting:
            if self._entries + self._released + self._reserved + self._others + most > self.limit:
                await self._prune(max(0, self.limit - self._reserved - most))
            size = int(min(most, self._free))
            granted = size if size >= least else None
            self._reserved += granted or 0
        try:
            yield granted
        finally:
            self._reserved -= granted or 0
            self._released += granted or 0

    @property
    def _free(self) -> float:
        return free_bytes(self.limit, self._entries + self._released + self._reserved, self._others)
