"""Seeded scenes of moving boxes: their labels, a noisy detector's view, and both on disk."""

import contextlib
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import trackeval
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from trust_jax.data.labels.table import Annotation, Labels, Role
from trust_jax.runs.results import BoxTable

CLASSES = ("car", "person")
OBJECTS = 4


def true_boxes(frames, seed=0):
    """Returns [frames, OBJECTS, 4]. Object i has class i % 2 and a lane of its own."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 100, OBJECTS) + np.arange(frames)[:, None] * rng.uniform(0, 1, OBJECTS)
    y = np.broadcast_to(60.0 * np.arange(OBJECTS), x.shape)
    return np.stack([x, y, x + 40, y + 50], axis=-1).round(1)


def scene_labels(frames, seed=0, extra=()):
    annotations = [
        Annotation("", frame, CLASSES[i % 2], tuple(box), i, Role.OBJECT)
        for frame, boxes in enumerate(true_boxes(frames, seed))
        for i, box in enumerate(boxes)
    ]
    return Labels.from_annotations(CLASSES, [*annotations, *extra])


def perfect(labels):
    objects = labels.role == Role.OBJECT
    columns = labels.frame, labels.box, np.ones(len(objects)), labels.label, labels.track_id
    return BoxTable(labels.class_names, len(labels.frames), *columns).select(objects)


def detector_arrays(frames, seed=0):
    """Each object is seen twice, with noise. Scores have two decimals, so some are tied."""
    rng = np.random.default_rng(seed + 100)
    shape = (frames, 2 * OBJECTS)
    classes = (np.arange(shape[1]) + (rng.random(shape) < 0.1)) % 2
    return {
        "boxes": np.tile(true_boxes(frames, seed), (1, 2, 1)) + rng.normal(0, 3, (*shape, 4)),
        "scores": (rng.uniform(0.6, 1, shape) * np.repeat([1, 0.8], OBJECTS)).round(2),
        "class_probs": 0.1 + 0.8 * np.eye(2)[classes],
        "class_names": CLASSES,
        "image_size": (400, 240),
        "fps": 10,
    }


def noisy(frames, seed=0):
    """The detector's boxes. The first of each pair has a track, whose id changes every 7 frames."""
    arrays = detector_arrays(frames, seed)
    frame, query = np.nonzero(arrays["scores"])
    return BoxTable(
        CLASSES,
        frames,
        frame,
        arrays["boxes"].reshape(-1, 4),
        arrays["scores"].ravel(),
        arrays["class_probs"].argmax(-1).ravel(),
        np.where(query < OBJECTS, query + 10 * (frame // 7), -1),
    )


def coco_document(labels, first_id=1):
    return {
        "categories": [{"id": i, "name": name} for i, name in enumerate(labels.class_names)],
        "images": [{"id": first_id + frame, "frame_id": frame} for frame in labels.frames.tolist()],
        "annotations": [
            {
                "id": first_id * 100 + i,
                "image_id": first_id + int(labels.frame[i]),
                "category_id": int(labels.label[i]),
                "bbox": [x0, y0, x1 - x0, y1 - y0],
                "area": (x1 - x0) * (y1 - y0),
                "iscrowd": int(labels.role[i] != Role.OBJECT),
                "track_id": int(labels.track_id[i]),
            }
            for i, (x0, y0, x1, y1) in enumerate(labels.box.tolist())
        ],
    }


def stock_pycocotools(*videos):
    """Returns mAP@0.5 and mAP@[.5:.95] of (labels, predictions) pairs, by the usual recipe."""
    truth, found = COCO(), []
    truth.dataset = {"images": [], "annotations": []}
    for number, (labels, boxes) in enumerate(videos):
        first_id = 1 + 10_000 * number
        document = coco_document(labels, first_id)
        truth.dataset["categories"] = document.pop("categories")
        for key, entries in document.items():
            truth.dataset[key] += entries
        found += [
            {
                "image_id": first_id + frame,
                "category_id": labels.class_names.index(boxes.class_names[label]),
                "bbox": [x0, y0, x1 - x0, y1 - y0],
                "score": score,
            }
            for frame, (x0, y0, x1, y1), score, label in zip(
                *(column.tolist() for column in (boxes.frame, boxes.box, boxes.score, boxes.label)),
                strict=True,
            )
            if frame in labels.frames and boxes.class_names[label] in labels.class_names
        ]
    with contextlib.redirect_stdout(io.StringIO()):
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(found), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return 100 * evaluation.stats[1], 100 * evaluation.stats[0]


def motchallenge(folder, frames):
    """Returns TrackEval's own reading of truth/seq/gt/gt.txt and runs/ours/data/seq.txt."""
    dataset = trackeval.datasets.MotChallenge2DBox(
        {
            "GT_FOLDER": str(folder / "truth"),
            "TRACKERS_FOLDER": str(folder / "runs"),
            "SKIP_SPLIT_FOL": True,
            "SEQ_INFO": {"seq": frames},
            "PRINT_CONFIG": False,
        }
    )
    return dataset.get_preprocessed_seq_data(dataset.get_raw_seq_data("ours", "seq"), "pedestrian")


def write_clips(folder, lengths, conditions=("clear",)):
    """Writes clips/clipN/labels.json and recordings/clipN.CONDITION.npz."""
    (folder / "recordings").mkdir(parents=True)
    for seed, frames in enumerate(lengths):
        clip = folder / "clips" / f"clip{seed}"
        clip.mkdir(parents=True)
        (clip / "labels.json").write_text(json.dumps(coco_document(scene_labels(frames, seed))))
        for copy, condition in enumerate(conditions):
            arrays = detector_arrays(frames, seed)
            arrays["boxes"] += 2 * copy
            np.savez(folder / "recordings" / f"{clip.name}.{condition}.npz", **arrays)
    return folder


def start_python(*arguments, **environment):
    """Starts Python in the repository's root, with its output captured."""
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"JAX_PLATFORMS": "cpu"} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(*processes):
    """Returns what each process printed, once all have succeeded."""
    try:
        outputs = [process.communicate(timeout=600) for process in processes]
    finally:
        for process in processes:
            process.kill()
    for process, (_, errors) in zip(processes, outputs, strict=True):
        assert process.returncode == 0, errors
    return [printed for printed, _ in outputs]
