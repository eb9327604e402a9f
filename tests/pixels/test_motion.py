import jax
import numpy as np
import pytest
from scipy import ndimage

from tests.pixels.scenes import HEIGHT, WIDTH, draw, grey, street, texture
from trust_jax import InputError, MotionMeter
from trust_jax.detection.plus import flow

SIZE = np.float32([WIDTH, HEIGHT])


def between(first, second):
    meter = MotionMeter()
    meter(first)
    return flow.sound(meter(second))


@pytest.mark.parametrize("seed", range(3))
def test_the_camera_is_found_with_its_zoom_and_roll_despite_a_moving_object(seed):
    rng = np.random.default_rng(seed)
    shift, (growth, turn) = rng.uniform(-3, 3, 2), rng.uniform(-0.03, 0.03, 2)
    matrix = np.array([[1 + growth, -turn], [turn, 1 + growth]])
    inverse, scene = np.linalg.inv(matrix), texture(seed)
    moved = ndimage.affine_transform(scene.T, inverse, -inverse @ shift, mode="reflect").T
    scene[40:80, 20:50] = moved[40:80, 28:58] = texture(9, 30, 40)

    camera = jax.jit(flow.of_camera)(between(grey(scene), grey(moved.clip(0))), SIZE)
    corners = np.float32([[0, WIDTH, 0, WIDTH], [0, 0, HEIGHT, HEIGHT]])
    expected = matrix @ corners + shift[:, None] - corners
    np.testing.assert_allclose(camera.at(corners), expected, atol=0.4)


def test_a_box_follows_its_own_pixels_in_any_light_and_at_any_resolution():
    before, after = draw([(40, 30, 80, 90)]), draw([(46, 27, 86, 87)])
    boxes = np.float32([[40, 30, 80, 90], [110, 30, 150, 90]])
    for second in (after, (0.7 * after).astype(np.uint8), after.repeat(2, 0).repeat(2, 1)):
        own = jax.jit(flow.of_boxes)(between(before, second), SIZE, boxes)
        np.testing.assert_allclose(own.change.T, [[6, -3, 0, 0], [0, 0, 0, 0]], atol=0.4)


def test_only_another_scene_is_a_cut():
    scene, rng = street(0), np.random.default_rng(0)
    noisy = [grey((scene + rng.normal(60, 30, scene.shape)).clip(0, 255)) for _ in range(2)]
    meter, static = MotionMeter(), rng.integers(255, size=(3, 480, 640, 3), dtype=np.uint8)
    assert [meter(grey(street(seed))).cut for seed in (0, 0, 1)] == [False, False, True]
    assert not any([meter(image).cut for image in static][1:])
    for pair in (noisy, (grey(scene), grey(0 * scene)), (grey(scene), grey(2.5 * scene))):
        assert not between(*pair).cut


def test_a_fast_object_against_the_sky_is_no_cut():
    images = np.full((2, HEIGHT, WIDTH, 3), 200, np.uint8)
    images[0, 50:65, 10:25] = images[1, 50:65, 90:105] = 0
    assert not between(*images).cut


def test_blank_images_and_malformed_flow_say_nothing():
    blank, good = np.zeros((HEIGHT, WIDTH, 3), np.uint8), between(draw([]), draw([]))
    box = np.float32([[40, 30, 80, 90]])
    assert flow.of_boxes(good, SIZE, box).quality > 0.99
    for motion in (between(blank, blank), flow.sound(good._replace(flow=good.flow * np.nan))):
        assert flow.of_boxes(motion, SIZE, box).quality == 0 == flow.camera_trust(motion)


@pytest.mark.parametrize("shape", [(1, 1), (3, 5000), (5000, 3), (33, 4000), (2160, 3840)])
def test_images_of_any_shape_are_measured(shape):
    image = np.random.default_rng(0).integers(255, size=(*shape, 3), dtype=np.uint8)
    assert np.abs(between(image, image).flow).max() < 0.01


def test_a_wrong_image_is_refused():
    with pytest.raises(InputError):
        MotionMeter()(np.zeros((8, 8, 3)))
