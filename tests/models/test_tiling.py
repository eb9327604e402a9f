import jax
import jax.numpy as jnp
import numpy as np
import PIL.Image
import pytest

from experiments.reference_detector import ReferenceDetector
from tests.models.helpers import assert_same_answer
from trust_jax.errors import InputError
from trust_jax.models.detector import Detector, load_detector
from trust_jax.models.preprocessing import FitSides, Preprocessor
from trust_jax.models.queries import QueryOutputs
from trust_jax.models.tiling import cut_tiles
from trust_jax.types import SATURATING, DetectorSpec, Origin

SHADES = 12


def preprocessor(target_shape=None):
    return Preprocessor(target_shape, PIL.Image.Resampling.NEAREST, (1, 1, 1), (0, 0, 0))


@jax.tree_util.register_static
class ShadeFinder:
    """A network whose query q finds the pixels of value q + 1, if it sees at least 12."""

    spec = DetectorSpec(("patch",), SHADES, 1, SATURATING)

    def __init__(self):
        self.traces = 0

    def __call__(self, image, pad_size):
        self.traces += 1
        shades = jnp.arange(1.0, SHADES + 1)
        masks = image[..., 0] == shades[:, None, None]
        across, down = masks.any(1), masks.any(2)
        starts = jnp.stack([along.argmax(1) / along.shape[1] for along in (across, down)], 1)
        sizes = jnp.stack([along.mean(1) for along in (across, down)], 1)
        scores = jnp.where(masks.sum((1, 2)) >= 12, 0.9, 0)
        boxes = jnp.hstack([starts, starts + sizes])
        return QueryOutputs(
            boxes, scores, jnp.zeros((SHADES, 1)), shades[:, None], jnp.ones((1, 1))
        )


def find(patches, shape, tile_size):
    """Paints the patches, and returns the shade, box and score of each row that is not padding."""
    image = np.zeros((*shape, 3), np.uint8)
    for shade, (x0, y0, x1, y1) in enumerate(patches, start=1):
        image[y0:y1, x0:x1] = shade
    network = ShadeFinder()
    outputs = Detector(network, preprocessor(FitSides(40, 80)), Origin(tile_size=tile_size or 0))(
        image
    )
    assert network.traces <= 2, "once for the picture, and once for all the tiles"
    rows = [row for row in np.argsort(outputs.features[:, 0]) if outputs.scores[row] > 0]
    return [np.asarray(field)[rows] for field in (outputs.features, outputs.boxes, outputs.scores)]


def test_each_small_object_is_found_once_and_whole_wherever_the_edges_fall():
    rng = np.random.default_rng(0)
    corners = [(16 * index + rng.integers(8), rng.integers(143)) for index in range(SHADES - 2)]
    patches = [(x, y, x + 7, y + 7) for x, y in corners] + [(0, 0, 6, 6), (227, 145, 233, 151)]
    assert not len(find(patches, (151, 233), None)[0])

    shades, boxes, scores = find(patches, (151, 233), 40)
    assert shades.ravel().tolist() == list(range(1, SHADES + 1))
    np.testing.assert_allclose(boxes, patches, atol=1e-3)
    np.testing.assert_allclose(scores, 0.9)


def test_a_large_object_is_not_reported_in_pieces_and_hides_no_small_one():
    patches = [(20, 20, 200, 140), (101, 61, 108, 68)]
    shades, boxes, _ = find(patches, (160, 240), 40)
    assert shades.ravel().tolist() == [1, 2]
    np.testing.assert_allclose(boxes, patches, atol=1e-3)


def test_an_object_seen_only_in_pieces_is_kept_at_a_lower_score():
    _, boxes, scores = find([(10, 3, 60, 4)], (160, 240), 40)
    np.testing.assert_allclose([*boxes.min(0)[:2], *boxes.max(0)[2:]], [10, 3, 60, 4], atol=1e-3)
    np.testing.assert_allclose(scores, 0.45)


def test_tiles_cover_any_image_and_overlap():
    rng = np.random.default_rng(0)
    for height, width, side in [(1, 90, 32), (33, 32, 32), *rng.integers(32, 300, (50, 3))]:
        image = rng.integers(0, 256, (height, width, 3), np.uint8)
        tiles = cut_tiles(image, side, preprocessor())
        assert (tiles is None) == (max(height, width) <= side)
        if tiles is not None:
            windows = (tiles.windows * [width, height, width, height]).round().astype(int)
            for pixels, (x0, y0, x1, y1) in zip(tiles.pixels, windows, strict=True):
                np.testing.assert_array_equal(pixels, image[y0:y1, x0:x1])
            for axis, length in enumerate([width, height]):
                starts, ends = np.unique(windows[:, axis]), np.unique(windows[:, axis + 2])
                assert (starts[0], ends[-1]) == (0, length)
                assert (ends[:-1] - starts[1:] >= side // 4).all()


@pytest.mark.parametrize(
    ("size", "scores", "limit"),
    [(32, 1, "512 tiles of 32x32"), (2048, 1, "128 tiles of"), (32, 900 * 16_384, "36 tiles")],
)
def test_too_many_tiles_are_refused(size, scores, limit):
    image = np.zeros((1440, 1440, 3), np.uint8)
    with pytest.raises(InputError, match=f"into 3,600 tiles, but the limit is {limit}"):
        cut_tiles(image, 32, preprocessor(FitSides(size, size)), scores)


def test_an_image_within_one_tile_gives_the_untiled_answer(checkpoint, image):
    folder = checkpoint("small-detr")
    expected = ReferenceDetector(folder, ["car"])(image)
    assert_same_answer(load_detector(folder, ["car"], tile_size=117)(image), expected)


def test_every_row_is_one_of_transformers_on_the_picture_or_a_tile(checkpoint, image):
    folder, classes = checkpoint("small"), ["car", "traffic light"]
    reference = ReferenceDetector(folder, classes)
    views = [reference(view) for view in (image, image[:, :77], image[:, 40:])]
    views[2].boxes[:, ::2] += 40
    boxes, scores, probs, features, *_ = map(np.concatenate, zip(*views, strict=True))
    outputs = jax.device_get(load_detector(folder, classes, tile_size=77)(image, 2**24 + 0.25))
    assert (outputs.time, outputs.time_remainder) == (2**24, 0.25)

    rows = abs(outputs.features[:, None] - features).max(-1).argmin(1)
    assert len(set(rows)) == 20 and set(rows // 20) == {0, 1, 2}
    weights = np.where(outputs.scores < 0.75 * scores[rows], 0.5, 1)
    kept = boxes[rows], weights * scores[rows], probs[rows], features[rows]
    assert_same_answer(outputs, type(views[0])(*kept, *views[0][4:]))
