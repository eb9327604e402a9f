"""The progress bar."""

import sys
from collections.abc import Generator, Iterable
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")


def progress(
    items: Iterable[Item], total: int | None, name: str, done: int = 0, unit: str = "frame"
) -> Generator[Item, None, None]:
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
