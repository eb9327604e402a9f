"""Training sets and the CSV, read back by other tools and by our own readers."""

import csv
import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import PIL.Image
import pytest
import supervision as sv
from pycocotools.coco import COCO

import trust_jax
from tests.docs.examples import blocks
from tests.fakes import SquareDetector, contents, read_lines, recording_arrays, squares, write_video
from trust_jax import InputError, export
from trust_jax.cli.main import main
from trust_jax.data.formats.registry import read_label_set
from trust_jax.evaluation import training_set
from trust_jax.jobs.evaluate import evaluate
from trust_jax.options import EvaluateOptions
from trust_jax.runs.results import BOX

FRAMES = 10
SETS = "yolo", "coco_dataset", "cvat"
CVAT_CORNERS = "xtl", "ytl", "xbr", "ybr"
NAMES = ["no", '=1+1; <a> & "b": #c', "1e3", "../grün\t'\\"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Runs on a video and on images of two sizes, and a replay, in runs/."""
    root = tmp_path_factory.mktemp("data")
    video = write_video(root / "drive.mp4", squares(FRAMES))
    (root / "photos").mkdir()
    for name, width in {"a 2.png": 160, "a 10.png": 90, "A 10.bmp": 160}.items():
        PIL.Image.fromarray(squares(1, width)[0]).save(root / "photos" / name)
    np.savez(root / "replay.npz", **recording_arrays(FRAMES))
    for source, model in (video, SquareDetector()), (root / "photos", SquareDetector()):
        trust_jax.detect(source, model, root / "runs" / source.stem, method="tracking")
    trust_jax.detect(root / "replay.npz", None, root / "runs/replay", method="vanilla")
    return root


def scripted(data, folder, boxes, names=NAMES):
    """The video's run, with other classes and `boxes` as its (frame, box, score, label, track)."""
    shutil.copytree(data / "runs/drive", folder)
    np.save(folder / "boxes.npy", np.array(boxes, BOX))
    manifest = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(manifest | {"classes": names, "threshold": 0.5}))
    return folder


@pytest.fixture(scope="module")
def crowd(data):
    """Boxes that are weak, untracked, past the edge or outside; tracks that pause and flip."""
    rng = np.random.default_rng(0)
    boxes = [
        (frame, [*corner, *corner + rng.uniform(5, 60, 2)], rng.uniform(0.3, 1), label, track)
        for frame in range(FRAMES)
        for track in ([-1, -1, *range(8)] if frame != 6 else [])
        for corner in [rng.uniform(-50, 150, 2)]
        for label in [(track + (rng.random() < 0.2)) % len(NAMES)]
    ]
    return scripted(data, data / "crowd", boxes)


def expected(run, every=1, size=(160, 120)):
    """Returns (frame, class, track, x0, y0, x1, y1) of what is shown inside the image."""
    manifest = json.loads((run / "run.json").read_text())
    rows = []
    for frame, box, score, label, track in np.load(run / "boxes.npy").tolist():
        x0, y0, x1, y1 = np.clip(box, 0, size * 2)
        if frame % every == 0 and score >= manifest["threshold"] and x1 > x0 and y1 > y0:
            rows.append((frame, manifest["classes"][label], track, x0, y0, x1, y1))
    return rows


def assert_same_boxes(found, wanted):
    """Compares all but the tracks."""
    found, wanted = (
        sorted(rows, key=lambda row: (*row[:2], sum(row[3:]))) for rows in (found, wanted)
    )
    assert [row[:2] for row in found] == [row[:2] for row in wanted] != []
    np.testing.assert_allclose(*([row[3:] for row in rows] for rows in (found, wanted)), atol=0.011)


def with_supervision(out):
    if (out / "data.yaml").exists():
        paths = out / "images", out / "labels", out / "data.yaml"
        return sv.DetectionDataset.from_yolo(*map(str, paths))
    paths = out / "images", out / "annotations/instances_default.json"
    return sv.DetectionDataset.from_coco(*map(str, paths))


