"""Overlaps one stage of a stream with the next."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")


def prefetch(items: Iterable[Item], depth: int = 2) -> Iterator[Item]:
    """Yields `items`, while a thread computes up to `depth` of them ahead.

    An error reaches the consumer in its place, after every item before it. At a depth of 0
    there is no thread.
    """
    if not depth:
        yield from items
        return
    boxed = ([item] for item in items)  # So that an empty list can mark the end.
    pool = ThreadPoolExecutor(max_workers=1)

    def advance() -> list[Item]:
        return next(boxed, [])

    try:
        pending = deque(pool.submit(advance) for _ in range(depth))
        while box := pending.popleft().result():
            pending.append(pool.submit(advance))
            yield box.pop()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
