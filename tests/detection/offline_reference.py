"""The offline pass of docs/methods.md in plain NumPy, on what `plus_reference.follow` yields.

It takes the whole video at once, so it stands for one block of frames. A track is a dictionary from
frame to box. Only constants are imported.
"""

import itertools
from types import SimpleNamespace

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import expit, logit

from tests.detection import plus_reference as causal
from tests.detection.plus_reference import MODELS, coordinates, corners, iou, shared_area, unit
from trust_jax.detection.frames import NOMINAL_INTERVAL
from trust_jax.detection.offline import link_model as K
from trust_jax.detection.offline import linking as L
from trust_jax.detection.offline import rescoring as R
from trust_jax.filters import multiple_model as M


def pieces_of(tracks):
    """Step 1: cuts at every miss, and where an overlapping track vanishes or appears."""

    def meets_change(track, t, neighbour):
        changing = (other for other in tracks if t in other and neighbour not in other)
        return any(iou(other[t].box, track[t].box) > L._CUT_IOU for other in changing)

    pieces = []
    for track in tracks:
        for t in sorted(track):
            if t - 1 not in track or meets_change(track, t - 1, t) or meets_change(track, t, t - 1):
                pieces.append(SimpleNamespace(track=track, boxes={}, first=t))
            pieces[-1].boxes[t], pieces[-1].last = track[t], t
    return pieces


def beliefs(tracks, order, dt):
    """Filters over the frames in `order`. Returns the belief after each box, by the box's `id`."""
    found, filters, sums, pooled, pooled_weight = {}, {}, {}, np.zeros((4, 4)), 1e-10
    for t in order:
        pooled, pooled_weight = pooled * np.exp(-dt), pooled_weight * np.exp(-dt)
        for n, each in filters.items():
            each.advance(dt)
            each.forget(dt)
            sums[n] *= np.exp(-dt / K._MEAN_SECONDS)
        seen = {n: track[t] for n, track in enumerate(tracks) if t in track}
        for n, box in seen.items():
            if n in filters:
                usual = sums[n][1] / sums[n][2]
                pooled += box.score**2 * filters[n].measure(box.steady, box.score, usual)
                pooled_weight += box.score**2
            else:
                filters[n], sums[n] = causal.Filters(box.steady), np.zeros(3)
            sums[n] += [logit(box.score), box.score, 1]
        for n, box in seen.items():
            z, velocity, error = filters[n].belief(pooled / pooled_weight)
            so_far = [frame for frame in tracks[n] if order.index(frame) <= order.index(t)]
            by_filter = SimpleNamespace(z=z, v=order.step * velocity, E=error, u=len(so_far) ** -2)
            by_filter.logit, by_filter.hits = sums[n][0] / sums[n][2], len(so_far)
            found[id(box)] = by_filter, line_through(tracks[n], so_far, t, dt)
    return found


def line_through(track, frames, now, dt):
    """Ridge regression of the boxes in `frames` on time."""
    times = dt * (np.array(frames) - now)
    z = np.array([coordinates(track[t].steady) for t in frames])
    weights = np.array([track[t].score ** 3 for t in frames]) * np.exp(-abs(times) / 0.4)
    weights /= weights.sum()
    X = np.c_[np.ones_like(times), times]
    position, velocity = line = np.linalg.solve(
        X.T * weights @ X + np.diag([0, 0.004]), X.T * weights @ z
    )
    error = weights @ ((z - X @ line) / unit(position)) ** 2
    newness = 0.004 / (weights @ (times - weights @ times) ** 2 + 0.004)
    return SimpleNamespace(z=position, v=velocity, E=error, u=newness)


def link_gain(ends, starts, gap):
    """Step 2: the terms of the log odds in which each kind of forecast meets halfway."""
    model, terms, variances = L.FITTED.model, [], []
    for forecast, end, start in zip((model.filter, model.line), ends, starts, strict=True):
        damping = np.array(forecast.damping)[[0, 1, 1, 1]]
        size, travel = unit((end.z + start.z) / 2), gap / 2 / (1 + damping * gap)
        ahead, behind = end.z + travel * end.v, start.z - travel * start.v
        S = sum(
            causal.variance(forecast.noise, x.E, x.v / size, x.u, gap, gap) for x in (end, start)
        )
        D = np.sum(((ahead - behind) / size) ** 2 / S)
        terms.append(forecast.weight * np.log(1 + D / forecast.freedom))
        variances.append(S)
    vagueness = model.vagueness * np.log(variances[0] / 0.05**2).sum()
    return model.bias - sum(terms) - vagueness - model.gap_penalty * gap


