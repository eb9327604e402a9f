import dataclasses

import numpy as np
import pytest

from tests.evaluation.scenes import scene_labels
from trust_jax.data.labels.fitting import VideoInfo, fit_labels
from trust_jax.data.labels.table import FRACTIONS, AnnotatedImage, Annotation, Labels, Numbering
from trust_jax.errors import InputError

VIDEO = VideoInfo(10, np.tile([400, 240], (10, 1)), fps=10)
CUT = VIDEO._replace(is_cut=True)
ROBOFLOW = "a_mp4-{:04d}_jpg.rf.0a{:x}.jpg"


def images(pattern, numbers):
    """Each image's box starts at its place in `numbers`."""
    return Labels.from_images(
        [],
        [
            AnnotatedImage(pattern.format(n, i), (0, 0), [Annotation("", 0, "car", (i, 0, 50, 50))])
            for i, n in enumerate(numbers)
        ],
    )


def frames(labels, footage):
    fitted = fit_labels(labels, footage)
    return fitted.frame[np.argsort(fitted.box[:, 0])].tolist()


@pytest.mark.parametrize(
    ("pattern", "numbers", "footage", "expected"),
    [
        ("frame_{:06d}.PNG", [0, 5], VIDEO, [0, 5]),
        ("frame_{:06d}.PNG", [8, 7], VIDEO, [8, 7]),
        ("frame_{:06d}.PNG", range(0, 50, 5), CUT, [0, 5]),
        ("{}.jpg", [10, 1, 4], VIDEO, [9, 0, 3]),
        ("cam2_{}.jpg", [0, 3, 6], VIDEO, [0, 3, 6]),
        ("{}.jpg", range(1700000000009, 1699999999999, -1), VIDEO, [*range(9, -1, -1)]),
        (ROBOFLOW, [9, 2], VIDEO, [9, 2]),
        (
            "{}_jpg.rf.0a{:x}.jpg",
            ["my-b", "c", "a"],
            VideoInfo(2, names=["a.jpg", "my b.JPG"]),
            [1, 0],
        ),
        ("0123abcd-{}.jpg", "ba", VideoInfo(2, names=["a.png", "b.png"]), [1, 0]),
    ],
)
def test_file_names_give_the_frames(pattern, numbers, footage, expected):
    assert frames(images(pattern, numbers), footage) == expected


@pytest.mark.parametrize(
    ("pattern", "numbers", "footage", "message"),
    [
        (ROBOFLOW, [0, 2, 7], VIDEO, "numbered 0 to 7"),
        (ROBOFLOW, [9, 9], VIDEO, "same frame"),
        ("{}.jpg", [0, 1, 2], VIDEO, "numbered 0 to 2"),
        ("{}.jpg", [1, 2, 3], VIDEO, "--first_frame=0 or 1"),
        ("{}.jpg", range(1, 11), CUT, "--first_frame=0 or 1"),
        ("{}.jpg", [0, 40, 80], VIDEO, "numbered 0 to 80"),
        ("{}.jpg", "abcdefghij", VIDEO, "do not count the frames"),
        ("{}.jpg", ["a_0", "b_1"], VIDEO, "of one video"),
        ("{}.jpg", [0, 1], VideoInfo(2, names=["a.jpg", "b.jpg"]), "'0.jpg'.*'a.jpg'"),
    ],
)
def test_names_that_settle_nothing_are_refused(pattern, numbers, footage, message):
    with pytest.raises(InputError, match=message):
        fit_labels(images(pattern, numbers), footage)


def test_the_first_frame_settles_them():
    assert frames(images(ROBOFLOW, [7, 1]).starting_at(1), VIDEO) == [6, 0]


def test_numbers_from_1_need_the_videos_length_to_agree():
    labels = scene_labels(10)
    labels = labels.renumbered(labels.frames + 1)
    labels = dataclasses.replace(labels, numbering=Numbering.FROM_0_OR_1)
    assert fit_labels(labels, VIDEO).frames.tolist() == [*range(10)]
    with pytest.raises(InputError, match="--first_frame=1"):
        fit_labels(labels, VideoInfo(11))


def test_labels_of_another_length_or_rate():
    labels = scene_labels(20)
    with pytest.raises(InputError, match="cover 20 frames, but the input has 10"):
        fit_labels(labels, VIDEO._replace(is_whole=True))
    with pytest.raises(InputError, match="at 50 a second"):
        fit_labels(dataclasses.replace(labels, fps=50), VIDEO)
    by_time = fit_labels(dataclasses.replace(labels, fps=20), VIDEO)
    assert by_time.tags["number"].tolist() == [*range(0, 20, 2)]
    with pytest.raises(InputError, match="cover 20 frames"):
        fit_labels(labels, VideoInfo(10, ends_at_last_box=True))
    assert len(fit_labels(labels, CUT).frames) == 10
    assert len(fit_labels(labels, VideoInfo(18, ends_at_last_box=True)).frames) == 20


def test_a_cut_that_is_as_long_as_labels_of_another_rate_is_no_evidence():
    with pytest.raises(InputError, match="at 5 a second"):
        fit_labels(dataclasses.replace(scene_labels(10), fps=5), CUT)


def test_a_file_of_detections_may_end_with_the_last_labelled_object():
    labels = dataclasses.replace(scene_labels(10), covers_video=True)
    labels = dataclasses.replace(fit_labels(labels, VideoInfo(30)), covers_video=False)
    assert len(fit_labels(labels, VideoInfo(10, ends_at_last_box=True)).frames) == 30


def test_labels_of_another_size():
    labels = scene_labels(10)
    assert fit_labels(labels.with_size((800, 480)), VIDEO).tags["scale"].tolist() == [[2, 2]] * 10
    assert "scale" not in fit_labels(labels.with_size((400, 241)), VIDEO).tags
    with pytest.raises(InputError, match="outside the frames of 200x120"):
        fit_labels(labels, VIDEO._replace(sizes=VIDEO.sizes // 2))
    with pytest.raises(InputError, match="--image_size"):
        fit_labels(labels.with_size(FRACTIONS), VideoInfo(10))


def test_coco_results_must_agree_with_the_labels_on_image_ids():
    labels = scene_labels(10)
    labels = dataclasses.replace(labels, tags={"image_id": labels.frames.astype(str)})
    assert len(fit_labels(labels, VideoInfo(10, first_image_id=0)).frames) == 10
    with pytest.raises(InputError, match="--coco_labels"):
        fit_labels(labels, VideoInfo(9, first_image_id=1))
