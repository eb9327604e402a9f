import numpy as np
import PIL.Image
import pytest

from tests.segmentation.helpers import labels, picture, save, write_folders
from trust_jax.data.masks import LabelScheme, fit_scheme, list_dataset, list_samples, read_mask
from trust_jax.errors import InputError

SCHEME = LabelScheme(5)
CITY, CITY_LABELS = "val/bonn/bonn_000000_000019_leftImg8bit", "gtFine/val/bonn/bonn_000000_000019"


@pytest.mark.parametrize(
    ("name", "image", "label"),
    [
        ("cityscapes", f"leftImg8bit/{CITY}", f"{CITY_LABELS}_gtFine"),
        (
            "cityscapes_fog",
            f"leftImg8bit_foggyDBF/{CITY}_foggy_beta_0.005",
            f"{CITY_LABELS}_gtFine",
        ),
        (
            "cityscapes_rain",
            f"leftImg8bit_rain/{CITY}_rain_alpha_0.01_beta_0.005_dropsize_0.01_pattern_12",
            f"{CITY_LABELS}_gtFine",
        ),
        (
            "acdc_snow",
            "rgb_anon/snow/train/GOPR0122/GOPR0122_frame_000176_rgb_anon",
            "gt/snow/train/GOPR0122/GOPR0122_frame_000176_gt",
        ),
    ],
)
def test_data_sets_are_read_as_downloaded(tmp_path, name, image, label):
    save(picture(0)[:1, :6], tmp_path / f"{image}.png")
    save(np.uint8([[7, 8, 26, 33, 0, 9]]), tmp_path / f"{label}_labelIds.png")
    save(picture(1)[:1, :6], tmp_path / f"{label}_color.png")
    (sample,) = list_dataset(name, tmp_path)
    assert sample.name == "/".join(image.split("/")[-2:])
    assert sample.read(LabelScheme(19))[1].tolist() == [[0, 1, 13, 18, 255, 255]]
    with pytest.raises(InputError, match="19 classes, but the model has 5"):
        sample.read(SCHEME)


def test_folders_pair_by_stem_and_keep_names_apart(tmp_path):
    images, label_folder = write_folders(tmp_path, 11)
    save(picture(0), images / "2.jpg")
    (label_folder / "1.png").unlink()
    samples = list_samples(images, label_folder)
    assert [sample.name for sample in samples][:5] == ["0", "1", "2.jpg", "2.png", "3"]
    assert samples[1].labels is None
    assert samples[-1].labels == label_folder / "10.png"


def test_names_that_would_collide_are_refused(tmp_path):
    for name in ("a.jpg", "a.png", "a.jpg.png"):
        save(picture(0), tmp_path / name)
    with pytest.raises(InputError, match=r"both be named a\.jpg"):
        list_samples(tmp_path)


def test_labels_beside_their_pictures_are_not_segmented(tmp_path):
    image, label = save(picture(0), tmp_path / "a.jpg"), save(labels(0), tmp_path / "a.png")
    assert list_samples(tmp_path, tmp_path) == [("a", image, label)]


def test_only_pictures_that_are_skipped_are_mentioned(tmp_path, caplog):
    save(picture(0), tmp_path / "a.jpg")
    for name in ("b.HEIC", "._b.HEIC", "._a.jpg", "Thumbs.db", "notes.txt"):
        (tmp_path / name).touch()
    assert len(list_samples(tmp_path)) == 1
    assert caplog.messages == [
        f"Skipping 1 image(s) of an unread format, like {tmp_path / 'b.HEIC'}."
    ]


def test_a_folder_of_folders_is_not_guessed_at(tmp_path):
    write_folders(tmp_path, 1)
    with pytest.raises(InputError, match="holds no images"):
        list_samples(tmp_path)


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "RGBA", "I;16"])
def test_labels_read_the_same_however_they_were_saved(tmp_path, mode):
    saved = PIL.Image.fromarray(labels(0)).convert(mode)
    if mode == "P":
        saved.putpalette(np.random.default_rng(0).bytes(768))
    saved.save(tmp_path / "a.png")
    np.testing.assert_array_equal(read_mask(tmp_path / "a.png", SCHEME, (30, 54)), labels(0))


@pytest.mark.parametrize(
    ("greys", "is_ambiguous"),
    [((4, 2), True), ((0, 1), False), ((0, 255), False), ((0, 60), False)],
)
def test_a_palette_of_greys_is_refused_if_its_levels_could_be_the_ids(
    tmp_path, greys, is_ambiguous
):
    saved = PIL.Image.fromarray(np.uint8([[0, 1]]))
    saved.putpalette(np.repeat(np.uint8(greys), 3).tobytes())
    saved.save(path := tmp_path / "a.png")
    if is_ambiguous:
        with pytest.raises(InputError, match="palette of greys"):
            read_mask(path, SCHEME, (1, 2))
    else:
        assert read_mask(path, SCHEME, (1, 2)).tolist() == [[0, 1]]


@pytest.mark.parametrize(
    ("scheme", "expected"),
    [
        (LabelScheme(2, void_id=2), [0, 1, 255, 255]),
        (LabelScheme(2, zero_is_void=True), [255, 0, 1, 255]),
    ],
)
def test_void_follows_the_model(tmp_path, scheme, expected):
    path = save(np.uint8([[0, 1, 2, 255]]), tmp_path / "a.png")
    assert read_mask(path, scheme, (1, 4)).tolist() == [expected]


@pytest.mark.parametrize(
    ("content", "message"),
    [(labels(0) | 8, "holds the id"), (picture(0), "colours"), (labels(0)[1:], "is 54x29")],
)
def test_labels_that_do_not_fit_are_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_mask(save(content, tmp_path / "a.png"), SCHEME, (30, 54))


def read_set(tmp_path, classes, *rows, dtype=np.uint8):
    files = [save(np.array([row], dtype), tmp_path / f"{n}.png") for n, row in enumerate(rows)]
    scheme = fit_scheme(LabelScheme(classes), files)
    return [read_mask(file, scheme, (1, 2))[0].tolist() for file in files]


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, bool])
def test_white_is_the_foreground_of_black_and_white_masks(tmp_path, dtype):
    white = True if dtype is bool else np.iinfo(dtype).max
    found = read_set(tmp_path, 2, [0, 0], [0, white], [white, white], dtype=dtype)
    assert found == [[0, 0], [0, 1], [1, 1]]


def test_white_stays_void_beside_class_ids(tmp_path):
    assert read_set(tmp_path, 2, [0, 255], [1, 255]) == [[0, 255], [1, 255]]
    assert read_set(tmp_path, 3, [0, 255], [1, 2]) == [[0, 255], [1, 2]]


def test_white_that_could_be_either_is_refused(tmp_path):
    with pytest.raises(InputError, match="void or the foreground"):
        read_set(tmp_path, 2, [0, 255], [0, 1])
    with pytest.raises(InputError, match="the model has 3 classes"):
        read_set(tmp_path, 3, [0, 255])
