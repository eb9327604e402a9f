import shutil

import numpy as np
import pytest

from tests.data.miniature_shift import SEQUENCES, write_shift
from trust_jax.data.shift import CLASS_NAMES, find_shift, read_shift
from trust_jax.errors import InputError


@pytest.mark.parametrize(
    ("form", "stride"),
    [
        ("img.tar", 1),
        ("img", 1),
        ("img.zip", 10),
        ("img.hdf5", 1),
        ("img_decompressed.tar", 1),
        ("img_decompressed.zip", 1),
        ("img_decompressed.hdf5", 1),
    ],
)
def test_in_every_form_the_labels_fit_the_images(tmp_path, form, stride):
    sequences = read_shift(write_shift(tmp_path, form, stride))
    assert list(sequences) == list(SEQUENCES)
    for name, (labels, open_sequence) in sequences.items():
        length, timeofday, *_ = SEQUENCES[name]
        times, images = zip(*open_sequence().frames, strict=True)
        np.testing.assert_allclose(times, np.arange(length) * stride / 10)
        assert (labels.class_names, labels.tags["timeofday"][0]) == (CLASS_NAMES, timeofday)
        assert len(labels.box) == length
        for frame, box in zip(labels.frame, labels.box.tolist(), strict=True):
            y, x = np.nonzero(images[frame][..., 0] > 125)
            assert box == [x.min(), y.min(), x.max() + 1, y.max() + 1]


def test_the_split_is_found_from_any_folder_above_it(tmp_path):
    folder = write_shift(tmp_path)
    assert {find_shift(start) for start in (folder, *folder.parents[:5])} == {folder}
    assert find_shift(tmp_path / "staging") is None


@pytest.mark.parametrize("form", ["img.tar", "img.zip", "img.hdf5"])
def test_an_unfinished_download_is_refused(tmp_path, form):
    store = write_shift(tmp_path, form) / form
    store.write_bytes(store.read_bytes()[:3000])
    with pytest.raises(InputError, match="Is the download complete"):
        read_shift(store.parent)
    store.unlink()
    with pytest.raises(InputError, match="none of SHIFT's images"):
        read_shift(store.parent)


def test_the_real_sample_reads_alike_from_zip_and_hdf5(shared, tmp_path):
    real = shared / "formats/shift/discrete/images/val/front"
    for name in ("det_2d.json", "img.hdf5"):
        shutil.copy(real / name, tmp_path)
    shutil.copy(shared / "formats/shift/seq/discrete_val_seq.csv", tmp_path / "seq.csv")
    zipped, packed = (read_shift(folder)["007b-4e72"] for folder in (real, tmp_path))
    ((time, image),) = zipped.open().frames
    assert (time, image.shape) == (10, (800, 1280, 3))
    assert np.array_equal(image, next(packed.open().frames)[1])
    assert packed.labels.frame.tolist() == [0, 0]
    assert packed.labels.box[0].tolist() == [609, 394, 624, 445]
