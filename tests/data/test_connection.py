import base64
import hashlib
import io
import itertools
import re
import traceback
from types import SimpleNamespace

import av
import numpy as np
import PIL.Image
import pytest

from tests.data.servers import http, rtsp, serving
from tests.data.test_streams import times_for_a_slow_reader
from tests.fakes import squares, write_video
from trust_jax import read_video
from trust_jax.data.video import connection, streams
from trust_jax.errors import CutShort, InputError

NOISE = np.random.default_rng(0).integers(0, 256, (30, 32, 32, 3), np.uint8)
OUTAGE = 0.25


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(connection, "_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(connection, "_RECONNECT_SECONDS", 5.0)
    monkeypatch.setattr(streams, "sleep", lambda seconds: None)


def read(answer, address, gives_up=False, **options):
    """Returns the times, the images and the message of any `CutShort`."""
    frames, message = [], None
    with serving(answer) as host, pytest.MonkeyPatch.context() as patch:
        if gives_up:
            patch.setattr(connection, "_RECONNECT_SECONDS", 0.1)
        url = address.replace("//", f"//me:hunter2@{host}/")
        try:
            for frame in read_video(url, **options):
                frames.append(frame)
        except CutShort as error:
            message = str(error)
            assert "hunter" not in "".join(traceback.format_exception(error))
    return [time for time, _ in frames], [image for _, image in frames], message


def in_turn(*answers):
    """Gives each connection the next answer, and hangs up on any later ones."""
    remaining = iter(answers)
    return lambda peer: next(remaining, lambda peer: None)(peer)


@pytest.fixture
def h264(tmp_path):
    path = write_video(tmp_path / "v.h264", squares(10), max_b_frames=0, pix_fmt="yuv420p")
    return path.read_bytes()


@pytest.mark.parametrize("transport", ["TCP", "UDP"])
def test_rtsp_works_over_whichever_transport_does_and_ends_with_a_goodbye(h264, transport):
    camera = in_turn(lambda peer: rtsp(peer, h264, "bye", transport=transport))
    times, images, message = read(camera, "rtsp://cam", every_frame=True)
    assert message is None and times == pytest.approx(np.arange(10) / 10)
    assert np.abs(np.int16(images) - squares(10)).mean() < 3


@pytest.mark.parametrize(("ending", "fps"), [("drop", None), ("stall", None), ("drop", 10)])
def test_rtsp_reconnects_with_its_clock_running(h264, monkeypatch, caplog, ending, fps):
    monkeypatch.setattr(connection, "_SILENCE_SECONDS", 1.0 if ending == "stall" else 30.0)
    monkeypatch.setattr(connection, "_RETRY_SECONDS", OUTAGE)
    camera = in_turn(lambda peer: rtsp(peer, h264, ending), lambda peer: rtsp(peer, h264, "bye"))
    times, _, message = read(camera, "rtsp://cam", every_frame=True, fps=fps)
    steps = np.diff(times)
    assert message is None and len(times) == 20 and steps[9] >= OUTAGE
    assert np.delete(steps, 9) == pytest.approx(0.1)
    assert "reconnected" in caplog.text and "hunter" not in caplog.text


@pytest.mark.parametrize("every_frame", [True, False])
def test_a_camera_that_never_comes_back_is_cut_short(h264, every_frame):
    camera = in_turn(lambda peer: rtsp(peer, h264, "drop"))
    times, _, message = read(camera, "rtsp://cam", gives_up=True, every_frame=every_frame)
    assert times[-1] == pytest.approx(0.9) and "after 10 frames" in message
    assert "did not come back" in message


def multipart(levels, end=b""):
    data = b""
    for level in levels:
        PIL.Image.new("L", (16, 16), level).save(jpeg := io.BytesIO(), "JPEG")
        head = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % jpeg.tell()
        data += head + jpeg.getvalue() + b"\r\n"
    return data + end


@pytest.mark.parametrize(
    ("framing", "end"),
    [
        ("close", b"--frame--\r\n"),
        ("close", b"--frame--"),
        ("chunks", b""),
        ("chunks", b"--frame--\r\n"),
        ("length", b"--frame--\r\n"),
    ],
)
def test_multipart_jpeg_that_ends_properly_is_whole(caplog, framing, end):
    data = multipart(range(5), end)
    _, images, message = read(lambda peer: http(peer, data, framing), "http://v", every_frame=True)
    assert message is None and [image.max() for image in images] == list(range(5))
    assert not caplog.text


@pytest.mark.parametrize("framing", ["close", "chunks"])
@pytest.mark.parametrize("lost_bytes", [0, 50])
@pytest.mark.parametrize("returns", [True, False])
def test_a_multipart_camera_is_reconnected(monkeypatch, framing, lost_bytes, returns):
    monkeypatch.setattr(connection, "_RETRY_SECONDS", 0.1)
    first, second = multipart(range(5)), multipart([10, 11], b"--frame--\r\n")
    answers = [lambda peer: http(peer, first, framing, stop=len(first) - lost_bytes)]
    answers += [lambda peer: http(peer, second, framing)] * returns
    times, images, message = read(in_turn(*answers), "http://v", not returns, every_frame=True)
    expected = [*range(4 if lost_bytes else 5), *[10, 11] * returns]
    assert [image.max() for image in images] == expected and (message is None) == returns
    assert not returns or times[-2] - times[-3] >= 0.1


def test_a_multipart_camera_that_keeps_hanging_up_loses_no_frame_and_is_cut_short():
    data = multipart(range(5))
    _, images, message = read(lambda peer: http(peer, data, "close"), "http://v", every_frame=True)
    assert [image.max() for image in images[:10]] == [*range(5), *range(5)]
    assert "connection was closed" in message


@pytest.mark.parametrize("scheme", ["Basic", "Digest"])
def test_a_camera_is_given_its_password_when_it_asks(scheme):
    def md5(*parts):
        return hashlib.md5(":".join(parts).encode()).hexdigest()

    proofs = {
        "Basic": base64.b64encode(b"me:hunter2").decode(),
        "Digest": md5(md5("me", "cam", "hunter2"), "n", md5("GET", "/front%20door?size=2")),
    }

    def answer(peer):
        if proofs[scheme] in (request := peer.read_request()):
            return http(peer, multipart(range(5)), "chunks", request=request)
        challenge = f'WWW-Authenticate: {scheme} realm="cam", nonce="n"'
        return peer.send(f"HTTP/1.1 401 No\r\n{challenge}\r\nContent-Length: 0\r\n\r\n")

    _, images, message = read(answer, "http://front door?size=2", every_frame=True)
    assert message is None and len(images) == 5


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ("HTTP/1.1 404 Not Found\r\n\r\n", "answered 404 Not Found"),
        ("SSH-2.0\r\n", "no HTTP response"),
        ("", "no HTTP response"),
        (None, "silent for 0.1 s"),
    ],
)
def test_a_server_that_gives_no_video_is_refused_with_the_reason(monkeypatch, reply, reason):
    monkeypatch.setattr(connection, "_SILENCE_SECONDS", 0.1 if reply is None else 30.0)

    def answer(peer):
        peer.read_request()
        return peer.stall() if reply is None else peer.send(reply)

    with pytest.raises(InputError, match=reason):
        read(answer, "http://v")