def number_of(name):
    return int(Path(name).stem.rpartition("_")[2])


@pytest.mark.parametrize("every", [1, 3])
@pytest.mark.parametrize("name", SETS[:2])
def test_supervision_reads_the_boxes_shown_and_their_images(crowd, tmp_path, name, every):
    out, wanted = tmp_path / "set", expected(crowd, every)
    assert export(crowd, out, name, every=every) == {out: len(wanted)}
    dataset = with_supervision(out)
    assert dataset.classes == NAMES
    assert sorted(map(number_of, dataset.image_paths)) == list(range(0, FRAMES, every))
    found = []
    for path, image, boxes in dataset:
        frame = number_of(path)
        errors = [abs(image[..., ::-1] - true.astype(int)).mean() for true in squares(FRAMES)]
        assert np.argmin(errors) == frame and min(errors) < 1
        found += [
            (frame, NAMES[label], None, *box)
            for box, label in zip(boxes.xyxy, boxes.class_id, strict=True)
        ]
    assert_same_boxes(found, wanted)


@pytest.mark.parametrize("every", [1, 3])
@pytest.mark.parametrize("name", SETS)
def test_our_readers_take_each_set_for_labels_of_the_run(crowd, data, tmp_path, name, every):
    export(crowd, tmp_path / "crowd", name, every=every)
    (labels,) = read_label_set(tmp_path / "crowd", first_frame=0).values()
    assert labels.frames.tolist() == list(range(0, FRAMES, every))
    boxes = labels.box * (np.array([160, 120] * 2) if name == "yolo" else 1)
    names = [labels.class_names[label] for label in labels.label]
    found = zip(labels.frame.tolist(), names, labels.track_id, *boxes.T, strict=True)
    assert_same_boxes(found, expected(crowd, every))

    for run in "drive", "photos":  # Without a hint, on the same frames and sizes.
        own = shutil.copytree(data / "runs" / run, tmp_path / "runs" / run)
        if run == "drive" or name != "yolo":  # Two of the photos share a stem.
            export(own, tmp_path / run, name, every=every)
            report = evaluate(own, EvaluateOptions(labels=tmp_path / run))
            assert report["map50"] == pytest.approx(100)


def test_yolo_rows_pass_the_checks_of_ultralytics_and_datumaro(crowd, tmp_path):
    export(crowd, tmp_path, "yolo")
    fields = [line.split(" ") for p in tmp_path.glob("labels/*") for line in p.open()]
    assert all(field.strip().replace(".", "").isdigit() for row in fields for field in row)
    _, centres, sides = np.hsplit(np.array(fields, float), [1, 3])
    assert (sides > 0).all()
    assert (centres - sides / 2).min() == 0 and (centres + sides / 2).max() == pytest.approx(
        1, 1e-12
    )
    assert (tmp_path / "labels/drive_000006.txt").read_bytes() == b""


def test_pycocotools_finds_each_box_with_its_area_and_track(crowd, tmp_path):
    export(crowd, tmp_path, "coco_dataset")
    coco = COCO(tmp_path / "annotations/instances_default.json")
    assert list(coco.anns) == list(range(1, len(expected(crowd)) + 1))
    for box, (frame, _, track, x0, y0, x1, y1) in zip(
        coco.anns.values(), expected(crowd), strict=True
    ):
        assert (coco.imgs[box["image_id"]]["frame_id"], box.get("track_id", -1)) == (frame, track)
        assert box["area"] == pytest.approx((x1 - x0) * (y1 - y0), abs=0.02)


def as_cvat_shows(path, step):
    """CVAT's import: only keyframes count, and a box stays until the next or the task's end."""
    frames, tracks = range(0, FRAMES, step), []
    for track in ElementTree.parse(path).findall("track"):
        keys = {int(box.get("frame")): box for box in track if box.get("keyframe") == "1"}
        assert keys.keys() <= set(frames) and list(keys) == sorted(keys) and len(keys) == len(track)
        shown = {n: keys[max(k for k in keys if k <= n)] for n in frames if n >= min(keys)}
        tracks.append(
            [
                (n, track.get("label"), None, *(float(box.get(k)) for k in CVAT_CORNERS))
                for n, box in shown.items()
                if box.get("outside") == "0"
            ]
        )
    return tracks


