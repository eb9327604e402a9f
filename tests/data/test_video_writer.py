import numpy as np
import pytest

from trust_jax import read_video
from trust_jax.data import drawing
from trust_jax.data.drawing import BoxPainter, colour_of
from trust_jax.data.video.write import VideoWriter
from trust_jax.runs.results import BOX


def records(*boxes, score=0.9, label=0):
    return np.array([(0, box, score, label, track) for track, box in enumerate(boxes)], BOX)


def drawn(boxes, painter=None, time=0, size=(200, 300)):
    image = np.zeros((*size, 3), np.uint8)
    (painter or BoxPainter(["car", "Fußgänger", "very long " * 99])).draw(image, time, boxes)
    return image


def test_a_track_keeps_its_colour_while_its_tag_follows_label_and_score():
    pictures = [
        drawn(records((50, 50, 150, 150), **change))
        for change in ({}, {"label": 1}, {"score": 0.5})
    ]
    assert {tuple(picture[100, 50]) for picture in pictures} == {colour_of(0, 0)}
    assert len({picture[:50].tobytes() for picture in pictures}) == 3
    assert not pictures[0][55:145, 55:145].any()
    assert len({colour_of(track, 0) for track in range(50)}) == 50


def test_in_a_crowd_each_tag_touches_its_box_and_covers_no_other_tag(monkeypatch):
    boxes, written = [(100 + 12 * i, 100, 110 + 12 * i, 150) for i in range(6)], []
    write = drawing._write

    def noted(canvas, left, top, words, size, colour):
        written.append((left, top, right := write(canvas, left, top, words, size, colour), colour))
        return right

    monkeypatch.setattr(drawing, "_write", noted)
    image = drawn(records(*boxes))
    line = 100 - np.flatnonzero(image.any(axis=(1, 2)))[0]
    cover = np.zeros(image.shape[:2], int)
    for track, (left, top, right, colour) in enumerate(sorted(written)):
        assert (left, colour) == (boxes[track][0], colour_of(track, 0))
        assert 100 - line <= top <= 151
        cover[top : top + line, left:right] += 1
    assert len(written) == 6 and cover.max() == 1


def test_a_tag_that_gave_way_does_not_jump_back():
    painter, boxes = BoxPainter(["car"]), records((100, 100, 120, 160), (105, 100, 125, 160))
    drawn(boxes, painter)
    assert drawn(boxes[1:])[:100].any() and not drawn(boxes[1:], painter)[:100].any()


def test_a_trail_joins_one_track_s_last_seconds_and_never_untracked_boxes():
    painter = BoxPainter(["car"], trails=True)
    for time in range(5):
        left = 20 + 50 * time
        boxes = records((left, 30, left + 10, 60), (left, 130, left + 10, 160))
        boxes["track_id"][1] = -1
        image = drawn(boxes, painter, time)
    assert (image[60, 127:220] == colour_of(0, 0)).all()
    assert not image[:, :120].any() and not image[100:, :220].any()


@pytest.mark.parametrize("size", [(1, 1), (8, 300), (300, 8), (48, 64), (2160, 3840)])
def test_long_names_and_captions_fit_any_image(size):
    image = drawn(records((0, 0, 5, 5), (2, 2, 2, 2), label=2), size=size)
    assert image.any() and not image[:, 1200:].any()
    drawing.draw_caption(image, ["A title", "and more"])
    drawing.draw_legend(image, ["x" * 99] * 255, np.zeros(size, np.uint8))


def test_tags_do_not_bury_a_tiny_image():
    boxes = records(*[(x, y, x, y) for x in range(0, 96, 8) for y in range(0, 64, 8)])
    assert 0.1 < drawn(boxes, size=(64, 96)).any(axis=-1).mean() < 0.5


def test_class_colours_are_far_apart():
    colours = drawing.palette().astype(float)
    distances = np.linalg.norm(colours[:, None] - colours, axis=-1) + 999 * np.eye(256)
    assert distances.min() > 0 and distances[:19, :19].min() > 60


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