FILES = [
    ("v.mp4", "ranges"),
    ("v.mp4", "length"),
    ("v.mkv", "chunks"),
    ("v.mkv", "close"),
    ("v.ts", "length"),
    ("v.ts", "close"),
    ("v.h264", "length"),
]


@pytest.mark.parametrize("name", ["v.ts", "v.h264", "v.flv"])
@pytest.mark.parametrize(("live", "kept"), [(False, 30), (True, 2)])
def test_a_slow_reader_loses_frames_of_a_download_only_when_told_to(tmp_path, name, live, kept):
    data = write_video(tmp_path / name, NOISE).read_bytes()
    with serving(lambda peer: http(peer, data, "chunks")) as host:
        assert len(times_for_a_slow_reader(f"http://{host}/v", live=live)) == kept


def a_file(tmp_path, name):
    options = {"movflags": "faststart"} if name == "v.mp4" else None
    path = write_video(tmp_path / name, NOISE, options=options)
    return path.read_bytes(), *map(list, zip(*read_video(path), strict=True))


@pytest.mark.parametrize("drops", [0, 3])
@pytest.mark.parametrize(("name", "framing"), FILES)
def test_a_download_gives_each_frame_once(tmp_path, name, framing, drops):
    data, times, images = a_file(tmp_path, name)
    stops = iter([len(data) * (index + 2) // 6 for index in range(drops)])
    found = read(lambda peer: http(peer, data, framing, stop=next(stops, None)), "http://v")
    assert found[2] is None and found[0] == pytest.approx(times)
    np.testing.assert_array_equal(found[1], images)


@pytest.mark.parametrize(("name", "framing"), [each for each in FILES if each != ("v.ts", "close")])
def test_a_download_that_always_breaks_off_is_cut_short(tmp_path, name, framing):
    data, times, _ = a_file(tmp_path, name)

    def answer(peer):
        request = peer.read_request()
        if not re.search("bytes=[1-9]", request):
            http(peer, data, framing, stop=len(data) // 2, request=request)

    found, _, message = read(answer, "http://v", gives_up=True)
    assert 9 <= len(found) <= 16 and found == pytest.approx(times[: len(found)])
    assert f"after {len(found)} frames" in message


@pytest.mark.parametrize(
    ("is_live", "outage", "count"),
    [
        (False, (), 60),
        (False, range(4, 8), 60),
        (False, range(4, 9999), None),
        (True, (), 33),
        (True, range(5, 8), 33),
        (True, range(5, 9999), None),
    ],
)
def test_hls_is_cut_short_only_if_it_does_not_finish(tmp_path, is_live, outage, count):
    images, options = np.concatenate([NOISE, NOISE]), {"hls_time": "1", "hls_list_size": "0"}
    whole = write_video(tmp_path / "v.m3u8", images, options=options, gop_size=10).read_bytes()
    requests, lists = itertools.count(), itertools.count()

    def answer(peer):
        request = peer.read_request()
        if next(requests) in outage:
            return
        data = (tmp_path / re.match(r"GET /(\S+)", request)[1]).read_bytes()
        if data == whole and is_live and next(lists) < 2:  # Its last three segments are played.
            data = whole[: whole.rindex(b"#EXTINF")]
        http(peer, data, "length", request=request)

    times, _, message = read(answer, "http://v.m3u8", not count, every_frame=True)
    assert times == pytest.approx(np.arange(len(times)) / 10)
    if count:
        assert (message, len(times)) == (None, count)
    else:
        assert "did not come back" in message


def test_a_mac_camera_is_asked_for_30_frames_a_second_and_waited_for(tmp_path, monkeypatch, caplog):
    real, asked = av.open(str(write_video(tmp_path / "v.ts", squares(5)))), {}
    packets = real.demux()

    class Camera(SimpleNamespace):
        __getattr__ = staticmethod(lambda name: getattr(real, name))
        __enter__ = __exit__ = lambda *_: None

        def demux(self):
            for packet in itertools.islice(packets, 1):
                yield packet
                raise av.BlockingIOError(11, "Resource temporarily unavailable")

    monkeypatch.setattr(av, "open", lambda file, **options: asked.update(options) or Camera())
    assert len(list(read_video("avfoundation:0", every_frame=True))) == 5 and not caplog.text
    assert (asked["format"], asked["container_options"]) == ("avfoundation", {"framerate": "30"})