@pytest.mark.parametrize("every", [1, 3, 4, 50])
def test_cvat_would_show_each_track_only_where_it_was_shown(crowd, tmp_path, every):
    export(crowd, tmp_path / "set", "cvat", every=every)
    wanted = {}
    for place, row in enumerate(expected(crowd, every)):
        wanted.setdefault(row[1:3] if row[2] >= 0 else place, []).append(row)
    found = as_cvat_shows(tmp_path / "set/annotations.xml", every)
    ordered = (
        sorted(each, key=lambda t: (*t[0][:2], sum(t[0][3:]))) for each in (found, wanted.values())
    )
    for ours, theirs in zip(*ordered, strict=True):
        assert_same_boxes(ours, theirs)
    images = sorted(path.name for path in (tmp_path / "set/images").iterdir())
    assert images == [f"frame_{n:06d}.jpg" for n in range(0, FRAMES, every)]


@pytest.mark.parametrize(
    ("name", "theirs"), [("yolo", "yolo"), ("coco_dataset", "coco"), ("cvat", "cvat")]
)
def test_datumaro_reads_the_boxes_shown(crowd, tmp_path, name, theirs):
    datumaro = pytest.importorskip("datumaro", reason="Datumaro takes 500 MB, so CI lacks it")
    export(crowd, tmp_path / "set", name, every=3)
    dataset = datumaro.Dataset.import_from(str(tmp_path / "set"), theirs)
    names = [label.name for label in dataset.categories()[datumaro.AnnotationType.label]]
    found = [
        (number_of(item.id), names[box.label], None, *box.points)
        for item in dataset
        for box in item.annotations
        if not box.attributes.get("outside")
    ]
    assert_same_boxes(found, expected(crowd, 3))
    assert name == "cvat" or all(item.media.data.shape == (120, 160, 3) for item in dataset)


def test_the_csv_has_a_row_for_each_box_shown_and_no_formula(crowd, data, tmp_path):
    def rows(run, **flags):
        export(run, tmp_path / "boxes.csv", "csv", overwrite=True, **flags)
        with (tmp_path / "boxes.csv").open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    assert {row["label"] for row in rows(crowd)} == {NAMES[0], f"'{NAMES[1]}", *NAMES[2:]}
    assert {row["video"] for row in rows(crowd, video="@x")} == {"'@x"}
    assert {row["video"] for row in rows(data / "runs")} == {"drive", "photos", "replay"}
    assert {row["file"] for row in rows(data / "runs/photos")} == {
        "a 2.png",
        "a 10.png",
        "A 10.bmp",
    }
    for run in data / "runs/drive", data / "runs/replay":
        shown = [(line, box) for line in read_lines(run)[::2] for box in line["detections"]]
        assert shown
        for row, (line, box) in zip(rows(run, every=2), shown, strict=True):
            track = "" if box["track_id"] is None else str(box["track_id"])
            assert (row["label"], row["track_id"]) == (box["label"], track)
            numbers = [float(row[k]) for k in ("frame", "time", "score", "x0", "y0", "x1", "y1")]
            wanted = [line["frame"], line["time"], box["score"], *box["box"]]
            assert numbers == pytest.approx(wanted, abs=0.006)


