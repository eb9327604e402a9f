import numpy as np

from experiments.pixels import live, weather
from tests.pixels.scenes import detector, draw, zigzag
from trust_jax.runs.results import BoxTable


def test_a_frame_is_on_screen_from_when_the_next_is_taken():
    frame = np.array([0, 1, 1, 2])
    found = BoxTable(("car",), 3, frame, np.zeros((4, 4)), np.arange(4.0), 0 * frame, frame)
    seen = live.on_screen(found, taken=np.array([0, 3, 5]), frames=7)
    assert list(zip(seen.frame, seen.score, strict=True)) == [
        (3, 0),
        (4, 0),
        (5, 1),
        (5, 2),
        (6, 1),
        (6, 2),
    ]


def test_weather_rows_come_back_through_the_command():
    def rows(image):
        boxes, scores, _ = detector(image)
        return np.column_stack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2], scores, [2]])

    images = [draw([box]) for box in zigzag(11)]
    found = weather.detect(images, rows, method="vanilla")
    np.testing.assert_allclose(found, [rows(image) for image in images], rtol=1e-6)