def end_gain(box, size):
    left, right = box.box[::2]
    at_side = np.exp(-max(min(left, size[0] - right), 0) / (right - left) / 0.2)
    return L.FITTED.model.strength_weight * box.score - L.FITTED.model.side_penalty * at_side


def best_pairs(gains):
    pairs = zip(*linear_sum_assignment(gains, maximize=True), strict=True)
    return {i: j for i, j in pairs if gains[i, j] > 0}


def label_of(track):
    return sum(box.score**2 * box.probs for box in track.values()).argmax()


def rarity(label, tracks, frames, size, dt, s):
    """The logarithm of how many objects are in view for each that comes or goes, by the usual."""
    in_view = traffic = 0
    for track in (track for track in tracks if label_of(track) == label):
        seconds = dt * sum(x.score >= s.confident_score for x in track.values())
        in_view += seconds / (frames * dt)
        for t, is_inside in (
            (min(track), min(track) > min(map(min, tracks)) + 3),
            (max(track), max(track) < max(map(max, tracks)) - 3),
        ):
            box = track[t].box
            is_at_edge = min(*box[:2], *(size - box[2:])) < 0.1 * (box[2] - box[0])
            traffic += (is_inside and seconds > 0.5) * (1 if is_at_edge else 0.2) / (frames * dt)
    return np.log((in_view + 0.6) / (traffic / 0.1 + 0.6))


def may_hide(track, t, size):
    left, right = track[t].box[::2]
    return len(track) >= 10 and min(left, size[0] - right) > 0.1 * (right - left)


def rejoined(tracks, shots, size, dt, s):
    """Steps 1 and 2, once."""
    pieces, frames = pieces_of(tracks), range(len(shots))
    forward, backward = beliefs(tracks, frames, dt), beliefs(tracks, frames[::-1], dt)
    for piece in pieces:
        votes = sum(box.score**2 * box.probs for box in piece.track.values())
        piece.probs = votes / votes.sum()
    gains = np.zeros((len(pieces), len(pieces)))
    for (i, a), (j, b) in itertools.product(enumerate(pieces), repeat=2):
        end, start, same = a.boxes[a.last], b.boxes[b.first], a.probs @ b.probs
        if (gap := (b.first - a.last) * dt) <= 0:
            continue
        g = link_gain(forward[id(end)], backward[id(start)], gap)
        before, after = forward[id(end)][0], backward[id(start)][0]
        g -= L.FITTED.logit_penalty * min(abs(before.logit - after.logit), 3)
        g += end_gain(end, size) + end_gain(start, size)
        g += L.FITTED.model.same_track * (a.track is b.track)
        z0, z1 = coordinates(end.steady), coordinates(start.steady)
        is_near = abs(z1[0] - z0[0]) < L._MAX_DISTANCE * np.exp((z0[2] + z1[2]) / 2)
        if a.track is b.track and j == i + 1:
            gains[i, j] = max(g + L.FITTED.tracker_bonus, 0.01)
        elif shots[a.last] == shots[b.first] and is_near and same >= 0.3:
            gains[i, j] = max(g, 0) * (gap <= L._MAX_GAP_SECONDS)
            vanishes = a.last == max(a.track) and may_hide(a.track, a.last, size)
            appears = b.first == min(b.track) and may_hide(b.track, b.first, size)
            if vanishes and appears and gap <= L._MAX_HIDDEN_SECONDS:
                rare = rarity(label_of(b.track), tracks, len(shots), size, dt, s)
                hoped = g + L.FITTED.return_weight * (rare - L.FITTED.return_rarity)
                gains[i, j] = max(gains[i, j], 0.01 * hoped)
        gains[i, j] *= (min(before.hits / 40, 1) * min(after.hits / 40, 1)) ** L.FITTED.length_power
    following = best_pairs(gains)

    def joined(i):
        return pieces[i].boxes | (joined(following[i]) if i in following else {})

    return [joined(i) for i in range(len(pieces)) if i not in following.values()]


