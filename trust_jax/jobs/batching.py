"""Gathers frames, from one video or several, into batches for one device."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import jax

from trust_jax.models.preprocessing import MAX_NETWORK_PIXELS
from trust_jax.types import FrameOutputs

if TYPE_CHECKING:
    from trust_jax.models.detector import Detector, PreparedFrame


class Batcher:
    """Stands in for a detector, for any number of threads.

    Whenever the device is free, it takes the oldest frame and those of the same shape. Nothing
    waits for a batch to fill. It is padded instead, so that a shape has one program, and a frame's
    answer does not depend on how many were waiting.
    """

    def __init__(self, detector: Detector, size: int) -> None:
        self.spec, self.origin, self.prepare = detector.spec, detector.origin, detector.prepare
        self.size, self._detector = size, detector
        self._waiting: dict[Future[FrameOutputs], PreparedFrame] = {}
        self._lock, self._worker = threading.Lock(), ThreadPoolExecutor(max_workers=1)

    def infer(self, frame: PreparedFrame) -> FrameOutputs:
        return self.submit([frame])[0].result()

    def submit(self, frames: Sequence[PreparedFrame]) -> list[Future[FrameOutputs]]:
        """Takes frames that are on the device. Their answers will be on the host."""
        answers: list[Future[FrameOutputs]] = [Future() for _ in frames]
        with self._lock:
            self._waiting.update(zip(answers, frames, strict=True))
        for _ in frames:  # At worst, each needs a batch of its own.
            self._worker.submit(self._run_oldest)
        return answers

    def _run_oldest(self) -> None:
        with self._lock:
            if not self._waiting:
                return
            oldest = next(iter(self._waiting.values()))
            size, shapes = self._size_for(oldest), _shapes(oldest)
            alike = [key for key, frame in self._waiting.items() if _shapes(frame) == shapes]
            batch = {answer: self._waiting.pop(answer) for answer in alike[:size]}
        try:
            padded = [*batch.values(), *[oldest] * (size - len(batch))]
            outputs = jax.device_get(self._detector.infer_batch(padded))
        except BaseException as error:
            for answer in batch:
                answer.set_exception(error)
        else:
            for row, answer in enumerate(batch):
                answer.set_result(jax.tree.map(itemgetter(row), outputs))

    def _size_for(self, frame: PreparedFrame) -> int:
        """Splits a batch evenly, until it has no more pixels than the largest single image may."""
        room = 3 * MAX_NETWORK_PIXELS // sum(leaf.size for leaf in jax.tree.leaves(frame))
        sizes = range(1, min(room, self.size) + 1)
        return max((size for size in sizes if self.size % size == 0), default=1)


def _shapes(frame: Any) -> list[tuple[int, ...]]:
    return [leaf.shape for leaf in jax.tree.leaves(frame)]
