"""Chooses, without labels, the frames that the detector sees and the view that it gets of each.

Both choices rest on the last pass's best boxes, which are carried along with the pixels. Every
update is pure, so a resumed run chooses as an unbroken one does. docs/pixels.md has the rules.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from trust_jax.detection import boxes
from trust_jax.detection.plus import flow
from trust_jax.filters.arrays import TINY
from trust_jax.pixels.views import BANDS, focus_on, is_dark, is_hazy
from trust_jax.types import FrameOutputs, Image, PixelMotion, View

_BOXES = 32

_NEW_MISMATCH, _NEW_CONTENT_NEED = 0.3, 0.25
_MAX_WAIT_SECONDS, _MAX_WAIT_FRAMES = 1.0, 24  # Within the reach of offline smoothing.

# The share of the detector's evidence that each trait may lose. Magnifying helps even so, as it
# loses false boxes too. Contrast has to add some.
_TOLERANCE = {View.MIRRORED: 0.1, View.MAGNIFIED: 0.2, View.CONTRAST: -0.1}
_TRAITS = list(_TOLERANCE)
_MAX_HARM = 3  # Objects that come and go look like harm too, for some passes in a row.
_MIN_EVIDENCE = 0.1  # In squared scores. With less in the last pass, a view cannot be judged.
_SAME_IOU, _MIN_AGREEMENT, _RELIABLE_AGREEMENT = 0.3, 0.5, 0.6
_LINKED_MISMATCH, _LOST_MISMATCH = 0.3, 0.5
_CONTRAST_TURN = 4  # One view in so many has contrast, in place of magnification.
_REST_PASSES = 200  # A dropped trait is then tried again, as the weather may have changed.


class Schedule(NamedTuple):
    """What is known of the passes so far, as NumPy arrays.

    Attributes:
        passes: How many there have been.
        boxes, weights, labels: The last pass's best boxes, where the pixels have taken them since.
            A weight is a squared score.
        agreement: The share of the pass before that it found again.
        is_linked: Whether the flow has explained every frame since then.
        need: For another pass. One is due at 1.
        time: The latest frame's, in seconds modulo an hour.
        view: The last pass's.
        focus: Where it found small objects.
        harm: For each trait of a view, the evidence against it. It is -1 before any trial.
        resting_until: The pass from which each trait may be used.
    """

    passes: Any = np.int32(0)
    boxes: Any = np.zeros((_BOXES, 4), np.float32)
    weights: Any = np.zeros(_BOXES, np.float32)
    labels: Any = np.zeros(_BOXES, np.int32)
    agreement: Any = np.float32(0)
    is_linked: Any = np.False_
    need: Any = np.float32(1)
    time: Any = np.float32(0)
    view: Any = np.int32(View.PLAIN)
    harm: Any = np.full(len(_TRAITS), -1, np.float32)
    resting_until: Any = np.zeros(len(_TRAITS), np.int32)
    focus: Any = np.zeros((2, BANDS), np.float32)

    def advanced(self, time: float, size: Any, motion: PixelMotion) -> Self:
        """Moves on to the next frame."""
        moved, is_linked, need = jax.device_get(_carry(self.boxes, self.weights, size, motion))
        time, seconds = time % 3600, (time - float(self.time)) % 3600
        need = need + self.need + max(seconds / _MAX_WAIT_SECONDS, 1 / _MAX_WAIT_FRAMES)
        now = self._replace(boxes=moved, is_linked=self.is_linked & is_linked)
        return now._replace(need=np.float32(need), time=np.float32(time))

    @property
    def is_due(self) -> bool:
        """Whether `--detect_every=auto` spends a pass on this frame."""
        return bool(self.need > 0.999)

    @property
    def _can_judge(self) -> bool:
        """Whether the last pass was plain, found something, and bore out the one before it."""
        is_reliable = self.is_linked and self.agreement >= _RELIABLE_AGREEMENT
        return is_reliable and not self.view and self.weights.sum() >= _MIN_EVIDENCE

    def next_view(self, image: Image) -> View:
        """At least every second pass of a video is plain, to judge and correct the others."""
        if not self._can_judge:
            is_alone = self.passes and not self.is_linked
            return View.CONTRAST if is_alone and is_hazy(image) else View.PLAIN
        rests = zip(_TRAITS, self.resting_until, strict=True)
        active = [trait for trait, end in rests if end <= self.passes]
        if View.CONTRAST in active and is_dark(image):
            active.remove(View.CONTRAST)
        if View.MIRRORED not in active:  # Places may matter to this detector, so keep them.
            return View.CONTRAST if View.CONTRAST in active else View.PLAIN
        if self.harm[0] < 0:  # The mirror goes first alone, to take its own blame.
            return View.MIRRORED
        if View.CONTRAST in active and self.passes // 2 % _CONTRAST_TURN == 0:
            return View.MIRRORED | View.CONTRAST
        return View.MIRRORED | (View.MAGNIFIED if View.MAGNIFIED in active else View.PLAIN)

    def after(self, outputs: FrameOutputs, view: View) -> tuple[Self, bool]:
        """Takes in a pass. Also says whether to believe it: a view may fail its first trial."""
        scores, corners = np.asarray(outputs.scores), np.asarray(outputs.boxes)
        scores = np.where(np.isfinite(scores + corners.sum(axis=1)), scores, 0)
        found = scores > 0
        best = np.resize(np.argsort(-scores, kind="stable"), _BOXES)
        weights = (scores[best] ** 2 * (np.arange(_BOXES) < len(scores))).astype(np.float32)
        new = self._replace(
            passes=self.passes + np.int32(1),
            boxes=np.where(weights[:, None] > 0, corners[best], 0).astype(np.float32),
            weights=weights,
            labels=np.asarray(outputs.class_probs)[best].argmax(axis=-1).astype(np.int32),
            is_linked=np.True_,
            need=np.float32(0),
            view=np.int32(view),
            focus=focus_on(corners[found] / np.tile(outputs.image_size, 2), scores[found]),
        )
        agreement, harm = _compare(self, new)
        new = new._replace(agreement=np.float32(agreement))
        if not (view and self._can_judge):
            return new, True

        # A cumulative sum test (CUSUM) for each trait. The mirror is blamed only when it is alone.
        trait = view & ~View.MIRRORED or view
        index, harms, resting = _TRAITS.index(trait), self.harm.copy(), self.resting_until.copy()
        is_first = harms[index] < 0
        harms[index] = max(max(harms[index], 0) + harm - _TOLERANCE[trait], 0)
        if is_dropped := harms[index] >= (1 if is_first else _MAX_HARM):
            harms[index], resting[index] = -1, self.passes + _REST_PASSES
        if is_dropped and is_first:
            new = self._replace(passes=new.passes, view=new.view)
        return new._replace(harm=harms, resting_until=resting), not (is_dropped and is_first)


def _compare(earlier: Schedule, later: Schedule) -> tuple[float, float]:
    """Returns the share of a pass's boxes that the next found again, and how much worse it did."""
    shares = earlier.weights / (earlier.weights.sum() + TINY)
    found = boxes.iou(earlier.boxes[:, None], later.boxes) > _SAME_IOU
    found &= later.weights > earlier.weights[:, None] / 4
    named_alike = (found & (earlier.labels[:, None] == later.labels)).any(axis=1)
    agreement, renamed = shares @ named_alike, shares @ (found.any(axis=1) & ~named_alike)
    lost = np.log((earlier.weights.sum() + TINY) / (later.weights.sum() + TINY)).clip(-0.5, 0.5)
    return agreement, lost + renamed + 3 * max(_MIN_AGREEMENT - agreement, 0)