def handed_over(tracks, dt):
    """The end of step 2. The old track's last boxes become a track of their own."""
    settled = sorted((track for track in tracks if len(track) >= 10), key=min)
    owner = {id(box): n for n, track in enumerate(tracks) for box in track.values()}
    fading = list(settled)
    for new in settled:
        t = min(new)
        overlaps = [
            iou(old[t].box, new[t].box)
            if t in old and min(old) < t > max(old) - 0.4 / dt and max(old) + 5 < max(new)
            and old[t].probs @ new[t].probs >= 0.3 else 0
            for old in fading
        ]  # fmt: skip
        if max(overlaps) > 0.3:
            old = fading.pop(np.argmax(overlaps))
            owner |= dict.fromkeys(map(id, new.values()), owner[id(old[t])])
            owner |= {id(box): id(old) for frame, box in old.items() if frame >= t}
    joined = {}
    for t, box in itertools.chain.from_iterable(track.items() for track in tracks):
        joined.setdefault(owner[id(box)], {})[t] = box
    return list(joined.values())


def posterior(track, noise, times):
    """Step 3, by conditioning a Gaussian process, which is what an RTS smoother amounts to.

    Returns each model's path, and where the track's other boxes alone put each box.
    """
    seen = sorted(track)
    z, since = np.array([coordinates(track[t].steady) for t in seen]), times - times[seen[0]]
    early, late = (pick.outer(since.clip(0), since[seen]) for pick in (np.minimum, np.maximum))
    path, left_out = np.zeros((2, len(times), 4, 4))
    for k, i in MODELS:
        K = 1e8 + M.START_VELOCITY_VARIANCE[k, i, 0] * np.outer(since, since[seen])
        K += M.VELOCITY_NOISE[k, i, 0] * early**2 * (3 * late - early) / 6
        smoother = K @ np.linalg.inv(K[seen] + np.diag(noise[seen]))
        path[:, k, i] = z[0, i] + smoother @ (z[:, i] - z[0, i])
        leverage = np.minimum(np.diag(smoother[seen]), 0.999)
        left_out[seen, k, i] = z[:, i] + (path[seen, k, i] - z[:, i]) / (1 - leverage)
    return path, left_out


def two_sided(values, times, seconds):
    return np.tensordot(np.exp(-abs(times[:, None] - times) / seconds), values, 1)


def mean(values, weights, times, seconds):
    total, weight = (two_sided(x, times, seconds) for x in (values * weights, weights))
    return total / (weight + 1e-10)


def smoothed_boxes(tracks, scores, times, waits):
    """Returns each track's boxes, and its leave-one-out boxes, as a still camera would see them."""
    paths, errors = [], np.zeros((*scores.shape, 4, 4))
    for track, given, own in zip(tracks, scores, errors, strict=True):
        usual = mean(given, given > 0, waits, 0.5)
        paths.append(posterior(track, causal.noise(given, usual), times))
        for t, box in track.items():
            z = coordinates(box.steady)
            own[t] = box.score * np.minimum(((paths[-1][1][t] - z) / unit(z)) ** 2, 0.1)
    pooled = two_sided(np.sum(scores[..., None, None] * errors, axis=0), times, 2)
    pooled /= two_sided(np.sum(scores**2, axis=0), times, 2)[:, None, None]
    for both, own in zip(paths, errors, strict=True):
        rate = len(times) / (NOMINAL_INTERVAL + times[-1])
        handicaps = R.FITTED.caution ** (min(rate / 10, 1) * np.arange(4)[:, None]), 1
        yield [
            np.array(
                [
                    corners(np.sum(causal.model_weights(handicap * a, handicap * b) * z, axis=0))
                    for a, b, z in zip(two_sided(own, times, 2), pooled, path, strict=True)
                ]
            )
            for path, handicap in zip(both, handicaps, strict=True)
        ]


