import json

import numpy as np
import PIL.Image

from experiments import exposure
from tests.filters.test_exposure import CLEAR, FOGGY

BOXES = [
    {"category_id": kind, "bbox": [40 * kind, 10, 30, 30], "area": 900, "iscrowd": 0}
    for kind in (1, 2)
]


def write(folder, images):
    (folder / "images").mkdir(parents=True)
    for index, image in enumerate(images):
        PIL.Image.fromarray(image).save(folder / "images" / f"{index}.png")
    ids = range(len(images))
    entries = [{"id": index, "file_name": f"{index}.png"} for index in ids]
    boxes = [box | {"image_id": index} for index in ids for box in BOXES]
    (folder / "labels.json").write_text(json.dumps({"images": entries, "annotations": boxes}))


def misses_people_in_fog(image):
    rows = np.array([[*box["bbox"], 0.9, box["category_id"]] for box in BOXES])
    return rows[:1] if image.min() > 100 else rows


def test_the_splits_are_disjoint_and_only_changed_conditions_are_scored(tmp_path, monkeypatch):
    monkeypatch.setattr(exposure, "_RESAMPLES", 20)
    write(tmp_path / "fog", [CLEAR, FOGGY, CLEAR, FOGGY])
    for drive in range(3):
        write(tmp_path / f"day-{drive}", [CLEAR] * (drive + 1))
    tuning, held_out = (dict(exposure.read_drives(tmp_path, split)) for split in (True, False))

    assert exposure.compare(tuning["fog"], None)[0] == "0 of 2"
    assert exposure.compare(held_out["day"], None) == ["0 of 3", "the same", "the same"]
    assert exposure.compare(held_out["fog"], misses_people_in_fog) == [
        "2 of 2",
        "100.0 to 100.0: +0.0 [+0.0, +0.0]",
        "0.0 to 100.0: +100.0 [+100.0, +100.0]",
    ]