@pytest.mark.parametrize("name", SETS[:2])
def test_several_runs_share_a_set_and_its_classes(crowd, data, tmp_path, name):
    for source, target in (crowd, "a/x"), (data / "runs/drive", "A_X"), (data / "runs/photos", "p"):
        shutil.copytree(source, tmp_path / "runs" / target)
    export(tmp_path / "runs", tmp_path / "set", name, every=2)
    dataset = with_supervision(tmp_path / "set")
    assert dataset.classes == [*SquareDetector.spec.class_names, *NAMES]
    shapes = {Path(path).stem: image.shape[1] for path, image, _ in dataset}
    videos = {f"{video}_{n:06d}": 160 for video in ("A_X", "a_x-2") for n in range(0, FRAMES, 2)}
    assert shapes == videos | {"p_a 2": 160, "p_a 10": 90}
    found = [
        (number_of(path), dataset.classes[label], None, *box)
        for path, boxes in dataset.annotations.items()
        if "a_x-2" in path
        for box, label in zip(boxes.xyxy, boxes.class_id, strict=True)
    ]
    assert_same_boxes(found, expected(crowd, 2))


def test_images_keep_their_own_names_sizes_and_boxes(data, tmp_path):
    export(data / "runs/photos", tmp_path / "set", "yolo")
    found = {Path(p).name: (i.shape[1], d.xyxy) for p, i, d in with_supervision(tmp_path / "set")}
    names = "a 2.jpg", "A 10.jpg", "a 10-2.jpg"
    for name, width, line in zip(
        names, (160, 160, 90), read_lines(data / "runs/photos"), strict=True
    ):
        assert found[name][0] == width
        np.testing.assert_allclose(
            found[name][1], [b["box"] for b in line["detections"]], atol=0.01
        )
    export(data / "runs/photos", tmp_path / "alone.json", "coco_dataset")
    images = COCO(tmp_path / "alone.json").imgs.values()
    assert [image["file_name"] for image in images] == ["a 2.png", "A 10.bmp", "a 10.png"]


def test_replays_take_their_footage_from_video(data, tmp_path):
    replay, video = data / "runs/replay", data / "drive.mp4"
    export(replay, tmp_path / "one", "cvat", video=video)
    export(replay, tmp_path / "alone.xml", "cvat")
    assert (tmp_path / "alone.xml").read_bytes() == (tmp_path / "one/annotations.xml").read_bytes()

    for name in "a", "b":
        shutil.copytree(replay, tmp_path / "runs" / name)
        write_video(tmp_path / f"clips/{name}.mp4", squares(FRAMES) * (name == "a"))
    export(tmp_path / "runs", tmp_path / "two", "cvat", video=tmp_path / "clips")
    assert list(read_label_set(tmp_path / "two")) == ["a", "b"]
    images = (PIL.Image.open(tmp_path / f"two/{name}/images/frame_000009.jpg") for name in "ab")
    assert [np.max(image) > 100 for image in images] == [True, False]


def test_a_mismatch_is_refused_and_nothing_is_written(data, tmp_path):
    replay, out = data / "runs/replay", tmp_path / "new/set"
    short = write_video(tmp_path / "in/short.mp4", squares(FRAMES - 1))
    wide = write_video(tmp_path / "in/wide.mp4", squares(FRAMES, 200))
    other = shutil.copytree(data / "photos", tmp_path / "in/photos")
    shutil.copy(other / "a 2.png", other / "a 10.png")
    bell = scripted(data, tmp_path / "in/bell", [], ["\a"])
    for run, flags, message in [
        (replay, {}, "has no images. Give its footage with --video"),
        (replay, {"video": short}, "has 9 frames"),
        (replay, {"video": wide}, "is 200x120"),
        (replay, {"video": "missing.mp4"}, "does not exist"),
        (data / "runs/photos", {"video": other}, "160x120, but .* 90x120"),
        (data / "runs", {}, "has no images"),
        (data / "runs", {"video": short}, "no video called 'drive'"),
        (replay, {"labels": short}, "Leave out --labels"),
        (replay, {"every": 0}, "Bad --every"),
        (bell, {}, "XML cannot hold"),
    ]:
        with pytest.raises(InputError, match=message):
            export(run, out, "cvat", **flags)
        assert list(tmp_path.iterdir()) == [tmp_path / "in"]


