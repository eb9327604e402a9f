import json

import numpy as np
import pytest

from experiments.clips import read_labels
from trust_jax.data.formats.registry import read_label_set
from trust_jax.data.labels.table import Role
from trust_jax.errors import InputError

MOT = "1,7,11,21,30,40,1,1,1\n3,7,12.5,21,30,40,1,1,0.5\n"
KITTI = "{} {} {} 0 0 -1.1 10 20 40 60 1 1 1 0 0 0 0\n"


def read(tmp_path, content, name="labels.txt"):
    path = tmp_path / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return read_label_set(path)


def rows(videos):
    (labels,) = videos.values()
    columns = labels.frame, labels.label, labels.box, labels.role
    return [
        (frame, labels.class_names[label], *box, Role(role))
        for frame, label, box, role in zip(*(column.tolist() for column in columns), strict=True)
    ]


def coco(images=({"id": 5, "frame_id": 0},), **changes):
    annotation = {"id": 0, "image_id": 5, "category_id": 3, "bbox": [10, 20, 30, 40]} | changes
    return {"categories": [{"id": 3, "name": "car"}], "images": images, "annotations": [annotation]}


def scalabel(category="car", **attributes):
    box = {"x1": 10, "y1": 20, "x2": 39, "y2": 59}
    label = {"id": "a", "category": category, "box2d": box, "attributes": attributes}
    lane = {"id": "b", "category": "lane", "poly2d": []}
    return [
        {"name": "1.jpg", "videoName": "v", "frameIndex": 1, "labels": None},
        {"name": "0.jpg", "videoName": "v", "frameIndex": 0, "labels": [label, lane]},
    ]


@pytest.mark.parametrize(
    ("content", "name", "role"),
    [
        (coco(), "car", Role.OBJECT),
        (coco(iscrowd=1), "car", Role.REGION),
        (coco(ignore=True), "car", Role.REGION),
        (scalabel(), "car", Role.OBJECT),
        ({"frames": scalabel(Crowd=True)}, "car", Role.REGION),
        (scalabel("other person"), "pedestrian", Role.REGION),
        (scalabel("Other_Person "), "pedestrian", Role.REGION),
        ("1,1,11,21,30,40,1,-5.0,11.9,0.7", "pedestrian", Role.OBJECT),
        ("1,1,11,21,30,40,0,-1,-1,-1", "pedestrian", Role.UNSCORED),
        ("1,1,11,21,30,40,0,8,1", "pedestrian", Role.DISTRACTOR),
        ("1,1,11,21,30,40,0,3,1", "pedestrian", Role.UNSCORED),
        ("1,1,11,21,30,40,1,0,0,0", "pedestrian", Role.OBJECT),
        ("1,1,10,20,30,40,1,4,0,2", "car", Role.OBJECT),
        ("10,20,30,40,1,9,0,1,", "bus", Role.OBJECT),
        (KITTI.format(0, 0, "Car").replace("Car 0", "Car 1"), "car", Role.DISTRACTOR),
        (KITTI.format(0, 0, "Car"), "car", Role.OBJECT),
        (KITTI.format(0, 0, "Person"), "pedestrian", Role.DISTRACTOR),
    ],
)
def test_each_format_is_recognised_and_gives_the_same_box(tmp_path, content, name, role):
    assert rows(read(tmp_path, content)) == [(0, name, 10, 20, 40, 60, role)]


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + MOT.replace("\n", "\r\n"),
        MOT.replace(",", ";") + ";;;\n",
        MOT.replace(",", "\t"),
        MOT.replace(",", "  "),
        MOT.replace(",", ", ").replace("\n", ",\n\n"),
        "frame,id,left,top,width,height,conf,class,visibility\n" + MOT,
        "# A comment\n" + "".join(reversed(MOT.splitlines(keepends=True))),
    ],
)
def test_text_as_people_save_it(tmp_path, content):
    assert rows(read(tmp_path, content)) == rows(read(tmp_path, MOT))
    assert read_labels(tmp_path / "labels.txt").frames.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "labels no frames"),
        ("#N/A" + MOT[1:], "line 1, column 1"),
        (MOT.replace("12.5", "nan"), "line 2, column 3"),
        (MOT.replace("12.5", "12,5"), "columns"),
        (MOT.replace("30", "-30"), "line 1.*no valid size"),
        ("0" + MOT[1:], "counts from 1"),
        ("1e12" + MOT[1:], "over 10,000,000"),
        ("1,1,11,21,30,40,1,3,1", "class 3"),
        (KITTI.format(0, 0, "Boat"), "'Boat'"),
        ('{"images": [', "not valid JSON"),
        ({"images": []}, "'categories' is missing"),
        (coco(image_id=6), r"annotations\[0\]: image_id 6"),
        (coco(bbox=[1, 2, 3]), "not valid COCO"),
        (coco([{"id": 5, "frame_id": 0}, {"id": 6, "frame_id": 0}]), "video_id"),
        ("1,1,11,21,30,40,1,2,1", "class 2"),
        ("1,1,11,21,30,40,1,2,-1,-1", "class 2"),
        ("10,20,30,40,1,4,0", "not MOTChallenge's width"),
        ("0 11 21 30 40", "fractions of the image, not 40"),
        ("0 0.5 0.5 0.1 0.1 0.93", "ends in a score"),
        ("<annotations><track", "not valid XML"),
        ('<!DOCTYPE a [<!ENTITY b "c">]><annotations>&b;</annotations>', "XML entities"),
        ('<annotations><track label="a"/></annotations>', "not valid CVAT XML: 'id' is missing"),
        ("<annotations><meta><stop_frame>99999999999</stop_frame></meta></annotations>", "over 10"),
        (scalabel(None), "frame 0 of v: a class has no name"),
        (scalabel() * 2, "listed twice"),
        ([{"image_id": 1, "score": 1}], "any known format"),
    ],
)
def test_bad_files_are_refused_with_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


