"""Times whole videos: `detect` against OpenVINO with ByteTrack on every frame, both with DETR.

    pip install onnx && pip install --no-deps openvino    # --no-deps leaves out its telemetry
    python -m experiments.benchmark_video --data=DATA

Each run is a fresh process, with a warm compilation cache, and its time includes start-up. The
peer's export is not counted, it runs a frame on each core at once, and it draws no video. It is
scored on all its boxes, which is better than on those that ByteTrack gives an id.
"""

import dataclasses
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from absl import app, flags
from tabulate import tabulate

from experiments import timing
from experiments.benchmark_detectors import CLASSES, prepare

DETR, SIZE = "facebook/detr-resnet-50", 480


def export(folder: Path, video: Path) -> tuple[Any, list[int]]:
    """Writes DETR for the video's size. Returns its preprocessing, and the classes' rows."""
    import openvino
    import torch

    from experiments.benchmark_runtimes import torch_network, write_onnx
    from trust_jax import read_video
    from trust_jax.models.checkpoint import ModelCheckpoint
    from trust_jax.models.detr import label_rows
    from trust_jax.models.preprocessing import Preprocessor

    checkpoint, (_, image) = ModelCheckpoint(folder), next(iter(read_video(video)))
    steps = Preprocessor.from_config(checkpoint.image_processor_config(), SIZE)
    shape = steps.resized_shape(*image.shape[:2])
    write_onnx(torch_network(folder, image)[0], torch.zeros(1, 3, *shape), folder)
    model = openvino.convert_model(folder / "model.onnx")
    openvino.save_model(model, folder / "model.xml", compress_to_fp16=False)
    rows = label_rows(checkpoint.config, tuple(CLASSES))
    return (shape, np.float32(steps.gain), np.float32(steps.offset)), list(rows.values())


def run_peer(folder: Path, video: Path, steps: Any, rows: list[int], frames: int | None) -> Any:
    """Returns each frame's boxes, scores and class probabilities."""
    import openvino
    import supervision
    import trackers
    from scipy.special import softmax

    config = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "THROUGHPUT"}
    config |= {"NUM_STREAMS": "2", "CACHE_DIR": str(folder / "compiled")}
    queue = openvino.AsyncInferQueue(
        openvino.Core().compile_model(folder / "model.xml", "CPU", config)
    )
    answers: dict[int, Any] = {}
    queue.set_callback(lambda done, index: answers.update({index: list(done.results.values())}))
    (shape, gain, offset), info = steps, supervision.VideoInfo.from_video_path(str(video))
    for index, image in enumerate(supervision.get_video_frames_generator(str(video), end=frames)):
        pixels = PIL.Image.fromarray(image[..., ::-1]).resize(shape[::-1], PIL.Image.BILINEAR)
        queue.start_async((np.asarray(pixels) * gain + offset).transpose(2, 0, 1)[None], index)
    queue.wait_all()

    tracker, found = trackers.ByteTrackTracker(frame_rate=info.fps), []
    for _, ([centred], [logits]) in sorted(answers.items()):
        boxes = supervision.xcycwh_to_xyxy(centred) * np.tile(info.resolution_wh, 2)
        scores, probs = softmax(logits, -1)[:, rows].max(-1), softmax(logits[:, rows], -1)
        given = supervision.Detections(boxes, confidence=scores, class_id=probs.argmax(-1))
        tracker.update(given[scores > 0.1])
        found.append((boxes, scores, probs))
    return [np.float32(column) for column in zip(*found, strict=True)]


def main(_: list[str]) -> None:
    from trust_jax.environment import use_compilation_cache

    use_compilation_cache()
    import trust_jax
    from experiments.pixels.clips import clear_clips
    from trust_jax.runs.results import BoxTable

    every, scratch = flags.FLAGS.detect_every, tempfile.TemporaryDirectory()
    folder, out = Path(scratch.name, "model"), Path(scratch.name, "out")
    timing.in_fresh_process(prepare, DETR, folder, (SIZE, SIZE))
    options = {"size": SIZE, "detect_every": every, "offline": True, "overwrite": True}
    command = [sys.executable, "-m", "trust_jax", "detect", f"--classes={','.join(CLASSES)}"]
    command += [f"--model={folder}", f"--out={out}", *(f"--{k}={v}" for k, v in options.items())]
    print(timing.describe_machine(), flush=True)

    def measure(trial: Any, video: Path) -> list[Any]:
        exported = folder, video, *timing.in_fresh_process(export, folder, video)
        timing.in_fresh_process(run_peer, *exported, 1)
        found, peer = timing.timed(lambda: timing.in_fresh_process(run_peer, *exported, None))
        rows = dict(zip(("boxes", "scores", "class_probs"), found, strict=True))
        recording = dataclasses.replace(trial.recording, rows=trial.recording.rows | rows)
        peer_score = trial.map50(trial._replace(recording=recording).boxes("vanilla"))

        def call() -> None:
            trust_jax.detect(video, folder, out, classes=CLASSES, **options)

        call()  # It fills the compilation cache.
        python = timing.timed(call)[1]
        shell = timing.timed(lambda: subprocess.run([*command, video], check=True, stdout=2))[1]
        seconds = peer.seconds, shell.seconds, python.seconds
        own_score = trial.map50(BoxTable.from_folder(out))
        return [trial.name, len(recording), *seconds, peer_score, own_score]

    with scratch:
        table = [measure(clip.trial, clip.video) for clip in clear_clips()]
    columns = np.array([row[1:] for row in table])
    table.append(["All", *columns[:, :4].sum(axis=0), *columns[:, 4:].mean(axis=0)])
    header = ["Clip", "Frames", "Peer, s", "Command, s", "Python, s", "Peer's mAP@0.5", "Ours"]
    formats = "", ".0f", *[".1f"] * 6
    print(tabulate([[*x, x[2] / x[3]] for x in table], [*header, "Speed-up"], "pipe", formats))


if __name__ == "__main__":
    flags.DEFINE_string("data", "../shared", "A folder with clips/ and recordings/.")
    flags.DEFINE_integer("detect_every", 12, "How many frames share a pass of trust-jax's.")
    app.run(main)
