"""SHIFT's folders in miniature, in each form that its pictures take."""

import json
import shutil
import tarfile

import h5py
import numpy as np
import PIL.Image

from tests.fakes import squares, write_video
from trust_jax.data.shift import CLASS_NAMES

SEQUENCES = {
    "028b-3dfe": (4, "daytime", "clear", "daytime_to_night"),
    "07f5-abab": (3, "daytime", "foggy", "clear_to_foggy"),
    "1c2d-0001": (5, "night", "clear", "clear_to_rainy"),
}


def write_shift(root, form="img.tar", stride=1):
    """Returns the split's folder. A `stride` of 10 numbers the frames as the 1 fps set does."""
    folder, staging = root / "continuous/videos/1x/val/front", root / "staging"
    folder.mkdir(parents=True)
    frames = []
    for name, (length, timeofday, weather, shift_type) in SEQUENCES.items():
        tags = {"timeofday_coarse": timeofday, "weather_coarse": weather, "shift_type": shift_type}
        if form == "img.tar":
            write_video(staging / f"{name}.mp4", squares(length))
        for index, image in enumerate(squares(length)):
            file = f"{stride * index:08}_img_front.jpg"
            if form != "img.tar":
                (staging / name).mkdir(parents=True, exist_ok=True)
                PIL.Image.fromarray(image).save(staging / name / file, quality=95, subsampling=0)
            box = {"x1": 10 + 2 * index, "y1": 30, "x2": 39 + 2 * index, "y2": 59}
            labels = [{"id": "1", "category": "car", "box2d": box}]
            place = {"name": file, "videoName": name, "frameIndex": stride * index}
            frames.append({**place, "attributes": tags, "labels": labels})
    config = {"categories": [{"name": name} for name in CLASS_NAMES]}
    (folder / "det_2d.json").write_text(json.dumps({"frames": frames, "config": config}))

    store = folder / form
    if store.suffix == ".tar":
        with tarfile.open(store, "w") as tar:
            tar.add(staging, "./front")
    elif store.suffix == ".zip":
        shutil.make_archive(store.with_suffix(""), "zip", staging)
    elif store.suffix == ".hdf5":
        with h5py.File(store, "w") as groups:
            for file in staging.glob("*/*"):
                groups[f"{file.parent.name}/{file.name}"] = np.fromfile(file, np.uint8)
    else:
        staging.rename(store)
    return folder
