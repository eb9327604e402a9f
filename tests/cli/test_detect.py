import dataclasses
import json
from pathlib import Path

import filelock
import numpy as np
import PIL.ExifTags
import PIL.Image
import pytest

import trust_jax
from tests.fakes import (
    SPEC,
    assert_same_results,
    contents,
    raising,
    read_lines,
    recording_arrays,
    squares,
    write_video,
)
from trust_jax import InputError, read_video
from trust_jax.data.drawing import colour_of
from trust_jax.runs.results import BoxTable

OUT = Path("out")


def test_a_video_gives_tracked_boxes_and_an_annotated_video(detect):
    detect("--noexposure")
    lines = read_lines(OUT)
    assert [(line["frame"], line["time"]) for line in lines] == [(i, i / 10) for i in range(12)]
    red, blue = sorted(lines[-1]["detections"], key=lambda box: box["box"][0])
    assert (red["label"], blue["label"]) == ("red", "blue") and red["track_id"] != blue["track_id"]
    assert red["box"] == pytest.approx([32, 30, 62, 60], abs=1)
    assert lines[3]["detections"][0]["track_id"] == red["track_id"]

    run = json.loads((OUT / "run.json").read_text())
    assert (run["model"], run["frames"], run["complete"]) == ("squares", 12, True)
    assert run["threshold"] == run["settings"]["confident_score"]
    images = [image for _, image in read_video(OUT / "annotated.mp4")]
    assert len(images) == 12
    for frame in 3, 11:  # The tag stands on the box's top left corner.
        tag = images[frame][20:28, 12 + 2 * frame : 50 + 2 * frame].reshape(-1, 3)
        assert np.abs(tag - colour_of(red["track_id"], 0)).max(axis=1).min() < 20


def test_the_threshold_changes_what_is_shown_and_not_what_is_scored(detect):
    detect("--method=vanilla", "--threshold=0", out="all")
    detect("--method=vanilla", "--threshold=0.99", out="none")
    shown = read_lines(Path("all"))[0]["detections"]
    assert [(box["label"], box["track_id"]) for box in shown] == [("red", None), ("grün", None)]
    assert not any(line["detections"] for line in read_lines(Path("none")))
    results = BoxTable.from_folder("none")
    assert (results.class_names, results.num_frames, len(results.box)) == (SPEC.class_names, 12, 30)
    assert Path("all/boxes.npy").read_bytes() == Path("none/boxes.npy").read_bytes()


@pytest.mark.parametrize("every", [1, 3])
def test_replay_equals_streaming(cli, detect, detector, video, every):
    detect(f"--detect_every={every}", "--threshold=0", "--max_frames=11", "--noviews")
    assert detector.times == [index / 10 for index in range(0, 11, every)]
    assert cli("record", video, "--out=r.npz", "--model=squares")[0] == 0
    detect(f"--detect_every={every}", "--threshold=0", "--max_frames=11", inputs=["r.npz"], out="r")
    streamed, replayed = BoxTable.from_folder(OUT), BoxTable.from_folder("r")
    assert streamed.num_frames == replayed.num_frames == 11 and streamed.track_id.max() == 2
    for name in "frame", "box", "score", "label", "track_id":
        np.testing.assert_allclose(getattr(replayed, name), getattr(streamed, name), rtol=1e-5)
    assert not Path("r/annotated.mp4").exists()


def test_phone_footage_gives_upright_boxes_at_its_own_times(detect, detector):
    upright, times = squares(3, width=61, height=121), [0, 0.03, 0.9]
    sideways = np.rot90(upright, axes=(1, 2))
    write_video(Path("clip.MOV"), sideways, times, rotation=-90)
    exif = PIL.Image.Exif()
    exif[PIL.ExifTags.Base.Orientation] = 6
    PIL.Image.fromarray(sideways[0]).save("photo.JPG", exif=exif, quality=100, subsampling=0)
    detect("--method=vanilla", inputs=["clip.MOV", "photo.JPG"])
    assert detector.times[:3] == [line["time"] for line in read_lines(OUT / "clip")] == times
    for name in "clip", "photo":
        assert read_lines(OUT / name)[0]["detections"][0]["box"] == [10, 30, 40, 60]
        assert next(read_video(OUT / name / "annotated.mp4"))[1].shape == (122, 62, 3)


