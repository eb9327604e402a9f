"""Measuring time and memory, for all the benchmarks. Importing this loads no large library."""

import concurrent.futures
import multiprocessing
import os
import platform
import resource
import statistics
import sys
import time
from collections.abc import Callable
from typing import NamedTuple


class Timing(NamedTuple):
    """Seconds on the clock, and of CPU summed over threads. Other jobs disturb the second less."""

    seconds: float
    cpu_seconds: float


def timed[T](work: Callable[[], T]) -> tuple[T, Timing]:
    """Runs `work`, which must wait for its own result, as `jax.block_until_ready` does."""
    clock, cpu = time.perf_counter(), time.process_time()
    result = work()
    return result, Timing(time.perf_counter() - clock, time.process_time() - cpu)


def median_timing(work: Callable[[], object], repeats: int) -> Timing:
    """Times `work` repeatedly. Call it once beforehand, so that it has compiled."""
    timings = [timed(work)[1] for _ in range(repeats)]
    return Timing(*map(statistics.median, zip(*timings, strict=True)))


def in_fresh_process[T](function: Callable[..., T], *arguments: object) -> T:
    """Calls a module-level function in a new interpreter, with its own imports and peak memory."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as process:
        return process.submit(function, *arguments).result()


def peak_megabytes() -> float:
    """This process's peak resident memory. On Linux it is never below its parent's at launch."""
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 1e6


def describe_machine() -> str:
    """The hardware, and how busy it has been, since timings on a busy machine mislead."""
    return f"{os.cpu_count()} {platform.machine()} cores, load average {os.getloadavg()[0]:.1f}"
