"""The causal equations of docs/methods.md in plain NumPy: a list of tracks, matrices and loops.

It covers boxes alone, at a steady rate, with room for every track. Only constants are imported.
"""

import itertools
from types import SimpleNamespace

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import expit, logit

from trust_jax.detection.plus import camera_motion as C
from trust_jax.detection.plus import rescoring as R
from trust_jax.detection.plus import tracker as T
from trust_jax.filters import multiple_model as M

MODELS = list(itertools.product(range(4), range(4)))  # Each model, and each coordinate.


def shared_area(a, b):
    width, height = (max(min(a[i + 2], b[i + 2]) - max(a[i], b[i]), 0) for i in range(2))
    return width * height


def iou(a, b):
    return shared_area(a, b) / (shared_area(a, a) + shared_area(b, b) - shared_area(a, b))


def coordinates(box):
    return np.append((box[:2] + box[2:]) / 2, np.log(box[2:] - box[:2]))


def corners(z):
    return np.append(z[:2] - np.exp(z[2:]) / 2, z[:2] + np.exp(z[2:]) / 2)


def unit(z):
    return np.r_[np.exp(z[2:]), 1, 1]


def transition(dt):
    """Returns F, and Q for a unit of velocity noise."""
    return np.array([[1, dt], [0, 1]]), np.array([[dt**3 / 3, dt**2 / 2], [dt**2 / 2, dt]])


def noise(score, usual):
    return ((usual + 0.05) / (score + 0.05)) ** M.NOISE_POWER


def model_weights(errors, stream):
    weights = (errors + 4 * stream + 1e-6) ** -4
    return weights / weights.sum(axis=0)


def variance(m, error, speed, newness, missed, ahead):
    """S, under the constants `m`."""
    drift, first = np.array([m.drift, m.first_drift])[:, [0, 1, 1, 1]]
    total = error * (1 + m.error_growth * missed) + m.jitter**2 + drift**2 * missed
    return total + (m.speed_error * speed * ahead) ** 2 + first**2 * newness * ahead


def match_gain(m, d, S, overlap, change, same):
    """g, from the squared differences `d`, but for its terms in strength and `match_bias`."""
    e = d / m.freedom / S
    g = m.bias - m.each_error @ np.log1p(e) - m.joint_error * np.log1p(e.sum())
    g -= m.vagueness * np.log(S / 0.05**2).sum() + m.other_class * (1 - same)
    return g + m.overlap * overlap - m.distance * np.sqrt(d[:2].sum()) - m.logit_change * change


def spread(moments):
    mean, square = (moments[:, 1:] / (moments[:, :1] + 1e-10)).T
    return np.sqrt(np.maximum(square - mean**2, 0.75**2))


def chosen_class(votes, named, hits, moments):
    """Step 8: the classes in `named` divide their votes anew, by their shares of the stream."""
    named, votes = sorted(named) * (hits >= 10), votes.copy()
    weighted = votes[named] * (1 + 2 * moments[named, 0] / moments[:, 0].sum())
    votes[named] = weighted * votes[named].sum() / (weighted.sum() + 1e-300)
    return votes.argmax()


def ranked(value, doubt, s):
    """Gives the doubt back, except that a box which it hid stays under the threshold."""
    undoubted = expit(logit(value) + doubt)
    withheld = min(undoubted, s.confident_score * (0.9 + 0.1 * undoubted))
    return undoubted if value >= s.confident_score else max(value, withheld)


def floor(score):
    """The least that a box of this score gets."""
    return 0.7 + 0.3 * (score - 0.95) / 0.05 if score >= 0.95 else 0