def test_several_inputs_share_one_model_and_no_state(detect, detector):
    inputs = [write_video(Path(folder, "v.mp4"), squares(8)) for folder in "ab"]
    PIL.Image.fromarray(squares(1, 81, 121)[0]).save("still.png")
    detect(inputs=[*inputs, "still.png"])
    assert detector.loads == 1 and len(read_lines(OUT / "still")) == 1
    assert_same_results(OUT / "a/v", OUT / "b/v", ["detections.jsonl"])


@pytest.mark.parametrize("frames", [0, 2])
def test_a_recording_keeps_its_own_times(detect, frames):
    times = 1.7e9 + np.arange(frames) / 8
    np.savez("r.npz", **recording_arrays(frames, time=times))
    detect(inputs=["r.npz"])
    assert [line["time"] for line in read_lines(OUT)] == times.tolist()
    assert BoxTable.from_folder(OUT).num_frames == frames


def test_another_detectors_file_is_replayed(detect):
    Path("det.txt").write_text("1,-1,10,20,30,40,0.95\n3,-1,11,20,30,40,0.95\n")
    detect(
        "--method=vanilla", "--fps=4", "--classes=dog,", "--image_size=64x64", inputs=["det.txt"]
    )
    # MOTChallenge counts frames and pixels from 1.
    box = {"box": [10, 19, 40, 59], "score": 0.95, "label": "dog", "track_id": None}
    assert read_lines(OUT)[2] == {"frame": 2, "time": 0.5, "detections": [box]}


def test_a_problem_in_the_boxes_is_reported_once(detect, caplog):
    np.savez("r.npz", **recording_arrays(150, boxes=np.full((150, 3, 4), np.nan)))
    detect(inputs=["r.npz"])
    assert caplog.text.count("NaN") == 1


@pytest.mark.parametrize(
    "content",
    [
        {"version": 1, "method": "vanilla", "settings": {"confident_score": 0.4}},
        {"method": "vanilla", "confident_score": 0.4},
    ],
)
def test_a_settings_file_sets_the_method_and_its_settings(detect, content):
    Path("s.json").write_text(json.dumps(content), encoding="utf-8-sig")
    detect("--settings=s.json", "--max_frames=1")
    run = json.loads((OUT / "run.json").read_text())
    assert (run["method"], run["threshold"]) == ("vanilla", 0.4)
    assert len(read_lines(OUT)[0]["detections"]) == 2


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["missing.mp4"], 1, "missing.mp4 does not exist"),
        (["junk.mp4"], 1, "junk.mp4 cannot be read as a video"),
        (["junk.npz"], 1, "junk.npz is damaged"),
        (["vidéo 1.mp4"], 1, "Give each once"),
        (["--out=junk.mp4/out"], 1, "junk.mp4 is a file"),
        (["--method=trsut"], 1, "Nearest: 'trust'"),
        (["--method=TRUST"], 1, "Nearest: 'trust'"),
        (["--settings=missing.json"], 1, "missing.json: No such file"),
        (["--settings=junk.mp4"], 1, "not valid JSON"),
        (["--settings=unknown.json"], 1, "'nms_iuo'"),
        (["--settings=newer.json"], 1, "version 3"),
        (["--settings=twice.json"], 1, "given 2 times"),
        (["--threshold=50"], 2, "from 0 to 1"),
        (["--class_thresholds=red"], 2, "car:0.5"),
        (["--class_thresholds=red:50"], 2, "from 0 to 1"),
        (["--class_thresholds=red:0.1,red:0.2"], 2, "twice"),
        (["--classes=red", "--class_thresholds=rde:0.5"], 1, "Nearest: 'red'"),
        (["--classes_file=missing.txt"], 1, "missing.txt"),
        (["--classes_file=junk.mp4", "--classes=a"], 2, "Choose one"),
        (["--classes=red . blue"], 1, "several classes"),
        (["--classes=a red one. a blue one."], 1, "several classes"),
        (["--tile_size=0"], 2, "tile_size"),
        (["lavfi:color"], 1, "must be the only input"),
        (["--fps=nan"], 2, "from 0.001"),
        (["--fps=1e12"], 2, "from 0.001"),
        ([f"--max_frames={10**20}"], 2, "max_frames"),
        (["--classes=caf\udce9"], 1, "not valid Unicode"),
        (["--detect_every=0"], 2, "detect_every"),
        (["--resume", "--overwrite"], 2, "Choose one"),
        (["--out="], 2, "--out"),
    ],
)
def test_bad_input_is_one_line_before_the_model_loads(detect, detector, arguments, status, message):
    for name, text in {
        "junk.mp4": "junk",
        "junk.npz": "junk",
        "unknown.json": '{"nms_iuo": 0.5}',
        "newer.json": '{"version": 3}',
        "twice.json": '{"nms_iou": 0.5, "nms_iou": 0.6}',
    }.items():
        Path(name).write_text(text)
    (line,) = detect(*arguments, status=status).splitlines()
    assert message in line and not detector.loads and not OUT.exists()