def rescored(given, overlaps, inside, spreads, waits, s):
    """Steps 4 and 5, for one track's scores over all frames."""
    seen = given > 0
    logits = logit(given.clip(1e-6))
    short = mean(logits, np.sqrt(given), waits, R._HISTORY_FACTOR * s.history_seconds)
    level = short + R.FITTED.long_weight * (mean(logits, given**2, waits, R._LONG_SECONDS) - short)
    peak = np.max(logits - 0.3 * abs(waits[:, None] - waits), axis=1)
    level += R.FITTED.lift * np.clip(peak - level, 0, 2 * spreads)

    support = mean(seen, np.ones(len(seen)), waits, R._AGREEMENT_SECONDS)
    judged = seen * (seen.sum() > 1)
    total, weight = (two_sided(x, waits, R._AGREEMENT_SECONDS) for x in (judged * overlaps, judged))
    agreement = (total + support / 2) / (weight + 1 / 2)
    doubt = spreads * s.disagreement_penalty * np.maximum(R.FITTED.full_agreement - agreement, 0)

    gap = abs(waits[:, None] - waits[seen]).min(axis=1)
    beyond = (waits < waits[seen][0]) | (waits > waits[seen][-1])
    penalty = R.FITTED.sparsity_penalty * (1 - support) + s.idle_penalty * gap
    values = expit(level - doubt - spreads * penalty)
    values = np.array([causal.ranked(*each, s) for each in zip(values, doubt, strict=True)])
    values *= np.where(beyond, s.confident_score * np.maximum(1 - (gap / 0.6) ** 2, 0), 1)
    return values * (seen | ((inside > 0) & (gap <= R._LONG_SECONDS)))


def smooth(frames, size, dt, s):
    """Returns each frame's tracks as (query, id, class, score, *box). An id is any number."""
    zoom, offset, views, by_key, moments = 1, np.zeros(4), [], {}, np.zeros((3, 3))
    for t, frame in enumerate(frames):
        zoom, offset = frame.zoom * zoom, frame.zoom * offset + np.tile(frame.shift, 2)
        views.append((zoom, offset))
        for key, box in frame.taken.items():
            box.steady = (box.box - offset) / zoom
            by_key.setdefault(key, {})[t] = box
            moments[box.probs.argmax()] += box.score * logit(box.score) ** np.arange(3)
    times, shots = dt * np.arange(len(frames)), np.cumsum([frame.cut for frame in frames])
    waits = times + R._SHOT_SECONDS * shots

    believed, clutter = [], []
    for track in by_key.values():
        peak = max(box.score for box in track.values())
        (believed if peak >= s.confident_score else clutter).append(track)
    tracks = rejoined(rejoined(believed, shots, size, dt, s), shots, size, dt, s)
    tracks = handed_over(tracks, dt) + clutter
    assert len(tracks) <= L._TRACKS_AT_ONCE  # Each such group pools its own errors.

    image = np.r_[0, 0, size]
    reached = np.array([image, *(box.box for track in tracks for box in track.values())])
    bounds = np.tile(reached.min(0)[:2], 2), np.tile(reached.max(0)[2:], 2)
    scores = np.array([[x[t].score if t in x else 0 for t in range(len(frames))] for x in tracks])
    results = [[] for _ in frames]
    for n, paths in enumerate(smoothed_boxes(tracks, scores, times, waits)):
        track, overlaps, votes = tracks[n], np.zeros(len(frames)), np.zeros((len(frames), 3))
        placed, left_out = (
            [zoom * box + offset for box, (zoom, offset) in zip(path, views, strict=True)]
            for path in paths
        )
        for t, box in track.items():
            overlaps[t], votes[t] = iou(left_out[t], box.box), box.score**2 * box.probs
        votes, named = (
            two_sided(votes, waits, s.class_seconds),
            {x.probs.argmax() for x in track.values()},
        )
        spreads = causal.spread(moments)[votes.argmax(axis=1)]
        inside = np.array([shared_area(box, image) / shared_area(box, box) for box in placed])
        values = rescored(scores[n], overlaps, inside, spreads, waits, s)
        for t in np.flatnonzero(values):
            own, box = track.get(t), np.clip(placed[t], *bounds)
            box = own.box if own and iou(box, own.box) < 0.5 else box
            results[t].append(
                (own, n, causal.chosen_class(votes[t], named, len(track), moments), values[t], box)
            )

    for rows in results:
        final = []
        for own, n, label, value, box in rows:
            if any(other > value and iou(box, theirs) > 0.84 for *_, other, theirs in rows):
                value *= s.duplicate_weight
            value = max(value, causal.floor(own.score)) if own else value
            final.append((own.query if own else -1, n, label, value, *box))
        yield final