class Filters:
    """A Kalman filter for each model and coordinate, and their recent errors."""

    def __init__(self, box):
        self.x = np.stack([np.tile(coordinates(box), (4, 1)), np.zeros((4, 4))], axis=-1)
        self.P = {(k, i): np.diag([1, M.START_VELOCITY_VARIANCE[k, i, 0]]) for k, i in MODELS}
        self.errors, self.weight = np.zeros((4, 4)), 0

    def belief(self, stream):
        """The position, the velocity and the mean squared error."""
        parts = self.x[..., 0], self.x[..., 1], (self.errors + 4 * stream) / (self.weight + 4)
        return [np.sum(model_weights(self.errors, stream) * part, axis=0) for part in parts]

    def advance(self, dt):
        F, Q = transition(dt)
        for k, i in MODELS:
            self.x[k, i] = F @ self.x[k, i]
            self.P[k, i] = F @ self.P[k, i] @ F.T + M.VELOCITY_NOISE[k, i, 0] * Q

    def forget(self, dt):
        self.errors, self.weight = self.errors * np.exp(-dt), self.weight * np.exp(-dt)

    def measure(self, box, score, usual):
        """Returns each model's squared errors."""
        z = coordinates(box)
        errors = np.minimum(((self.x[..., 0] - z) / unit(z)) ** 2, 0.1)
        for k, i in MODELS:
            K = self.P[k, i][0] / (self.P[k, i][0, 0] + noise(score, usual))
            self.x[k, i] += K * (z[i] - self.x[k, i, 0])
            self.P[k, i] = self.P[k, i] - np.outer(K, self.P[k, i][0])
        self.errors, self.weight = self.errors + score * errors, self.weight + score
        return errors


class Track(Filters):
    def __init__(self, box, is_new_shot):
        super().__init__(box.box)
        self.box, self.hits, self.idle, self.id, self.stride, self.hidden = box, 0, 0, -1, 0, False
        self.strengths, self.logits, self.overlaps = np.zeros((3, 2))  # Each a sum and its weight.
        self.recent, self.votes, self.overlap = logit(box.score), 0, float(is_new_shot)
        self.peak, self.named = -np.inf, set()

    @property
    def strength(self):
        return self.strengths[0] / self.strengths[1]

    def predict(self, dt, stream):
        self.x[..., 1] *= np.exp(-np.array(T.FITTED.damping)[[0, 1, 2, 2]] * dt * (self.idle > 0))
        self.advance(dt)
        self.z, velocity, error = self.belief(stream)
        self.speed = velocity / unit(self.z)
        self.stride = max(np.hypot(*self.speed[:2]) * dt, 0.7 * self.stride)
        self.variance = variance(
            T.FITTED.noise, error, self.speed, self.hits**-2, self.idle, self.idle + dt
        )

    def warp(self, zoom, shift):
        offset = np.r_[shift, np.log([zoom, zoom])]
        self.z = self.z * [zoom, zoom, 1, 1] + offset
        self.x[:, :2] *= zoom
        self.x[..., 0] += offset

    def gain(self, box, dt, s):
        z, overlap = coordinates(box.box), iou(corners(self.z), box.box)
        d, same = ((z - self.z) / unit(z)) ** 2, self.votes @ box.probs / self.votes.sum()
        change = min(abs(logit(box.score) - self.recent), 3) / (
            1 + T.FITTED.logit_fading * self.idle
        )
        g = match_gain(T.FITTED.match, d, self.variance, overlap, change, same)
        g += T.FITTED.strength_weight * np.log(box.score + 0.02)
        if same < 0.1 and overlap < 0.6 + 0.4 * self.idle:
            g = 0
        leap = 0 if self.idle else 5 if self.hits == 1 else 1 + 2.5 * self.stride
        near = overlap > 0.7 or (d[:2].sum() < leap**2 and d[2:].sum() < 0.05)
        if near and same > 0.5 and min(self.strength, box.score) >= s.confident_score:
            g = max(g, 0.1 / (1 + d[:2].sum() + 20 * d[2:].sum()))
        priority = np.sqrt(self.strength * box.score * min(self.hits / T.FITTED.priority_hits, 1))
        return max(g, 0) * priority * np.exp(-T.FITTED.priority_fading * self.idle)

    def correct(self, box, dt, s):
        z, self.overlap = coordinates(box.box), iou(corners(self.z), box.box)
        believed = min(self.strength, box.score) >= s.confident_score
        if believed and not self.idle and self.overlap < 0.2:
            velocity = self.speed * unit(self.z) + (z - self.z) / dt
            self.x[:, :2] = np.c_[z, velocity][:2]
        return self.measure(box.box, box.score, self.strength)

    def remember(self, box, dt, s):
        self.hits, self.idle, self.latest = self.hits + 1, 0, logit(box.score)
        self.strengths = self.strengths * np.exp(-dt / T.FITTED.strength_seconds) + [box.score, 1]
        self.recent = self.latest + np.exp(-dt / T.FITTED.logit_seconds) * (
            self.recent - self.latest
        )
        self.votes = self.votes * np.exp(-dt / s.class_seconds) + box.score**2 * box.probs
        self.named.add(box.probs.argmax())
        self.logits = self.logits + box.score * np.array([self.latest, 1])
        self.overlaps = self.overlaps + np.array([self.overlap, 1])