def test_results_are_replaced_only_on_request_and_by_a_run_that_works(detect, detector):
    detect()
    (OUT / "notes.txt").write_text("mine")
    (OUT / "metrics.json").write_text("{}")
    before = contents(OUT)
    assert "already holds results" in detect(status=1)
    assert "its own results" in detect("--overwrite", inputs=[OUT / "annotated.mp4"], status=1)
    assert detector.loads == 1
    with filelock.FileLock(OUT / ".lock"):
        assert "Another run" in detect("--overwrite", status=1)
    detector.before_frame = raising(InputError("Too large."), at=0)
    assert "Too large." in detect("--overwrite", status=1)
    assert contents(OUT) == before

    np.savez("r.npz", **recording_arrays())
    detect("--overwrite", inputs=["r.npz"])
    assert len(read_lines(OUT)) == 5 and (OUT / "notes.txt").exists()
    assert not (OUT / "annotated.mp4").exists() and (OUT / "metrics.json").read_text() == "{}"


@pytest.mark.parametrize("name", ["annotated.mp4", "run.json", "tracks.csv", "checkpoint.npz"])
@pytest.mark.parametrize("flags", [(), ("--overwrite",), ("--resume",)])
def test_a_file_of_the_user_s_is_never_replaced(detect, name, flags):
    OUT.mkdir()
    (OUT / name).write_text('{"version": 1}')
    before = contents(OUT)
    error = detect(*flags, status=1)
    assert f"{name} was not written by detect" in error and "--overwrite" not in error
    assert contents(OUT) == before


@pytest.mark.parametrize("is_listed", [True, False])
def test_a_file_that_the_user_added_to_a_run_is_never_replaced(detect, is_listed):
    np.savez("r.npz", **recording_arrays())
    detect(inputs=["r.npz"])
    if not is_listed:  # As after `cp out/* elsewhere`.
        (OUT / ".trust-jax-files").unlink()
    (OUT / "annotated.mp4").write_text("mine")
    assert "annotated.mp4 was not written" in detect("--overwrite", status=1)
    detect("--overwrite", inputs=["r.npz"])
    assert (OUT / "annotated.mp4").read_text() == "mine"


@pytest.mark.parametrize("name", ["annotated.mp4", "detections.jsonl"])
def test_resuming_never_writes_through_a_link(detect, name):
    detect("--max_frames=3")
    Path("mine").write_text("mine\n" * 9)
    (OUT / name).unlink()
    (OUT / name).symlink_to("../mine")
    assert f"{name} was not written" in detect("--resume", status=1)
    assert Path("mine").read_text() == "mine\n" * 9


def test_python_takes_none_for_a_default_and_a_tilde_for_home(detector, video, monkeypatch):
    monkeypatch.setenv("HOME", str(video.parent))
    unset = {"detect_every": None, "class_thresholds": None}
    assert trust_jax.detect(f"~/{video.name}", detector, OUT, **unset) == {OUT: 12}


