"""One scene as each labelling tool exports it: a car that moves for 5 frames of 6."""

import json

import numpy as np
import pytest

from experiments.clips import read_labels
from trust_jax.data.formats.registry import read_label_set
from trust_jax.data.labels.fitting import VideoInfo, fit_labels
from trust_jax.errors import InputError
from trust_jax.evaluation.alignment import Alignment

VIDEO_INFO = VideoInfo(6, np.tile([200, 100], (6, 1)), fps=10)
LEFT = {frame: 10 + 20 * frame for frame in range(5)}  # Each box is 40x50, from row 20.
HASHES = "cfcd2084", "c4ca4238", "12345678", "eccbc87e", "a87ff679", "e4da3b7f"


def each_image(name, box, empty=""):
    """Returns a file for each frame, named by a pattern of its number and a hash."""
    return {name.format(n, HASHES[n]): box(LEFT[n]) if n in LEFT else empty for n in range(6)}


def yolo(left):
    return f"1 {(left + 20) / 200} 0.45 0.2 0.5\n"


def yolo_polygon(left):
    return f"1 {left / 200} 0.2 {(left + 40) / 200} 0.2 {(left + 9) / 200} 0.7\n"


def voc(left):
    corners = f"<xmin>{left + 1}</xmin><ymin>21</ymin><xmax>{left + 40}</xmax><ymax>70</ymax>"
    return f"<annotation><object><name>car</name><bndbox>{corners}</bndbox></object></annotation>"


def coco(name):
    return {
        "images": [{"id": 9 - n, "file_name": name.format(n, HASHES[n])} for n in range(6)],
        "categories": [{"id": 0, "name": "car"}, {"id": 1, "name": "car"}],
        "annotations": [
            {"image_id": 9 - n, "category_id": 1, "bbox": [x, 20, 40, 50]} for n, x in LEFT.items()
        ],
    }


def cvat_box(left, more=""):
    return f'<box label="car" xtl="{left}" ytl="20" xbr="{left + 40}" ybr="70" {more}/>'


def cvat_video(frames=(0, 1, 2, 3, 4, 5), meta="<stop_frame>5</stop_frame>"):
    boxes = (cvat_box(10 + 20 * n, f'frame="{n}" outside="{int(n == 5)}"') for n in frames)
    track = f'<track id="0" label="car">{"".join(boxes)}</track>'
    return f"<annotations><meta><job>{meta}</job></meta>{track}</annotations>"


def cvat_images(box):
    images = each_image('<image name="frame_{0:06d}" width="200" height="100">', box)
    return f"<annotations>{''.join(f'{k}{v}</image>' for k, v in images.items())}</annotations>"


def percent(left, **more):
    return {"x": left / 2, "y": 20, "width": 20, "height": 50, "rotation": 0} | more


def studio_images(url):
    def result(left):
        value = percent(left, rectanglelabels=["car"])
        return [{"id": "a", "original_width": 200, "original_height": 100, "value": value}]

    return [
        {
            "data": {"image": name},
            "annotations": [{"result": [], "was_cancelled": True}, {"result": results}],
        }
        for name, results in each_image(url, result, []).items()
    ] + [{"data": {"image": "unlabelled.jpg"}, "annotations": []}]