def test_overwrite_replaces_only_what_export_wrote(crowd, tmp_path):
    out = tmp_path / "set"
    export(crowd, out, "yolo")
    mine = [out / "notes.txt", out / "images/mine.jpg"]
    for path in mine:
        path.write_text("mine")
    with pytest.raises(InputError, match="--overwrite"):
        export(crowd, out, "yolo")
    export(crowd, out, "coco_dataset", every=5, overwrite=True)
    assert sorted(path.relative_to(out).as_posix() for path in out.rglob("[!.]*")) == [
        "annotations",
        "annotations/instances_default.json",
        "images",
        "images/drive_000000.jpg",
        "images/drive_000005.jpg",
        "images/mine.jpg",
        "notes.txt",
    ]
    for name, message in [
        ("images/drive_000003.jpg", "not written by export"),
        ("data.yaml", "not written by export"),
        ("annotations/instances_default.json", "has changed since"),
    ]:
        (out / name).write_text("mine")
        before = contents(tmp_path)
        with pytest.raises(InputError, match=message):
            export(crowd, out, "yolo", overwrite=True)
        assert contents(tmp_path) == before
        (out / name).unlink()


def test_a_set_is_not_written_among_its_own_inputs(crowd, data, tmp_path):
    export(crowd, tmp_path / "earlier", "yolo")
    shutil.copytree(data / "photos", tmp_path / "theirs/images")
    before = contents(tmp_path)
    for run, out, message in [
        (data / "runs/photos", tmp_path / "theirs", "not written by export"),
        (data / "runs/replay", tmp_path / "earlier", "one of the inputs"),
    ]:
        with pytest.raises(InputError, match=message):
            export(run, out, "yolo", video=out / "images", overwrite=True)
    assert contents(tmp_path) == before


def failing(function, call, fail):
    calls = iter(range(1, 1000))
    return lambda *arguments: fail() if next(calls) == call else function(*arguments)


@pytest.mark.parametrize(
    ("owner", "name", "call"),
    [(training_set, "_as_jpeg", 4), (os, "renames", 2), (os, "renames", 9)],
)
@pytest.mark.parametrize("is_signal", [True, False])
def test_a_stopped_export_leaves_things_as_they_were(
    crowd, tmp_path, monkeypatch, capsys, owner, name, call, is_signal
):
    def fail():
        if is_signal:
            signal.raise_signal(signal.SIGTERM)
        raise OSError(errno.ENOSPC, "No space left on device")

    export(crowd, tmp_path / "set", "yolo", every=5)
    before = contents(tmp_path), set(tmp_path.rglob("*"))
    monkeypatch.setattr(owner, name, failing(getattr(owner, name), call, fail))
    status = main(["export", str(crowd), "--format=yolo", f"--out={tmp_path}/set", "--overwrite"])
    assert status == (143 if is_signal else 1)
    assert (contents(tmp_path), set(tmp_path.rglob("*"))) == before


def test_a_killed_export_leaves_no_set_and_needs_no_jax(crowd, tmp_path):
    program = """if True:
        import os, sys, trust_jax
        from trust_jax.evaluation import training_set
        trust_jax.export(sys.argv[1], "first", "cvat")
        training_set._as_jpeg = lambda image: os._exit(40 + ("jax" in sys.modules))
        trust_jax.export(sys.argv[1], "second", "cvat")
    """
    assert subprocess.run([sys.executable, "-c", program, crowd], cwd=tmp_path).returncode == 40
    assert [path.name for path in tmp_path.glob("[!.]*")] == ["first"]
    export(crowd, tmp_path / "second", "cvat")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["first", "second"]


def test_the_manuals_example_counts_one_car(capsys):
    page = Path(__file__).parents[2] / "docs/exports.md"
    (code,) = (code for _, code in blocks(page) if "LineZone" in code)
    exec(code, {})
    assert capsys.readouterr().out == "1 crossed, and 1 entered the zone\n"