def merged(frame, s):
    """Step 1: the boxes that survive NMS, best first."""
    groups = []
    for q in np.argsort(-frame.scores)[: np.count_nonzero(frame.scores)]:
        box, given, probs = (np.float64(field[q]) for field in frame[:3])
        row = SimpleNamespace(query=q, box=box, score=given, probs=probs)
        for group in groups:
            lenient = 0.7 if probs.argmax() == group[0].probs.argmax() else 0.8
            if iou(box, group[0].box) > max(s.nms_iou, lenient * (given >= 0.95)):
                group.append(row)
                break
        else:
            groups.append([row])
    for group in groups:
        shares = np.array([row.score for row in group]) / group[0].score
        best = np.max(shares[:, None] * [row.probs for row in group], axis=0)
        group[0].box = np.average([row.box for row in group], axis=0, weights=shares**4)
        group[0].probs = best / best.sum()
    return [group[0] for group in groups]


def large_motion(voters, boxes, centre, s):
    """Step 3: the pan, or the zoom about the image's centre, that clearly has the most support."""
    best = [coordinates(box.box) for box in boxes[: C.VOTERS]]
    confident = best[: sum(box.score >= s.confident_score for box in boxes)]
    pairs = itertools.product([track.z for track in voters], confident)
    alike = [(a, b) for a, b in pairs if (abs(a[2:] - b[2:]) < np.log(C._MAX_ZOOM)).all()]
    before, after = np.reshape(alike, (-1, 2, 4)).swapaxes(0, 1)

    def support(motion):
        zoom, shift = motion
        misses = (zoom * before[:, :2] + shift - after[:, :2]) / np.exp(after[:, 2:])
        return np.maximum(1 - np.sum(misses**2, axis=1) / C._VOTE_RADIUS**2, 0).sum()

    still, proposals = (1, np.zeros(2)), []
    for z, track in itertools.product(best[: C._PROPOSERS], voters):
        start, end = track.z[:2] - centre, z[:2] - centre
        zoom = np.clip(start @ end / (start @ start), 1 / C._MAX_ZOOM, C._MAX_ZOOM)
        proposals += [(1, end - start), (zoom, (1 - zoom) * centre)]
    winner = max(proposals, key=support, default=still)
    # Overlapping boxes pair up more than once, but a motion has no more votes than voters.
    votes = min(support(winner), len(voters), len(confident))
    return winner if votes > max(1.5 * support(still) + 1, 2) else still


