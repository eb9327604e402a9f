"""The reformulated operations against their textbook forms, at the shapes where they could slip."""

import types

import jax
import numpy as np
import pytest
import torch

from trust_jax.chunks import map_chunks
from trust_jax.models.grounding_dino.deformable import Pyramid, sample
from trust_jax.models.layers import Attention, crop_padding
from trust_jax.models.winograd import WinogradConv


@pytest.mark.parametrize("shape", [(1, 1, 3), (8, 12, 5), (45, 203, 128)])
def test_winograd_equals_direct_convolution(shape):
    rng = np.random.default_rng(0)
    x, bias = rng.standard_normal(shape, np.float32), rng.standard_normal(4, np.float32)
    kernel = rng.standard_normal((4, shape[-1], 3, 3), np.float32) / (9 * shape[-1]) ** 0.5
    expected = torch.conv2d(*map(torch.tensor, (x.transpose(2, 0, 1), kernel, bias)), padding=1)
    with jax.default_matmul_precision("highest"):
        actual = jax.jit(lambda conv, x: conv(x))(WinogradConv(kernel, bias), x)
    np.testing.assert_allclose(actual, expected.permute(1, 2, 0), atol=1e-4)


def test_deformable_sampling_equals_grid_sample_inside_and_outside_the_image():
    rng = np.random.default_rng(0)
    pyramid = Pyramid(((5, 7), (1, 4), (1, 1)))
    values = rng.standard_normal((sum(pyramid.cells), 2, 8), np.float32)
    locations = rng.uniform(-0.7, 1.7, (50, 2, 3, 4, 2)).astype(np.float32)
    locations[:4, 0] = np.array([0, 1, 1e12, -1e12])[:, None, None, None]
    weights = rng.random((50, 2, 3, 4), np.float32)

    expected = 0
    levels = torch.tensor(values).split(pyramid.cells)
    for level, shape in enumerate(pyramid.shapes):
        grid = torch.tensor(2 * locations[:, :, level] - 1).transpose(0, 1)
        maps = levels[level].permute(1, 2, 0).reshape(2, 8, *shape)
        samples = torch.nn.functional.grid_sample(maps, grid, align_corners=False)
        expected += np.einsum("hdqp,qhp->qhd", samples.numpy(), weights[:, :, level])
    actual = jax.jit(sample, static_argnums=1)(values, pyramid, locations, weights)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("rows", [1, 4, 5, 12, 13])
def test_chunks_cover_every_row(rows):
    a, b = np.random.default_rng(rows).integers(0, 99, (2, rows, 3))
    actual = map_chunks(lambda a, b: (a * b).sum(-1), a, b, chunk_size=4)
    np.testing.assert_array_equal(actual, (a * b).sum(-1))


def test_padding_is_cropped_where_torch_would_mask_it():
    for side, extra, stride in np.random.default_rng(0).integers(1, [900, 400, 65], (500, 3)):
        cells, mask = -(-(side + extra) // stride), torch.arange(side + extra) < side
        expected = torch.nn.functional.interpolate(mask[None, None, :, None].float(), (cells, 1))
        cropped = crop_padding(np.zeros((cells, 1)), np.zeros((side, 1)), (side + extra, 1))
        assert len(cropped) == expected.sum()


def test_attention_over_many_tokens_equals_torch():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((1100, 10), np.float32)
    unchanged = dict.fromkeys(("query", "key", "value", "output"), lambda tokens: tokens)
    weights = types.SimpleNamespace(heads=5, **unchanged)
    heads = torch.tensor(x).reshape(1100, 5, 2).transpose(0, 1)
    expected = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)
    actual = jax.jit(lambda x: Attention.__call__(weights, x, x, x))(x)
    np.testing.assert_allclose(actual, expected.transpose(0, 1).reshape(x.shape), atol=1e-5)