@jax.jit
def _carry(
    before: Float[Array, "n 4"], weights: Float[Array, " n"], size: flow.Size, motion: PixelMotion
) -> tuple[Float[Array, "n 4"], Bool[Array, ""], Float[Array, ""]]:
    """Returns the moved boxes, whether the flow explains the frame, and the need that it adds."""
    motion = flow.sound(motion)
    own = flow.of_boxes(motion, size, before)
    after = boxes.from_coordinates(boxes.to_coordinates(before) + own.change)

    # A carried box strays in proportion to its travel, and more where its pixels are unexplained.
    travel = jnp.hypot(*(own.change[:2] / (boxes.sizes(before).T + 1))) + jnp.abs(own.change[2])
    drift = weights @ (jnp.minimum(travel, 1) * (1.5 - own.quality / 2)) / (weights.sum() + TINY)
    x, y = (flow.CELL_CENTRES * size[:, None, None])[..., None]
    x0, y0, x1, y1 = before.T
    is_known = (x > x0) & (x < x1) & (y > y0) & (y < y1) & (weights > weights.max() / 4)
    new_content = jnp.mean((motion.mismatch > _NEW_MISMATCH) & ~is_known.any(axis=-1))
    need = drift + _NEW_CONTENT_NEED * new_content + (motion.mismatch.mean() > _LOST_MISMATCH)
    return after, motion.mismatch.mean() < _LINKED_MISMATCH, need