def test_a_run_knows_the_size_and_the_file_of_each_frame(cli, detect):
    def notes():
        lines = map(json.loads, (OUT / "frames.jsonl").read_text().splitlines())
        return [(line["file"], line["size"]) for line in lines]

    Path("frames").mkdir()
    for name, width in {"a 2.png": 160, "a 10.png": 150}.items():
        PIL.Image.fromarray(squares(1, width)[0]).save(f"frames/{name}")
    assert cli("record", "frames", "--out=r.npz", "--model=squares")[0] == 0
    for source in "frames", "r.npz":
        detect("--overwrite", inputs=[source])
        assert notes() == [("a 2.png", [160, 120]), ("a 10.png", [150, 120])]
    Path("det.txt").write_text("1,-1,10,20,30,40,0.95\n")
    detect("--overwrite", inputs=["det.txt"])
    assert notes() == [(None, None)]


def test_some_of_a_recording_s_classes_are_scored_as_if_only_they_were_asked_for(detect):
    probs = np.tile([[0.6, 0.3, 0.1], [1, 0, 0], [0.1, 0.1, 0.8]], (2, 1, 1))
    np.savez("r.npz", **recording_arrays(2, scores=probs.max(-1), class_probs=probs))
    detect("--method=vanilla", "--threshold=0", "--classes=Blue,grün", inputs=["r.npz"])
    shown = [(box["label"], box["score"]) for box in read_lines(OUT)[0]["detections"]]
    assert shown == [("Blue", pytest.approx(0.8)), ("grün", pytest.approx(0.3))]


def test_exposure_is_corrected_on_request_and_a_replay_inherits_it(detect, cli):
    fog = write_video(
        Path("fog.mp4"), squares(4) // 4 + 130
    )  # Too foggy for the detector of squares.

    def boxes_found(*arguments, source=fog):
        detect(*arguments, "--overwrite", inputs=[source])
        found = len(read_lines(OUT)[-1]["detections"])
        assert json.loads((OUT / "run.json").read_text())["exposure"] == bool(found)
        return found

    assert boxes_found("--exposure") and all(image.min() > 100 for _, image in read_video(fog))
    assert boxes_found("--method=vanilla", "--exposure")
    assert not boxes_found() and not boxes_found("--method=vanilla")

    assert cli("record", fog, "--out=fog.npz", "--model=squares", "--exposure")[0] == 0
    assert boxes_found(source="fog.npz")
    assert "recorded with --exposure" in detect("--noexposure", inputs=["fog.npz"], status=1)


def test_offline_fills_in_skipped_frames_and_keeps_the_video_whole(detect):
    detect("--offline", "--detect_every=3", "--noexposure")
    red = [box for line in read_lines(OUT) for box in line["detections"] if box["label"] == "red"]
    assert [box["box"][0] for box in red] == pytest.approx(range(10, 34, 2), abs=1)
    assert len(list(read_video(OUT / "annotated.mp4"))) == 12
    assert "vanilla has none" in detect("--offline", "--method=vanilla", out="x", status=1)


def test_each_class_may_have_its_own_threshold(detect):
    names = ["a:b", "speed = 30", "Traffic light, red"]
    scores = np.full((2, 3), 0.6)
    probs = np.tile(np.eye(3), (2, 1, 1))
    np.savez("r.npz", **recording_arrays(2, class_names=names, scores=scores, class_probs=probs))

    def shown(*flags):
        detect("--method=vanilla", "--overwrite", *flags, inputs=["r.npz"])
        return [box["label"] for box in read_lines(OUT)[1]["detections"]]

    assert shown("--threshold=0.5", "--class_thresholds=a:b:0.7,speed = 30=.6") == names[1:]
    weak = Path(OUT, "boxes.npy").read_bytes()
    assert shown("--threshold=1", '--class_thresholds="traffic_light, RED: 0.2",') == names[2:]
    assert Path(OUT, "boxes.npy").read_bytes() == weak
    run = json.loads((OUT / "run.json").read_text())
    assert (run["threshold"], run["class_thresholds"]) == (1, {names[2]: 0.2})


