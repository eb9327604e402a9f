import numpy as np
import PIL.Image
import pytest

from trust_jax import read_video
from trust_jax.data.video.write import VideoWriter, colour_of, draw
from trust_jax.runs.results import BOX


def records(*boxes, score=0.9, label=0):
    return np.array([(0, box, score, label, track) for track, box in enumerate(boxes)], BOX)


def drawn(boxes):
    picture = PIL.Image.new("RGB", (300, 200))
    draw(picture, boxes, ["car", "Fußgänger"])
    return np.asarray(picture)


def test_a_track_keeps_its_colour_while_its_tag_follows_label_and_score():
    pictures = [
        drawn(records((50, 50, 150, 150), **change))
        for change in ({}, {"label": 1}, {"score": 0.5})
    ]
    assert {tuple(picture[100, 50]) for picture in pictures} == {colour_of(0, 0)}
    assert len({picture[:50].tobytes() for picture in pictures}) == 3
    assert not pictures[0][55:145, 55:145].any()
    assert len({colour_of(track, 0) for track in range(50)}) == 50


def test_each_tag_stands_on_its_box_in_a_crowd():
    boxes = [(100 + 12 * index, 100, 110 + 12 * index, 110 + index) for index in range(4)]
    image = drawn(records(*boxes))
    assert [tuple(image[99, x0]) for x0, *_ in boxes] == [colour_of(i, 0) for i in range(4)]
    assert not image[:80].any() and not image[114:].any()


@pytest.mark.parametrize("box", [(-50, -50, 900, 900), (299, 0, 400, 5), (-9e9, -9, -8e9, -1)])
def test_a_box_at_or_past_the_edge_still_shows_its_tag(box):
    assert drawn(records(box)).any(axis=-1).sum() > 700


def test_odd_and_mixed_sizes_and_uneven_times_are_encoded(tmp_path):
    video = VideoWriter(tmp_path / "v.mp4", 29.97, ["car"])
    times, colour = [0, 0.04, 1.5], (200, 60, 30)
    for time, size in zip(times, [(121, 161), (121, 161), (242, 161)], strict=True):
        video.write(time, np.full((*size, 3), colour, np.uint8), records((40, 40, 100, 100)))
    video.close()
    read_times, (first, _, tall) = zip(*read_video(tmp_path / "v.mp4"), strict=True)
    assert read_times == pytest.approx(times) and first.shape == (122, 162, 3)
    np.testing.assert_allclose(first[70, 70], colour, atol=4)
    np.testing.assert_allclose(first[70, 40], colour_of(0, 0), atol=30)
    np.testing.assert_allclose(tall[40, 20], colour_of(0, 0), atol=30)  # At half the size.
    assert tall[70:, 100:].max() < 10
