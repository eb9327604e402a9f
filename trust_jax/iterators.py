"""Wrappers for a long stream of work: computing it ahead, grouping it, and showing its progress."""

import sys
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from tqdm import tqdm


def prefetch[Item](items: Iterable[Item], depth: int = 2) -> Iterator[Item]:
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


def grouped[Item](items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Yields lists of `size` items, and then of the rest. An error follows the items before it."""
    group: list[Item] = []
    try:
        for item in items:
            group.append(item)
            if len(group) == size:
                yield group
                group = []
    except Exception:
        if group:
            yield group
        raise
    if group:
        yield group


def progress[Item](
    items: Iterable[Item], total: int | None, name: str, done: int = 0, unit: str = "frame"
) -> Generator[Item]:
    """Yields `items` under a bar with the time left. A log file gets an update every 10 s."""
    interval = 0.2 if sys.stderr.isatty() else 10
    with tqdm(
        total=total, initial=done, desc=name, unit=unit, mininterval=interval, leave=False
    ) as bar:
        for item in items:
            if bar.n == done:
                bar.unpause()  # The first one compiles, which would spoil the estimate.
            bar.update()
            yield item
