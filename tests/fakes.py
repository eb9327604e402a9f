"""A detector of coloured squares, footage for it, and the CLI with that detector in place.

`python -m tests.fakes ARGUMENTS` is that CLI in a process of its own.
"""

import contextlib
import http.server
import json
import os
import signal
import subprocess
import sys
import threading
import unittest.mock
from base64 import b64encode
from fractions import Fraction
from pathlib import Path

import av
import jax
import jax.numpy as jnp
import numpy as np

from trust_jax import read_video
from trust_jax.types import SATURATING, DetectorSpec, FrameOutputs, Origin, split_time

SPEC = DetectorSpec(("red", "grün", "blue"), 3, 4, SATURATING)


class SquareDetector:
    """Query c boxes the bright pixels of channel c, and scores the box by their brightness."""

    spec, origin, batch_size = SPEC, Origin("squares", revision="first"), 1

    def __init__(self, before_frame=lambda time: None):
        self.before_frame, self.times, self.devices = before_frame, [], set()
        self.batches = []

    def prepare(self, image, time):
        boxes, scores = np.zeros((3, 4), np.float32), np.zeros(3, np.float32)
        for channel in range(3):
            rows, columns = np.nonzero(image[..., channel] > 80)
            if len(rows):
                boxes[channel] = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
                scores[channel] = np.median(image[rows, columns, channel]) / 256
        return boxes, scores, np.float32(image.shape[1::-1]), *split_time(time)[::-1]

    def infer(self, prepared):
        self.before_frame(float(prepared[-1]))
        self.times.append(round(float(prepared[-1]), 3))
        self.devices |= jnp.asarray(prepared[0]).devices()
        return _infer(*prepared)

    def infer_batch(self, frames):
        self.batches.append([round(float(frame[-1]), 3) for frame in frames])
        return jax.tree.map(lambda *rows: jnp.stack(rows), *map(self.infer, frames))

    def __call__(self, image, time):
        return self.infer(self.prepare(image, time))


@jax.jit
def _infer(boxes, scores, size, remainder, time):
    directions = jnp.eye(3, 4)
    probs = 0.7 * jnp.eye(3) + 0.1
    return FrameOutputs(
        boxes, scores, probs, directions, directions, size, time, jnp.array(True), remainder
    )


def raising(error, at):
    """Returns a `before_frame` that raises `error` from the time `at` on."""

    def before_frame(time):
        if time >= at:
            raise error

    return before_frame


def squares(count, width=160, height=120):
    """A strong red square moves right, a weak green one stays, and a blue one comes at frame 6."""
    images = np.zeros((count, height, width, 3), np.uint8)
    for index, image in enumerate(images):
        image[30:60, 10 + 2 * index : 40 + 2 * index, 0] = 250
        image[80:110, 10:40, 1] = 120
        image[80:110, 100:130, 2] = 240 * (index >= 6)
    return images


def write_video(path, images, times=None, *, rotation=0, hflip=False, options=None, **encoder):
    """Writes H.264 at 10 frames a second, unless `times` or `encoder` say otherwise."""
    encoder = {"pix_fmt": "yuv444p", "time_base": Fraction(1, 1000)} | encoder
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", container_options=options or {}) as container:
        stream = container.add_stream("libx264", 10, {"crf": "4", "threads": "1"})
        stream.cctx.height, stream.cctx.width = images[0].shape[:2]
        for name, value in encoder.items():
            setattr(stream.codec_context, name, value)
        if rotation or hflip:
            stream.set_display_rotation(rotation, hflip=hflip)
        for index, image in enumerate(images):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgb24").reformat(
                format=encoder["pix_fmt"],
                dst_colorspace=encoder.get("colorspace"),
                dst_color_range=encoder.get("color_range", 1),
            )
            frame.time_base = encoder["time_base"]
            frame.pts = round((index / 10 if times is None else times[index]) / frame.time_base)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


@contextlib.contextmanager
def piped(path):
    """Gives a named pipe, down which another process sends the file and then ends it."""
    pipe = path.with_name("pipe")
    os.mkfifo(pipe)
    with subprocess.Popen(["sh", "-c", 'cat "$0" > "$1"', path, pipe]) as sender:
        try:
            yield pipe
        finally:
            sender.kill()


@contextlib.contextmanager
def served(path, login):
    """Serves the file on the loopback interface to `login`, USER:PASSWORD, and gives the host."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            allowed = self.headers["Authorization"] == f"Basic {b64encode(login.encode()).decode()}"
            self.send_response(200 if allowed else 401)
            self.send_header("WWW-Authenticate", 'Basic realm="camera"')
            self.send_header("Content-Length", str(path.stat().st_size * allowed))
            self.end_headers()
            self.wfile.write(path.read_bytes() * allowed)

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            with unittest.mock.patch.dict(os.environ, no_proxy="127.0.0.1"):
                yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def recording_arrays(frames=5, queries=3, **changes):
    """The arrays of a valid recording. A change of None leaves that array out."""
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 60, (queries, 2)) + rng.normal(0, 0.5, (frames, queries, 2))
    arrays = {
        "boxes": np.concatenate([corners, corners + 30], axis=-1),
        "scores": rng.uniform(0.5, 1, (frames, queries)),
        "class_probs": rng.dirichlet(np.ones(3), (frames, queries)),
        "features": rng.normal(size=(frames, queries, 4)).astype(np.float16),
        "class_embeddings": np.eye(3, 4),
        "class_names": list(SPEC.class_names),
        "image_size": (160, 120),
        "fps": 10,
    } | changes
    return {name: array for name, array in arrays.items() if array is not None}


def start_cli(*arguments, **environment):
    """Starts the CLI, with the square detector, in a process of its own."""
    command = [sys.executable, "-m", __name__, *map(str, arguments), "--model=squares"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])} | environment
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def read_lines(folder):
    return [json.loads(line) for line in (folder / "detections.jsonl").read_bytes().splitlines()]


def assert_same_results(
    folder,
    other,
    names=(
        "detections.jsonl",
        "boxes.npy",
        "detector_boxes.npy",
        "run.json",
        "timeline.npy",
        "frames.jsonl",
        "tracks.csv",
        "summary.json",
    ),
):
    for name in names:
        assert Path(folder, name).read_bytes() == Path(other, name).read_bytes(), name
    if Path(other, "annotated.mp4").exists():
        videos = ([i for _, i in read_video(Path(f, "annotated.mp4"))] for f in (folder, other))
        np.testing.assert_allclose(*videos, atol=8)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


if __name__ == "__main__":
    from trust_jax.cli.main import main
    from trust_jax.data.recording import write as recording_writer
    from trust_jax.models import detector as detectors
    from trust_jax.runs import folder as run_folder

    def die_on_cue(time):
        threading.Event().wait(float(os.environ.pop("DELAY", "0")))
        if time >= float(os.environ.get("KILL_AT", "inf")):
            del os.environ["KILL_AT"]
            threading.Event().wait(0.5)  # For the writer, which is a few frames behind.
            os.kill(os.getpid(), int(os.environ.get("SIGNAL", signal.SIGKILL)))

    detector = SquareDetector(die_on_cue)
    detectors.load_detector = lambda *arguments, **keywords: detector
    run_folder.CHECKPOINT_SECONDS = float(
        "inf"
    )  # Only the first frame's, so later lines are stale.
    recording_writer._COMMIT_SECONDS = 0
    status = main()
    print(json.dumps({"frames": len(detector.times), "devices": len(detector.devices)}))
    sys.exit(status)
