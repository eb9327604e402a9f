import io
from fractions import Fraction

import av
import numpy as np
import PIL.Image
import pytest

from tests.pipeline.fakes import squares, write_video
from trust_jax import InputError, read_video
from trust_jax.data.video import open_video

IMAGES = squares(8)


def assert_same_pictures(frames, expected, tolerance=2):
    images = np.array([image for _, image in frames])
    assert images.dtype == np.uint8 and images.shape == np.shape(expected)
    assert np.abs(images.astype(int) - expected).mean() < tolerance


@pytest.mark.parametrize("name", ["a b é.MP4", "12:30.mkv", "100%d.ts"])
def test_a_video_gives_rgb_frames_timed_from_zero(tmp_path, monkeypatch, name):
    write_video(tmp_path / name, IMAGES, 7 + np.arange(8) / 10)
    monkeypatch.chdir(tmp_path)
    frames = list(read_video(name))
    assert_same_pictures(frames, IMAGES)
    assert [time for time, _ in frames] == pytest.approx(np.arange(8) / 10)


def test_an_open_file_is_read_like_a_path(tmp_path):
    file = io.BytesIO(write_video(tmp_path / "v.mp4", IMAGES).read_bytes())
    assert_same_pictures(read_video(file), IMAGES)


def test_uneven_timestamps_are_kept_unless_fps_is_given(tmp_path, caplog):
    times = [0, 0.03, 0.1, 0.5, 0.52, 2, 2.1, 2.2]
    path = write_video(tmp_path / "v.mp4", IMAGES, times)
    assert [time for time, _ in read_video(path)] == pytest.approx(times)
    assert [time for time, _ in read_video(path, fps=2)] == pytest.approx(np.arange(8) / 2)
    assert not caplog.text


def test_times_rise_without_timestamps_and_across_a_clock_reset(tmp_path):
    raw, avi = (
        write_video(tmp_path / name, IMAGES, time_base=Fraction(1, 10))
        for name in ("v.h264", "v.avi")
    )
    joined = tmp_path / "joined.ts"
    joined.write_bytes(write_video(tmp_path / "v.ts", IMAGES).read_bytes() * 2)
    for path, count in (raw, 8), (avi, 8), (joined, 16):
        assert [time for time, _ in read_video(path)] == pytest.approx(np.arange(count) / 10)


@pytest.mark.parametrize("hflip", [False, True])
@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
def test_phone_video_comes_upright(tmp_path, rotation, hflip):
    # FFmpeg's convention: turn anticlockwise, then mirror.
    path = write_video(tmp_path / "v.mov", IMAGES[:2], rotation=rotation, hflip=hflip)
    turned = np.rot90(IMAGES[:2], rotation // 90, axes=(1, 2))
    assert_same_pictures(read_video(path), turned[:, :, ::-1] if hflip else turned)


@pytest.mark.parametrize(
    "encoder",
    [
        {"pix_fmt": "yuv420p"},
        {"pix_fmt": "yuv420p10le"},
        {"colorspace": 1},  # BT.709
        {"color_range": 2},  # Full range
    ],
)
def test_pixel_formats_give_the_same_colours(tmp_path, encoder):
    images = np.full((2, 32, 48, 3), (220, 40, 90), np.uint8)
    assert_same_pictures(read_video(write_video(tmp_path / "v.mp4", images, **encoder)), images, 3)


def test_odd_sizes_are_kept(tmp_path):
    images = squares(2, 161, 119)
    assert_same_pictures(read_video(write_video(tmp_path / "v.mp4", images)), images)


@pytest.mark.parametrize(
    ("name", "options"), [("v.mp4", {"movflags": "faststart"}), ("v.mkv", {}), ("v.avi", {})]
)
def test_a_truncated_video_keeps_its_start_and_says_where_it_stopped(
    tmp_path, caplog, name, options
):
    images = np.random.default_rng(0).integers(0, 256, (30, 32, 32, 3), np.uint8)
    path = write_video(tmp_path / name, images, options=options, time_base=Fraction(1, 10))
    whole = [image for _, image in read_video(path)]
    assert not caplog.text
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    kept = [image for _, image in read_video(path)]
    assert 9 <= len(kept) <= 15
    np.testing.assert_array_equal(kept, whole[: len(kept)])
    assert f"stopped after {len(kept)} frames" in caplog.text


def test_damage_in_the_middle_does_not_end_the_video(tmp_path, caplog):
    path = write_video(tmp_path / "v.mp4", squares(30), gop_size=5, max_b_frames=0)
    with av.open(str(path)) as container:
        position = [packet.pos for packet in container.demux()][14]
    with path.open("r+b") as file:
        file.seek(position)
        file.write(b"\xff" * 8)
    times = [time for time, _ in read_video(path)]
    assert len(times) == 29 and times[-1] == pytest.approx(2.9)
    assert "damaged from frame 14" in caplog.text


@pytest.mark.parametrize(
    "names",
    [
        ["1.png", "2.PNG", "10.bmp"],
        ["f2.png", "F10.png", "f100.png"],
        ["1.05.png", "1.25.png", "1.5.png"],
    ],
)
def test_a_folder_is_read_in_natural_order_without_its_stray_files(tmp_path, names):
    for index, name in enumerate(names):
        PIL.Image.new("L", (4 + index, 4), index).save(tmp_path / name)
    for stray in "Thumbs.db", "._1.png", "notes.txt":
        (tmp_path / stray).write_text("not a picture")
    (tmp_path / "sub.png").mkdir()
    video = open_video(tmp_path, fps=5)
    found = [(time, image.shape[1], image.max()) for time, image in video.frames]
    assert found == [(0, 4, 0), (0.2, 5, 1), (0.4, 6, 2)]
    assert (video.fps, video.num_frames) == (5, 3)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("missing.mp4", None, "does not exist"),
        ("empty.mp4", b"", "is empty"),
        ("junk.mp4", b"junk" * 300, "cannot be read as a video"),
        ("notes.txt", b"some words\n" * 300, "video"),
        ("junk.jpg", b"junk", "cannot be read as an image"),
        ("", None, "holds no frames"),
    ],
)
def test_bad_input_is_refused_by_the_call_itself(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message) as error:
        read_video(tmp_path / name)
    assert str(tmp_path / name) in str(error.value)