def test_python_runs_a_loaded_detector_and_a_user_s_own_adapter(detect, detector, video):
    """The adapter halves the scores of `vanilla`, and counts frames in a state of its own."""
    vanilla = trust_jax.make_adapter("vanilla")

    def step(state, frame):
        inner, found = vanilla.step(state["inner"], frame)
        return {"inner": inner, "count": state["count"] + 1}, found._replace(
            scores=found.scores / 2
        )

    mine = trust_jax.Adapter(lambda spec: {"inner": vanilla.init(spec), "count": 0}, step)
    assert trust_jax.detect(video, detector, OUT, method=mine, max_frames=5) == {OUT: 5}
    assert trust_jax.detect(video, detector, OUT, method=mine, resume=True) == {OUT: 12}
    detect("--method=vanilla", out="whole")
    halved, whole = (BoxTable.from_folder(folder).score for folder in (OUT, "whole"))
    np.testing.assert_array_equal(halved, whole / 2)
    with pytest.raises(InputError, match="no trace"):
        trust_jax.detect(video, detector, "other", method=mine, offline=True)
    with pytest.raises(InputError, match="threshold"):
        trust_jax.detect(video, detector, "other", threshold=50)


def test_a_lower_threshold_gives_ids_to_the_tracks_that_it_shows(detect):
    for out, flags, shown in ("usual", [], 2), ("low", ["--threshold=0.2"], 3):
        detect(*flags, out=out)
        ids = [box["track_id"] for box in read_lines(Path(out))[-1]["detections"]]
        assert sorted(ids) == list(range(shown))


def test_the_summary_counts_tracks_and_changes(detect):
    detect("--noexposure")
    summary = json.loads((OUT / "summary.json").read_text())
    assert summary["per_class"]["red"] == {"tracks": 1, "first_time": 0, "last_time": 1.1}
    assert summary["tracks"] == 2 and summary["per_class"]["blue"]["first_time"] >= 0.6
    assert summary["changes"]["before"]["flicker"] == 1  # The blue square comes.


def test_a_large_vocabulary_goes_through_record_detect_resume_and_export(cli, detect, detector):
    names = tuple(f"thing {index}" for index in range(1203))
    Path("classes.txt").write_text("\r\n".join(names), encoding="utf-8-sig")
    three = detector.infer
    detector.spec = dataclasses.replace(SPEC, class_names=names)
    detector.infer = lambda prepared: three(prepared)._replace(
        class_probs=np.eye(3, 1203, 1200, np.float32),
        class_embeddings=np.zeros((1203, 4), np.float32),
    )
    flags = "--classes_file=classes.txt", "--noexposure", "--tile_size=64"
    assert cli("record", "vidéo 1.mp4", "--out=r.npz", "--model=squares", *flags)[0] == 0
    assert (detector.classes, detector.origin.tile_size) == (names, 64)

    flags = "--method=vanilla", "--class_thresholds=thing 1201:0.1"
    detect(*flags, "--max_frames=5", inputs=["r.npz"])
    detect(*flags, "--resume", inputs=["r.npz"])
    assert {box["label"] for box in read_lines(OUT)[11]["detections"]} == set(names[1200:])
    assert json.loads((OUT / "run.json").read_text())["tile_size"] == 64
    assert cli("export", OUT, "--format=coco", "--out=coco.json")[0] == 0
    exported = json.loads(Path("coco.json").read_text())
    assert {box["category_id"] for box in exported} == {1201, 1202, 1203}
    assert len(detect("--classes=a", inputs=["r.npz"], out="other", status=1)) < 300


def test_results_among_the_frames_add_no_frame(detect):
    Path("frames").mkdir()
    for index, image in enumerate(squares(3)):
        PIL.Image.fromarray(image).save(f"frames/{index}.png")
    detect("--max_frames=2", inputs=["frames"], out="frames")
    detect("--resume", inputs=["frames"], out="frames")
    assert len(read_lines(Path("frames"))) == len(list(read_video("frames"))) == 3