def test_first_frame_settles_the_numbering(tmp_path):
    path = tmp_path / "a.json"
    path.write_text(json.dumps(coco([{"id": 5, "frame_id": 1}, {"id": 6, "frame_id": 2}])))
    assert [rows(read_label_set(path, first))[0][0] for first in (0, 1)] == [1, 0]


def test_coco_images_without_frame_ids_follow_their_file_names(tmp_path):
    images = [{"id": 5, "file_name": "10.jpg"}, {"id": 6, "file_name": "9.jpg"}]
    assert rows(read(tmp_path, coco(images)))[0][0] == 1


def test_coco_videos_and_track_fields(tmp_path):
    images = [{"id": 5, "frame_id": 0, "video_id": 1}, {"id": 6, "frame_id": 0, "video_id": 2}]
    names = {"videos": [{"id": 1, "name": "a"}, {"id": 2, "name": "b"}]}
    for track in ({"track_id": 0}, {"instance_id": 4}, {"attributes": {"track_id": 4}}, {}):
        videos = read(tmp_path, coco(images, **track) | names)
        assert (len(videos["b"].box), videos["a"].has_tracks) == (0, bool(track))
    with pytest.raises(InputError, match="labels 2 videos"):
        read_labels(tmp_path / "labels.txt")
    assert len(read_labels(tmp_path / "labels.txt", "a").box) == 1


@pytest.mark.parametrize("videos", [[], [{"id": 1, "name": "video"}]])
def test_files_with_the_same_video_id_stay_apart(tmp_path, videos):
    for name, left in ("a", 1), ("b", 2):
        document = coco([{"id": 5, "frame_id": 0, "video_id": 1}], bbox=[left, 0, 9, 9])
        read(tmp_path, document | {"videos": videos}, f"{name}.json")
    assert {name: v.box[0, 0] for name, v in read_label_set(tmp_path).items()} == {"a": 1, "b": 2}