def shared_error(voters, boxes):
    """Step 3: a robust mean of the settled tracks' errors, shrunk by their scatter and number."""
    votes, errors, weights = 0, [], []
    for track in (track for track in voters if track.hits > 3):
        fits = [iou(corners(track.z), box.box) * box.score for box in boxes]
        error = coordinates(boxes[np.argmax(fits)].box)[:2] - track.z[:2]
        expected = (track.variance * unit(track.z) ** 2)[:2] + error**2 / C._OUTLIER
        votes += max(fits)
        errors.append(error)
        weights.append(max(fits) / expected)
    if votes <= 1:
        return np.zeros(2)
    weights = weights / np.sum(weights, axis=0)
    mean = np.sum(weights * errors, axis=0)
    scatter = np.sum((weights * (errors - mean)) ** 2, axis=0)
    standing_out = np.maximum(1 - C._SIGNIFICANCE * scatter / mean**2, 0)
    return mean * standing_out * (votes - 1) / (votes + C._STILLNESS_PRIOR)


def judge_cut(continuity, tracks, expected, boxes, s):
    """Step 5: whether a cut is possible, whether it is certain, and the running share."""
    confident = [box for box in boxes if box.score >= s.confident_score]
    counts = len(expected), len(confident)
    kept = (
        sum(bool(x.box) and x.box.score > x.strength / 3 for x in expected),
        sum(x.box is box and x.strength > box.score / 3 for x in tracks for box in confident),
    )
    replaced = [count if 3 * left <= count else 0 for left, count in zip(kept, counts, strict=True)]
    if all(counts):
        continuity += C._CONTINUITY_RATE * (sum(kept) / sum(counts) - continuity)
    certain = (all(replaced) and sum(replaced) >= 4) or (all(counts) and continuity < 0.5)
    return certain or all(replaced) or sum(replaced) >= 3, certain, continuity


def has_left(box, velocity, idle, size):
    speed = velocity[:2] / (box[2:] - box[:2])
    outwards = np.r_[box[:2] < 0.01 * size, box[2:] > 0.99 * size] & (np.r_[-speed, speed] > 0.2)
    is_outside = shared_area(box, np.r_[0, 0, size]) < shared_area(box, box) / 2
    return outwards.any() and (is_outside or idle > T._LEAVING_SECONDS)


def score(track, tracks, spread, s):
    front = [x for x in tracks if x.box and (not track.box or x.mean > track.mean)]
    crowding = max([iou(x.placed, track.placed) for x in front], default=0)
    if track.box:
        value = expit(track.logit)
    else:
        penalty = s.miss_penalty + R.FITTED.uncertainty_penalty * np.sqrt(track.variance[:2].sum())
        penalty += s.idle_penalty * track.idle
        value = expit(track.logit - spread * penalty)
        value *= max(1 - track.idle**2, 0) * (s.confident_score if track.hits < 3 else 1)
    value = ranked(value, track.doubt, s)
    value *= s.duplicate_weight if crowding > 0.84 else 1
    if track.box:
        return max(value, floor(track.box.score))
    return value if track.is_in_view and not track.hidden else 0


