"""The gain with a 1 MB ONNX detector, which `trust_jax.detect` runs as a function.

    python -m experiments.fastestdet --model=FastestDet.onnx --data=DATA

The model is example/onnx-runtime/FastestDet.onnx of github.com/dog-qiuqiu/FastestDet.
"""

import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import PIL.Image
import supervision
from absl import flags
from scipy.special import expit

import trust_jax
from experiments.clips import read_labels
from experiments.harness import Output
from experiments.plus import trials
from trust_jax.errors import InputError
from trust_jax.evaluation.alignment import Alignment
from trust_jax.evaluation.average_precision import Scorer
from trust_jax.evaluation.report import markdown
from trust_jax.evaluation.tracking import ShownCounts, count_shown
from trust_jax.runs.manifest import DetectManifest
from trust_jax.runs.results import BoxTable
from trust_jax.types import Image

CLASSES = {0: "person", 1: "bicycle", 2: "car", 3: "motorcycle", 5: "bus", 7: "truck"}

_SIDE, _LOWEST_SCORE, _NMS_IOU = 352, 0.05, 0.45
_RUNS: dict[str, dict] = {
    "Detector": {"method": "vanilla"},
    "trust_plus": {},
    "Offline": {"offline": True},
}


class FastestDet:
    """Each cell of its grid gives an objectness, a box and the probabilities of COCO's classes."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise InputError(f"There is no file {path}. Give FastestDet.onnx with --model.")
        self._session = onnxruntime.InferenceSession(path)

    def __call__(self, image: Image) -> supervision.Detections:
        small = PIL.Image.fromarray(image).resize((_SIDE, _SIDE), PIL.Image.Resampling.BILINEAR)
        planes = np.asarray(small, np.float32).transpose(2, 0, 1)[None, ::-1] / 255  # BGR.
        [[grid]] = self._session.run(None, {self._session.get_inputs()[0].name: planes})

        cells = np.indices(grid.shape[1:])[::-1]
        centres, sizes = (cells + np.tanh(grid[1:3])) / grid.shape[1], expit(grid[3:5])
        corners = np.concatenate([centres - sizes / 2, centres + sizes / 2]).reshape(4, -1).T
        ids = np.array(list(CLASSES))
        probs = grid[5 + ids].reshape(len(ids), -1)
        scores = grid[0].ravel() ** 0.6 * probs.max(axis=0) ** 0.4
        boxes = corners * np.tile(image.shape[1::-1], 2)
        found = supervision.Detections(boxes, None, scores, ids[probs.argmax(axis=0)])
        return found.select(scores >= _LOWEST_SCORE).with_nms(_NMS_IOU)


def measure() -> Output:
    detector, details = FastestDet(Path(flags.FLAGS.model)), {}
    for clip in sorted(Path(flags.FLAGS.data, "clips").iterdir()):
        scores = [_scores(clip, detector, options) for options in _RUNS.values()]
        details[clip.name] = np.transpose(scores).ravel().tolist()
    details["Mean"] = np.mean(list(details.values()), axis=0).tolist()
    header = [f"{metric}, {run}" for metric in ("mAP@0.5", "F1") for run in _RUNS]
    table = markdown(["Clip", *header], [[name, *row] for name, row in details.items()])
    return Output(f"# FastestDet\n\n{table}", details, None)


def _scores(clip: Path, detector: FastestDet, options: dict) -> tuple[float, float]:
    """Returns mAP@0.5, and F1 at the run's own threshold."""
    with tempfile.TemporaryDirectory() as out:
        trust_jax.detect(clip / "video.mp4", detector, out, classes=CLASSES, **options)
        found, threshold = BoxTable.from_folder(out), DetectManifest.read(Path(out)).threshold
    alignment = Alignment(read_labels(clip / "labels.json"), found.class_names, found.num_frames)
    counts = count_shown(alignment, found, threshold).values()
    shown = ShownCounts._make(np.sum(list(counts), axis=0))
    f1 = 200 * shown.hits / (shown.boxes + shown.true_boxes)
    return Scorer(alignment).precision(found).map50, f1


if __name__ == "__main__":
    flags.DEFINE_string("model", "FastestDet.onnx", "The ONNX file.")
    trials.main("fastestdet", measure)
