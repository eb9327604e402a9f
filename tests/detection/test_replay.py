import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.fakes import recording_arrays
from trust_jax import Adapter, Detections, Recording, run


def summing_step(total, frame):
    """Every frame changes the state, padding too, and every answer depends on it."""
    total = total + 1 + frame.scores.sum() * frame.observed
    rows = jnp.arange(len(frame.scores))
    valid = jnp.ones(len(rows), bool)
    return total, Detections(
        frame.boxes, frame.scores + total, rows, frame.class_probs, rows, rows, valid
    )


SUMMING = Adapter(lambda spec: jnp.float32(0), jax.jit(summing_step))


@pytest.mark.parametrize("frames", [0, 1, 64, 150])
def test_run_sees_each_frame_once_and_no_padding(frames):
    arrays = recording_arrays(frames)
    state, detections = run(SUMMING, Recording.from_arrays(**arrays), jnp.float32(5))
    totals = np.cumsum([5, *(1 + arrays["scores"].sum(axis=1))])
    np.testing.assert_allclose(state, totals[-1], rtol=1e-5)
    np.testing.assert_allclose(detections.scores, arrays["scores"] + totals[1:, None], rtol=1e-5)
    assert detections.boxes.shape == (frames, 3, 4)


def test_recordings_of_any_length_share_one_trace():
    adapter = SUMMING._replace(step=jax.jit(chex.assert_max_traces(summing_step, 1)))
    for frames in 3, 64, 70:
        assert (
            len(run(adapter, Recording.from_arrays(**recording_arrays(frames)))[1].valid) == frames
        )


def test_a_recording_without_queries_has_frames_of_padding():
    state, _ = run(SUMMING, Recording.from_arrays(**recording_arrays(queries=0)))
    assert state == 5


def test_detect_every_hides_the_other_frames():
    arrays = recording_arrays(7, observed=[1, 1, 1, 0, 1, 1, 1])
    state, _ = run(SUMMING, Recording.from_arrays(**arrays).detect_every(3))
    assert state == pytest.approx(7 + arrays["scores"][[0, 6]].sum())