def follow(frames, dt, s):
    """Yields what became of each frame, for scores of ceiling 1.

    Its `rows` are the tracks as (query, id, class, score, *box), and `taken` has their own boxes.
    """
    tracks, pooled, pooled_weight, moments = [], np.zeros((4, 4)), 1e-10, np.zeros((3, 3))
    size, next_id, continuity = np.float64(frames[0].image_size), 0, C.FIRST_CONTINUITY
    reached = np.r_[0, 0, size]
    for t, frame in enumerate(frames):
        boxes = merged(frame, s)

        def lifetime(x):
            patience = x.strength**T.FITTED.patience_power * min(x.hits / T.FITTED.patience_hits, 1)
            return s.track_seconds * (patience if x.idle else 1)

        tracks = [x for x in tracks if x.idle + dt <= 1.001 * lifetime(x)]
        for track in tracks:
            track.predict(dt, pooled / pooled_weight)
            track.box, kept = None, np.exp(-dt / s.history_seconds)
            track.forget(dt)
            track.logits, track.overlaps = kept * track.logits, kept * track.overlaps

        expected = [x for x in tracks if x.strength >= s.confident_score and not x.idle]
        voters = sorted(expected, key=lambda track: -track.strength)[: C.VOTERS]
        zoom, shift = large_motion(voters, boxes, size / 2, s)
        for track in tracks:
            track.warp(zoom, shift)
        error = shared_error(voters, boxes)
        for track in tracks:
            track.warp(1, error)

        gains = np.reshape([x.gain(b, dt, s) for x in tracks for b in boxes], (-1, len(boxes)))
        for row, column in zip(*linear_sum_assignment(gains, maximize=True), strict=True):
            tracks[row].box = boxes[column] if gains[row, column] > 0 else None
        is_cut, is_certain, continuity = judge_cut(continuity, tracks, expected, boxes, s)
        if is_cut:  # Where it is only possible, the tracks that took clutter end.
            misled = [x for x in expected if x.box and x.box.score <= x.strength / 3]
            tracks = [] if is_certain else [x for x in tracks if x not in misled]

        pooled, pooled_weight = pooled * np.exp(-dt), pooled_weight * np.exp(-dt)
        for track in (track for track in tracks if track.box):
            pooled += track.box.score**2 * track.correct(track.box, dt, s)
            pooled_weight += track.box.score**2
        taken = {track.box.query for track in tracks if track.box}
        for box in boxes:
            if box.query not in taken and box.score >= T.FITTED.min_birth_strength:
                tracks.append(Track(box, t == 0 or is_cut))

        reached = np.vstack([reached, *(track.box.box for track in tracks if track.box)])
        moments *= np.exp(-dt / 10)
        for track in tracks:
            track.idle += dt
            if track.box:
                track.remember(track.box, dt, s)
                moments[track.votes.argmax()] += track.box.score * track.latest ** np.arange(3)
        spreads = spread(moments)
        for track in tracks:
            z, velocity, _ = track.belief(pooled / pooled_weight)
            placed = corners(z)
            is_gone = track.hidden or is_cut or has_left(placed, velocity, track.idle, size)
            track.hidden = is_gone and not track.box
            track.is_in_view = shared_area(placed, np.r_[0, 0, size]) > 0
            track.placed = np.clip(
                placed, np.tile(reached.min(0)[:2], 2), np.tile(reached.max(0)[2:], 2)
            )
            if track.box and iou(track.placed, track.box.box) < 0.5:
                track.placed = track.box.box
            track.mean = mean = track.logits[0] / track.logits[1]
            change, prior = track.latest - mean, R.FITTED.agreement_prior
            agreement = (track.overlaps[0] + prior) / (track.overlaps[1] + prior)
            track.doubt = (
                spreads[track.votes.argmax()]
                * s.disagreement_penalty
                * max(R.FITTED.full_agreement - agreement, 0)
            )
            level = mean + (1 if change > 0 else R.FITTED.dip_weight) * change
            track.peak = max(track.peak - 0.3 * dt, track.latest if track.box else logit(1e-6))
            room = np.clip(track.peak - level, 0, 2 * spreads[track.votes.argmax()])
            track.logit = level + R.FITTED.lift * room - track.doubt
        rows = []
        for track in tracks:
            value = score(track, tracks, spreads[track.votes.argmax()], s)
            if track.id < 0 and track.box and value >= s.confident_score:
                track.id, next_id = next_id, next_id + 1
            if track.id < 0 and not track.box:
                value = min(value, 0.99 * s.confident_score)
            query = track.box.query if track.box else -1
            label = chosen_class(track.votes, track.named, track.hits, moments)
            rows.append((query, track.id, label, value, *track.placed))
        taken = {track: track.box for track in tracks if track.box}
        yield SimpleNamespace(rows=rows, taken=taken, zoom=zoom, shift=shift + error, cut=is_cut)
