import io
from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
import PIL.Image
import pytest

from tests.fakes import piped, squares, write_video
from trust_jax import InputError, read_video
from trust_jax.data.video.decoding import timed
from trust_jax.data.video.read import open_video
from trust_jax.errors import CutShort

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


def encode(path, frames, codec, pix_fmt, *, times=None, sound=0, options=None, thumbnail=False):
    """Writes frames at 10 a second, after a larger one-frame track, with seconds of sound."""
    with av.open(str(path), "w", container_options=options or {}) as container:
        if thumbnail:
            still = container.add_stream("mjpeg", 10, width=320, height=240, pix_fmt="yuvj420p")
        video = container.add_stream(codec, 10, pix_fmt=pix_fmt)
        video.cctx.width, video.cctx.height = frames[0].width, frames[0].height
        video.codec_context.colorspace = frames[0].colorspace
        if sound:
            audio = container.add_stream("aac" if path.suffix != ".mkv" else "pcm_s16le", 44100)
            silence = av.AudioFrame.from_ndarray(np.zeros((2, 44100 * sound), "f4"), "fltp")
            silence.sample_rate, silence.pts = 44100, 0
            container.mux([*audio.encode(silence), *audio.encode()])
        if thumbnail:
            container.mux([*still.encode(av.VideoFrame(320, 240, "yuvj420p")), *still.encode()])
        for index, frame in enumerate(frames):
            frame.time_base = Fraction(1, 10)
            frame.pts = index if times is None else round(10 * times[index])
            container.mux(video.encode(frame))
        container.mux(video.encode())
    return path


def as_frames(images, layout="rgb24"):
    return [av.VideoFrame.from_ndarray(np.ascontiguousarray(image), layout) for image in images]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("v.mp4", {}),
        ("v.mp4", {"movflags": "frag_keyframe+empty_moov"}),
        ("v.mkv", {}),
        ("v.mkv", {"live": "1"}),
        ("v.avi", {}),
        ("v.flv", {}),
        ("v.ts", {}),
        ("v.wmv", {}),
    ],
)
@pytest.mark.parametrize(
    ("times", "sound"),
    [(None, 4), (None, 1), (7 + np.arange(8) / 10, 0), ([0, 0.1, 0.2, 2, 2.1, 2.2, 5, 9], 0)],
)
def test_a_healthy_video_is_never_cut_short(tmp_path, caplog, name, options, times, sound):
    codec = "wmv2" if name == "v.wmv" else "libx264"
    layout = {"times": times, "sound": sound, "options": options}
    path = encode(tmp_path / name, as_frames(IMAGES), codec, "yuv420p", **layout)
    assert len(list(open_video(path).frames)) == 8 and not caplog.text
    if options or name != "v.mp4":  # A pipe cannot go back from an index at the end.
        with piped(path) as pipe:
            assert len(list(read_video(pipe))) == 8


def test_an_edit_list_hides_frames_without_cutting_the_video_short(tmp_path):
    path = write_video(tmp_path / "v.mp4", squares(30), np.arange(30) / 10 - 1.2)
    frames = list(open_video(path).frames)
    assert_same_pictures(frames, squares(30)[12:])
    assert [time for time, _ in frames] == pytest.approx(np.arange(18) / 10)


@pytest.mark.parametrize("name", ["v.mp4", "v.mkv", "v.avi", "v.flv"])
@pytest.mark.parametrize("is_preallocated", [False, True])
def test_half_a_piped_file_gives_its_frames_and_is_then_cut_short(tmp_path, name, is_preallocated):
    images = np.random.default_rng(0).integers(0, 256, (30, 32, 32, 3), np.uint8)
    options = {"movflags": "faststart"} if name == "v.mp4" else {}
    path = write_video(tmp_path / name, images, options=options, time_base=Fraction(1, 10))
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2 + 1].ljust(len(data) * is_preallocated, b"\0"))
    kept = []
    with piped(path) as pipe, pytest.raises(CutShort, match="truncated"):
        kept.extend(read_video(pipe))
    assert 9 <= len(kept) <= 16


@pytest.mark.parametrize("name", ["v.mp4", "v.mkv", "v.ts"])
def test_frames_stamped_in_decoding_order_get_their_times_in_showing_order(tmp_path, name):
    bare = write_video(tmp_path / "v.h264", squares(20))
    with av.open(str(bare)) as source, av.open(str(tmp_path / name), "w") as copy:
        assert source.streams.video[0].codec_context.has_b_frames
        stream = copy.add_stream_from_template(source.streams.video[0])
        for index, packet in enumerate(packet for packet in source.demux() if packet.size):
            packet.stream, packet.time_base, packet.duration = stream, Fraction(1, 10), 1
            packet.pts = packet.dts = index
            copy.mux(packet)
    frames = list(open_video(tmp_path / name).frames)
    assert_same_pictures(frames, squares(20))
    assert [time for time, _ in frames] == pytest.approx(np.arange(20) / 10)