def studio_video(rate=10):
    frames = {0: 1, 4: 1 + 4 * rate // 10}
    sequence = [percent(LEFT[n], frame=f, time=f / rate, enabled=n == 0) for n, f in frames.items()]
    value = {"framesCount": 6 * rate // 10, "sequence": sequence, "labels": ["car"]}
    data = {"video": "/data/upload/1/cfcd2084-drive.mp4"}
    return [{"data": data, "annotations": [{"result": [{"id": "a", "value": value}]}]}]


ROBOFLOW = "drive_mp4-{0:04d}_jpg.rf.{1}"
EXPORTS = {
    "CVAT for video": {"annotations.xml": cvat_video()},
    "CVAT keyframes": {"annotations.xml": cvat_video((0, 4, 5))},
    "CVAT for images": {"annotations.xml": cvat_images(cvat_box)},
    "CVAT rotated": {
        "annotations.xml": cvat_images(
            lambda x: (
                f'<box label="car" xtl="{x - 5}" ytl="25" xbr="{x + 45}" ybr="65" '
                'rotation="90"/><points label="car" points="1,1"/>'
            )
        )
    },
    "CVAT COCO": {"annotations/instances_default.json": coco("frame_{0:06d}.PNG")},
    "CVAT MOT": {
        "gt/gt.txt": "".join(f"{n + 1},1,{x},20,40,50,1,2,1.0\n" for n, x in LEFT.items()),
        "gt/labels.txt": "bus\ncar",
        "seqinfo.ini": "[Sequence]\nseqLength=6",
    },
    "CVAT YOLO": {"obj.names": "bus\ncar", **each_image("obj_train_data/frame_{0:06d}.txt", yolo)},
    "CVAT Ultralytics": {
        "data.yaml": "names:\n  0: no\n  1: car\ntrain: train.txt",
        "train.txt": "".join(f"data/images/train/frame_{n:06d}.png\n" for n in range(6)),
        **{f"labels/train/frame_{n:06d}.txt": yolo(x) for n, x in LEFT.items()},
    },
    "Roboflow COCO": {"test/_annotations.coco.json": coco(ROBOFLOW + ".jpg")},
    "Roboflow YOLO": {
        "data.yaml": "nc: 2\nnames: ['bus', 'car']",
        "README.roboflow.txt": "* Resize to 640x640 (Stretch)",
        **each_image(f"valid/labels/{ROBOFLOW}.txt", yolo_polygon),
    },
    "Roboflow VOC": each_image(f"test/{ROBOFLOW}.xml", voc, "<annotation/>"),
    "Label Studio images": {"a.json": studio_images("/data/upload/1/{1}-shot_{0}.jpg")},
    "Label Studio local": {"a.json": studio_images("/data/local-files/?d=my%20set/{0}.jpg")},
    "Label Studio video": {"a.json": studio_video()},
    "Label Studio video at its own rate": {"a.json": studio_video(30)},
    "Label Studio COCO": {"result.json": coco("images\\{1}-shot_{0}.jpg")},
    "Label Studio YOLO": {
        "classes.txt": "bus\ncar\n",
        "notes.json": {},
        **each_image("labels/{1}__{1}-shot_{0}.txt", yolo),
    },
    "VisDrone DET": each_image("annotations/{0:07d}.txt", "{},20,40,50,1,4,0,0\n".format),
}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


@pytest.mark.parametrize("tool", EXPORTS)
def test_each_tools_export_gives_the_scene(tmp_path, tool):
    labels = fit_labels(read_labels(write(tmp_path, EXPORTS[tool])), VIDEO_INFO)
    assert (labels.frames.tolist(), labels.frame.tolist()) == ([*range(6)], [*LEFT])
    assert {labels.class_names[label] for label in labels.label} == {"car"}
    np.testing.assert_allclose(labels.box, [(x, 20, x + 40, 70) for x in LEFT.values()])
    assert labels.has_tracks == any(word in tool for word in ("video", "keyframes", "MOT"))


def test_a_cvat_job_covers_only_its_own_frames(tmp_path):
    meta = (
        "<start_frame>2</start_frame><stop_frame>4</stop_frame><frame_filter>step=2</frame_filter>"
    )
    labels = fit_labels(
        read_labels(write(tmp_path, {"a.xml": cvat_video((2, 4), meta)})), VIDEO_INFO
    )
    assert labels.frames.tolist() == labels.frame.tolist() == [2, 4]


def test_a_folder_of_exports_is_a_video_each(tmp_path):
    write(tmp_path / "a", EXPORTS["CVAT YOLO"])
    write(tmp_path / "b", EXPORTS["CVAT for video"])
    assert sorted(read_label_set(tmp_path)) == ["a", "b"]


def test_yolo_classes_are_not_named_by_a_list_that_merely_lies_near(tmp_path):
    write(tmp_path, {"classes.txt": "car\nbus", **each_image("yolo/{0}.txt", yolo)})
    labels = read_labels(tmp_path / "yolo")
    with pytest.raises(InputError, match=r"YOLO.*classes\.txt"):
        Alignment(labels, ["car"], VIDEO_INFO)
    assert Alignment(labels, ["car"], VIDEO_INFO, {"car": "1"}).requested.all()


def test_yolo_labels_of_padded_images_are_refused(tmp_path):
    readme = {"README.roboflow.txt": "* Resize to 640x640 (Fit (black edges))"}
    with pytest.raises(InputError, match=r"640x640.*200x100"):
        fit_labels(read_labels(write(tmp_path, EXPORTS["Roboflow YOLO"] | readme)), VIDEO_INFO)
