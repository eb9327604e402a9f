"""Textured scenes whose true motion is known, and a detector that reads their pixels."""

import numpy as np
from scipy import ndimage

WIDTH, HEIGHT = 160, 120
CLASSES = ["red", "green"]


def texture(seed, width=WIDTH, height=HEIGHT):
    """Grey levels from 0 to 100, with both fine detail and a layout."""
    noise = np.random.default_rng(seed).normal(size=(2, height, width))
    mixed = ndimage.gaussian_filter(noise[0], 1.5) + 5 * ndimage.gaussian_filter(noise[1], 6)
    return 100 * (mixed - mixed.min()) / np.ptp(mixed)


def street(seed):
    """Grainy rectangles of many sizes. Unlike smooth textures, no flow turns one into another."""
    rng, levels = np.random.default_rng(seed), np.zeros((HEIGHT, WIDTH))
    for side in np.geomspace(80, 3, 300):
        (x, y), (width, height) = rng.integers(0, (WIDTH, HEIGHT)), rng.integers(1, side, 2)
        levels[y : y + height, x : x + width] = rng.uniform(0, 60)
    return levels + 40 * rng.random(levels.shape)


def grey(levels):
    return np.repeat(levels[..., None], 3, axis=-1).round().astype(np.uint8)


def draw(boxes, background=0):
    """Box i is a patch that is bright in channel i. Later ones hide earlier ones."""
    image = grey(street(background))
    for channel, box in enumerate(boxes):
        if box is not None:
            x0, y0, x1, y1 = box
            patch = grey(texture(50 + channel, x1 - x0, y1 - y0))
            patch[..., channel] += 150
            left = max(x0, 0)
            image[y0:y1, left : max(x1, 0)] = patch[:, left - x0 : max(WIDTH - x0, 0)]
    return image


def zigzag(frames):
    """A box that turns back every seven frames, which no constant velocity follows."""
    lefts = 20 + 5 * np.abs((np.arange(frames) + 7) % 14 - 7)
    return [(x, 40, x + 30, 80) for x in lefts.tolist()]


def detector(image):
    found = [np.nonzero(image[..., channel] > 140) for channel in (0, 1)]
    labels = [channel for channel in (0, 1) if len(found[channel][0]) > 600]
    boxes = [[x.min(), y.min(), x.max() + 1, y.max() + 1] for y, x in (found[i] for i in labels)]
    return np.reshape(boxes, (-1, 4)), np.full(len(labels), 0.98), np.array(labels, int)