@pytest.mark.parametrize("name", ["v.mp4", "v.mkv"])
def test_a_thumbnail_track_is_passed_over(tmp_path, name):
    path = encode(tmp_path / name, as_frames(IMAGES), "libx264", "yuv444p", thumbnail=True)
    assert_same_pictures(open_video(path).frames, IMAGES)


def test_times_stay_exact_for_months_through_every_wrap_of_the_clock():
    ticks = [wrap * 2**33 + tick for wrap in range(100) for tick in (0, 2**32, 2**33 - 4321)]
    clock = Fraction(1, 90_000)
    frames = (SimpleNamespace(pts=tick % 2**33, time_base=clock) for tick in ticks)
    assert [time for time, _ in timed(frames, 30)] == [tick / 90_000 for tick in ticks]


@pytest.mark.parametrize(
    ("size", "tag", "red", "blue"),
    [
        ((1280, 720), 2, 0.2126, 0.0722),
        ((720, 1280), 2, 0.2126, 0.0722),
        ((720, 576), 2, 0.299, 0.114),
        ((1280, 720), 6, 0.299, 0.114),
        ((64, 48), 10, 0.2627, 0.0593),
    ],
)
def test_the_colour_matrix_follows_the_tag_or_else_the_size(tmp_path, size, tag, red, blue):
    colour = np.array([220, 40, 90])
    luma = colour @ [red, 1 - red - blue, blue]
    chroma = (colour[[2, 0]] - luma) / (1 - np.array([blue, red]))
    planes = np.rint([16 + luma * 219 / 255, *(128 + chroma * 112 / 255)]).astype(np.uint8)
    (frame,) = as_frames([np.tile(planes[:, None, None], size[::-1])], "yuv444p")
    frame.colorspace = tag
    ((_, image),) = read_video(encode(tmp_path / "v.mkv", [frame], "ffv1", "yuv444p"))
    np.testing.assert_allclose(image[0, 0], colour, atol=2)


@pytest.mark.parametrize("tag", [8, 14])
def test_a_colour_matrix_that_cannot_be_converted_is_named(tmp_path, tag):
    frame = av.VideoFrame(32, 32, "yuv444p")
    frame.colorspace = tag
    path = encode(tmp_path / "v.mkv", [frame], "ffv1", "yuv444p")
    with pytest.raises(InputError, match=f"colour matrix {tag}.*BT.709"):
        read_video(path)


@pytest.mark.parametrize("form", ["folder", "gray16le", "gbrp16le"])
def test_thermal_frames_are_stretched_alike_though_a_hot_object_comes(tmp_path, form):
    counts = np.tile(np.linspace(7600, 8110, 64).astype(np.uint16), (4, 48, 1))
    counts[2, :8, :8] = 12_000
    if form == "folder":
        for index, each in enumerate(counts):
            PIL.Image.fromarray(each).save(tmp_path / f"{index}.tif")
    else:
        grey = form == "gray16le"
        frames = as_frames(counts if grey else np.stack([counts] * 3, -1), form)
        tmp_path = encode(tmp_path / "v.mkv", frames, "ffv1", form)
    images = np.array([image for _, image in read_video(tmp_path)])
    assert np.ptp(images[0]) > 220 and images[2, 0, 0, 0] == 255
    assert (images[:, 8:] == images[0, 8:]).all()
    np.testing.assert_array_equal([image for _, image in read_video(tmp_path)], images)


@pytest.mark.parametrize(
    ("name", "codec", "pix_fmt"), [("v.mov", "png", "rgba"), ("v.webm", "libvpx-vp9", "yuva420p")]
)
def test_black_on_transparent_video_stays_visible(tmp_path, name, codec, pix_fmt):
    images = np.zeros((3, 48, 64, 4), np.uint8)
    images[1:, :16, :, 3] = 255
    path = encode(tmp_path / name, as_frames(images, "rgba"), codec, pix_fmt)
    assert_same_pictures(read_video(path), 255 - images[..., 3:].repeat(3, axis=-1))


def test_an_avi_that_was_written_to_a_pipe_declares_no_length(caplog):
    file = io.BytesIO()
    with av.open(SimpleNamespace(write=file.write), "w", "avi") as container:
        stream = container.add_stream("mjpeg", 10, width=160, height=120, pix_fmt="yuvj420p")
        for frame in as_frames(IMAGES):
            container.mux(stream.encode(frame))
    assert len(list(read_video(io.BytesIO(file.getvalue())))) == 8 and not caplog.text


def test_a_piped_mp4_with_its_index_at_the_end_gets_a_way_forward(tmp_path):
    noise = np.random.default_rng(0).integers(0, 255, (10, 120, 160, 3), np.uint8)
    path = write_video(tmp_path / "v.mp4", noise)
    with piped(path) as pipe, pytest.raises(InputError, match="Save it to a file"):
        read_video(pipe)


def test_frames_of_an_unread_format_are_not_left_out_in_silence(tmp_path, caplog):
    PIL.Image.fromarray(IMAGES[0]).save(tmp_path / "1.png")
    (tmp_path / "2.HEIC").touch()
    assert len(list(read_video(tmp_path))) == 1 and "2.HEIC" in caplog.text