def test_two_files_for_one_video_are_refused(tmp_path):
    for name in "ab":
        images = [{"id": 5 + i, "frame_id": 0, "video_id": i} for i in range(2)]
        read(tmp_path, coco(images), f"{name}.json")
    with pytest.raises(InputError, match=r"a\.json and .*b\.json both label"):
        read_label_set(tmp_path)


def test_spellings_of_one_class_are_merged(tmp_path):
    document = {"config": {"categories": [{"name": "car"}]}, "frames": scalabel(" CAR")}
    assert read(tmp_path, document)["v"].class_names == ("car",)


def test_a_repeated_track_id_is_no_identity(tmp_path):
    (labels,) = read(tmp_path, MOT + MOT).values()
    assert not labels.has_tracks


def test_kitti_dont_care_covers_every_class(tmp_path):
    found = rows(read(tmp_path, KITTI.format(0, -1, "DontCare")))
    assert len({row[1] for row in found if row[-1] == Role.REGION}) == 5


def test_motchallenge_folders_and_cvat_class_names(tmp_path):
    read(tmp_path, MOT, "MOT17-02/gt/gt.txt")
    read(tmp_path, "1,1,11,21,30,40,0,6,1", "MOT20-01/gt/gt.txt")
    videos = read_label_set(tmp_path)
    assert list(videos) == ["MOT17-02", "MOT20-01"]
    assert videos["MOT20-01"].role.tolist() == [Role.DISTRACTOR]
    (tmp_path / "MOT17-02/gt/labels.txt").write_text("traffic light\ncar\n")
    assert rows(read_label_set(tmp_path / "MOT17-02"))[0][1] == "traffic light"


def test_seq_csv_fills_in_only_the_tags_that_frames_lack(tmp_path):
    (tmp_path / "seq.csv").write_text(
        "My sequences\nvideo,shift_type,start_weather_coarse\nv,clear_to_foggy,clear"
    )
    frames = scalabel()
    frames[0]["attributes"] = {"weather_coarse": "foggy"}
    tags = read(tmp_path, frames)["v"].tags
    assert tags["weather"].tolist() == ["clear", "foggy"]
    assert tags["shift_type"].tolist() == ["clear_to_foggy"] * 2


@pytest.mark.parametrize(
    ("own_format", "clip", "size"),
    [
        ("formats/kitti/0005.txt", "kitti-0005", (1242, 374)),
        ("mot15/ETH-Sunnyday/gt/gt.txt", "mot15-eth-sunnyday", (640, 480)),
    ],
)
def test_real_files_equal_their_coco_conversions(shared, own_format, clip, size):
    def table(path):
        found = rows(read_label_set(path))
        kept = (row for row in found if row[1] in ("car", "truck") or size[0] == 640)
        return np.array([(row[0], *row[2:6], row[6] == Role.OBJECT) for row in kept])

    found, expected = table(shared / own_format), table(shared / f"clips/{clip}/labels.json")
    found[:, 1:5] = found[:, 1:5].clip(0, size * 2)  # The conversions stop at the image's edge.
    if size[0] != 640:  # They also keep what KITTI's benchmark excuses.
        found, expected = found[:, :5], expected[:, :5]
    np.testing.assert_allclose(np.sort(found, axis=0), np.sort(expected, axis=0), atol=0.11)


def test_real_bdd100k_labels(shared):
    path = shared / "formats/bdd100k/track_sample_anns.json"
    labels = read_labels(path)
    raw = [label for frame in json.loads(path.read_text()) for label in frame["labels"]]
    assert labels.role.tolist() == [int(label["attributes"]["crowd"]) for label in raw]
    assert (len(labels.frames), labels.has_tracks, len(labels.class_names)) == (202, True, 8)


def test_a_scalabel_frame_index_of_0_is_not_replaced_by_another_index(tmp_path):
    frame = {"name": "a.jpg", "videoName": "a", "frameIndex": 0, "index": 7}
    (tmp_path / "labels.json").write_text(json.dumps([frame]))
    assert read_labels(tmp_path / "labels.json").frames.tolist() == [0]
