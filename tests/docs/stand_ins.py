"""Small inputs and miniature models, under the names that the documentation uses."""

import json
import shutil
from pathlib import Path

import numpy as np

from experiments.random_checkpoints import write_random_checkpoint
from experiments.segmentation.reference import write_random_segformer
from tests.fakes import squares, write_video
from tests.segmentation.helpers import picture, save
from trust_jax.models import detector, segmenter

_FRAMES = 3
_LABELS = ["person", "car", "truck", "bus", "motorcycle", "bicycle", "traffic light"]

RESULTS = """
trust-jax record drive.mp4 --classes=car,person --out=drive.npz
trust-jax record clips --classes=car,person --out=recordings
trust-jax detect drive.npz --out=out/drive
trust-jax detect recordings/a.npz recordings/b.npz --method=trust --out=out/trust
trust-jax detect recordings/a.npz recordings/b.npz --method=vanilla --out=out/vanilla
"""
"""Makes the stand-ins that are the product's own output."""


def write_inputs(root: Path) -> None:
    # A folder that is named like a hub id is read in its place.
    write_random_checkpoint(root / detector.DEFAULT_MODEL, "small")
    write_random_checkpoint(
        root / "facebook/detr-resnet-50", "small-detr", id2label=dict(enumerate(_LABELS))
    )
    segformer = write_random_segformer(root / segmenter.DEFAULT_MODEL, "two-stage", (128, 128))
    config = segformer / "config.json"  # Long strides keep the examples' real sizes cheap.
    config.write_text(json.dumps(json.loads(config.read_bytes()) | {"strides": [32, 2]}))
    shutil.copytree(segformer, root / "my-segformer")

    for video in ("drive.mp4", "clips/a/video.mp4", "clips/b/video.mp4"):
        path = write_video(root / video, squares(_FRAMES))
        path.with_name("labels.json").write_text(json.dumps(_coco_labels()))
    (root / "det.txt").write_text("".join(f"{i + 1},-1,10,30,30,30,0.9\n" for i in range(_FRAMES)))
    (root / "classes.txt").write_text("car\nperson\n")

    save(picture(0), root / "foggy_images/0.png")
    save(picture(0), root / "acdc/rgb_anon/fog/val/drive/0_rgb_anon.png")
    road = np.full(picture(0).shape[:2], 7, np.uint8)
    save(road, root / "acdc/gt/fog/val/drive/0_gt_labelIds.png")


def _coco_labels():
    frames = range(_FRAMES)
    return {
        "categories": [{"id": 1, "name": "car"}],
        "images": [{"id": i, "frame_id": i, "width": 160, "height": 120} for i in frames],
        "annotations": [
            {"image_id": i, "category_id": 1, "track_id": 1, "bbox": [10 + 2 * i, 30, 30, 30]}
            for i in frames
        ],
    }
