"""What a detection network outputs, and merging several passes into as many rows as one has."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from trust_jax.detection import boxes
from trust_jax.filters.assignment import UNMATCHED, group_greedily, take

_SAME_ACROSS_PROMPTS = 0.7  # An IoU, as in the methods' own NMS.
_SAME_ACROSS_TILES = 0.5  # Lower, because boxes drawn at different scales agree less.
_EDGE_MARGIN = 0.02  # Of a tile's side. A box that ends this near an edge is cut by it.
_CUT_WEIGHT = 0.5
_PIECE_SHARE = 0.7  # A cut box that lies this far inside a better one is a piece of it.
_WHOLE_IMAGE_BONUS = 1.05  # Where it is about as sure as a tile, its box is the better one.


class QueryOutputs(NamedTuple):
    """One row per query. Boxes are x0, y0, x1, y1, as shares of the image."""

    boxes: Float[Array, "queries 4"]
    scores: Float[Array, " queries"]
    class_logits: Float[Array, "queries classes"]
    features: Float[Array, "queries dim"]
    class_embeddings: Float[Array, "classes dim"]


def merge_prompts(answers: QueryOutputs, class_slots: Int[Array, " classes"]) -> QueryOutputs:
    """Merges answers about one image and different classes into one row for each object.

    An object keeps its best row's box, score and features. Each class gets the best logit that
    its own prompt gave any of the object's rows, or minus infinity if that prompt has none.

    Args:
        answers: Stacked along a leading axis.
        class_slots: Where each class is among the prompts' classes, laid end to end.
    """
    prompts, queries = answers.scores.shape
    rows = _end_to_end(answers)
    leaders, group_of = group_greedily(
        rows.scores,
        lambda leader, _: boxes.iou(rows.boxes[leader], rows.boxes) > _SAME_ACROSS_PROMPTS,
        queries,
    )
    best_in_group = functools.partial(jax.ops.segment_max, num_segments=queries)
    best_logits = jax.vmap(best_in_group, out_axes=1)(
        answers.class_logits, group_of.reshape(prompts, queries)
    )
    logits = best_logits.reshape(queries, -1)[:, class_slots]
    kept = _keep(rows, leaders, rows.class_embeddings[class_slots])
    return kept._replace(class_logits=jnp.where(leaders[:, None] == UNMATCHED, 0, logits))


def merge_tiles(
    whole: QueryOutputs, tiles: QueryOutputs, windows: Float[Array, "tiles 4"]
) -> QueryOutputs:
    """Merges the answers about an image and about its tiles, keeping each object's best row.

    Rows of one view never suppress each other, since the network has told those apart itself. A
    box that a tile's edge cuts loses score, and gives way to any better box that it is a piece of.

    Args:
        whole: The image's. Its class embeddings are kept.
        tiles: Stacked along a leading axis.
        windows: Each tile's x0, y0, x1, y1, as shares of the image.
    """
    queries = len(whole.scores)
    views = jax.tree.map(lambda first, rest: jnp.concatenate([first[None], rest]), whole, tiles)
    windows = jnp.concatenate([jnp.array([[0, 0, 1, 1]], windows.dtype), windows])[:, None]
    is_cut = _is_cut(views.boxes, windows)
    views = views._replace(
        boxes=views.boxes * jnp.tile(boxes.sizes(windows), 2) + jnp.tile(windows[..., :2], 2),
        scores=jnp.where(is_cut, _CUT_WEIGHT * views.scores, views.scores),
    )
    rows, view = _end_to_end(views), jnp.arange(is_cut.size) // queries

    def shows_the_same(leader: Int[Array, ""], _: Array) -> Bool[Array, " rows"]:
        box = rows.boxes[leader]
        inside = boxes.share_inside(rows.boxes - jnp.tile(box[:2], 2), boxes.sizes(box))
        is_piece = is_cut.ravel() & (inside > _PIECE_SHARE)
        is_copy = boxes.iou(box, rows.boxes) > _SAME_ACROSS_TILES
        return (view != view[leader]) & (is_piece | is_copy)

    priority = jnp.where(view == 0, _WHOLE_IMAGE_BONUS * rows.scores, rows.scores)
    leaders, _ = group_greedily(priority, shows_the_same, queries)
    return _keep(rows, leaders, whole.class_embeddings)


def _is_cut(
    in_window: Float[Array, "views queries 4"], windows: Float[Array, "views 1 4"]
) -> Bool[Array, "views queries"]:
    """Whether each box reaches an edge of its window that is not an edge of the image."""

    def gaps(corners: Array) -> Array:
        return jnp.concatenate([corners[..., :2], 1 - corners[..., 2:]], axis=-1)

    return ((gaps(in_window) < _EDGE_MARGIN) & (gaps(windows) > 0)).any(axis=-1)


def _end_to_end(stacked: QueryOutputs) -> QueryOutputs:
    return jax.tree.map(lambda field: field.reshape(-1, *field.shape[2:]), stacked)


def _keep(
    rows: QueryOutputs, leaders: Int[Array, " queries"], embeddings: Float[Array, "classes dim"]
) -> QueryOutputs:
    """Takes the leaders' rows. Any place left over is padding."""
    return QueryOutputs(
        boxes=take(rows.boxes, leaders),
        scores=take(rows.scores, leaders),
        class_logits=take(rows.class_logits, leaders),
        features=take(rows.features, leaders),
        class_embeddings=embeddings,
    )
