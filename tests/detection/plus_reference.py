"""The causal equations of docs/methods.md in plain NumPy: a list of tracks, matrices and loops.

It covers one shot from a fixed camera, with room for every track. Only constants are imported.
"""

import itertools
from types import SimpleNamespace

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import expit, logit

from trust_jax.detection.plus import rescoring as R
from trust_jax.detection.plus import tracker as T
from trust_jax.filters import multiple_model as M

MODELS = list(itertools.product(range(4), range(4)))  # Each model, and each coordinate.


def shared_area(a, b):
    return np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0))


def iou(a, b):
    return shared_area(a, b) / (shared_area(a, a) + shared_area(b, b) - shared_area(a, b))


def coordinates(box):
    return np.r_[(box[:2] + box[2:]) / 2, np.log(box[2:] - box[:2])]


def corners(z):
    return np.r_[z[:2] - np.exp(z[2:]) / 2, z[:2] + np.exp(z[2:]) / 2]


def unit(z):
    return np.r_[np.exp(z[2:]), 1, 1]


class Track:
    def __init__(self, box, is_first_frame):
        self.x = np.stack([np.tile(coordinates(box.box), (4, 1)), np.zeros((4, 4))], axis=-1)
        self.P = {(k, i): np.diag([1, M.START_VELOCITY_VARIANCE[k, i, 0]]) for k, i in MODELS}
        self.errors, self.weight, self.hits, self.idle, self.id = np.zeros((4, 4)), 0, 0, 0, -1
        self.strengths, self.logits, self.overlaps = np.zeros((3, 2))  # Each a sum and its weight.
        self.stride = 0
        self.recent, self.votes, self.overlap = logit(box.score), 0, float(is_first_frame)

    @property
    def strength(self):
        return self.strengths[0] / self.strengths[1]

    def belief(self, stream):
        """The position, the velocity and the mean squared error."""
        errors = self.errors + 4 * stream
        weights = (errors + 1e-6) ** -4 / np.sum((errors + 1e-6) ** -4, axis=0)
        parts = self.x[..., 0], self.x[..., 1], errors / (self.weight + 4)
        return [np.sum(weights * part, axis=0) for part in parts]

    def predict(self, dt, stream):
        F, Q = np.array([[1, dt], [0, 1]]), np.array([[dt**3 / 3, dt**2 / 2], [dt**2 / 2, dt]])
        self.x[..., 1] *= np.exp(-T._DAMPING[:, 0] * dt * (self.idle > 0))
        for k, i in MODELS:
            self.x[k, i] = F @ self.x[k, i]
            self.P[k, i] = F @ self.P[k, i] @ F.T + M.VELOCITY_NOISE[k, i, 0] * Q
        self.z, velocity, error = self.belief(stream)
        m, ahead, self.speed = T.MODEL, self.idle + dt, velocity / unit(self.z)
        self.stride = max(np.hypot(*self.speed[:2]) * dt, 0.7 * self.stride)
        first = np.array(m.first_drift)[[0, 1, 1, 1]]
        self.variance = error * (1 + m.error_growth * self.idle) + m.jitter**2
        self.variance += (m.speed_error * self.speed * ahead) ** 2 + m.drift**2 * self.idle
        self.variance += (first / self.hits) ** 2 * ahead

    def gain(self, box, dt, s):
        m, z, overlap = T.MODEL, coordinates(box.box), iou(corners(self.z), box.box)
        d, same = ((z - self.z) / unit(z)) ** 2, self.votes @ box.probs / self.votes.sum()
        e = d / m.freedom / self.variance
        change = min(abs(logit(box.score) - self.recent), 3) / (1 + T._LOGIT_FADING * self.idle)
        g = m.bias - m.each_error @ np.log1p(e) - m.joint_error * np.log1p(e.sum())
        g -= m.vagueness * np.log(self.variance / 0.05**2).sum()
        g += m.overlap * overlap - m.distance * np.sqrt(d[:2].sum()) - m.logit_change * change
        g += T._STRENGTH_WEIGHT * np.log(box.score + 0.02)
        g -= m.other_class * (1 - same)
        if same < 0.1 and overlap < 0.6 + 0.4 * self.idle:
            g = 0
        leap = 0 if self.idle else 5 if self.hits == 1 else 1 + 2.5 * self.stride
        near = overlap > 0.7 or (d[:2].sum() < leap**2 and d[2:].sum() < 0.05)
        if near and same > 0.5 and min(self.strength, box.score) >= s.confident_score:
            g = max(g, 0.1 / (1 + d[:2].sum() + 20 * d[2:].sum()))
        priority = np.sqrt(self.strength * box.score * min(self.hits / T._PRIORITY_HITS, 1))
        return max(g, 0) * priority * np.exp(-T._PRIORITY_FADING * self.idle)

    def correct(self, box, dt, s):
        """Returns each model's squared errors."""
        z, noise = coordinates(box.box), ((self.strength + 0.05) / (box.score + 0.05))
        self.overlap = iou(corners(self.z), box.box)
        believed = min(self.strength, box.score) >= s.confident_score
        if believed and not self.idle and self.overlap < 0.2:
            velocity = self.speed * unit(self.z) + (z - self.z) / dt
            self.x[:, :2] = np.c_[z, velocity][:2]
        errors = np.minimum(((self.x[..., 0] - z) / unit(z)) ** 2, 0.1)
        for k, i in MODELS:
            K = self.P[k, i][0] / (self.P[k, i][0, 0] + noise**M.NOISE_POWER)
            self.x[k, i] += K * (z[i] - self.x[k, i, 0])
            self.P[k, i] = self.P[k, i] - np.outer(K, self.P[k, i][0])
        self.errors, self.weight = self.errors + box.score * errors, self.weight + box.score
        return errors

    def remember(self, box, dt, s):
        self.hits, self.idle, self.latest = self.hits + 1, 0, logit(box.score)
        self.strengths = self.strengths * np.exp(-dt / T._STRENGTH_SECONDS) + [box.score, 1]
        self.recent = self.latest + np.exp(-dt / T._LOGIT_SECONDS) * (self.recent - self.latest)
        self.votes = self.votes * np.exp(-dt / s.class_seconds) + box.score**2 * box.probs
        self.logits = self.logits + box.score * np.array([self.latest, 1])
        self.overlaps = self.overlaps + np.array([self.overlap, 1])


def score(track, tracks, spread, s):
    front = [x for x in tracks if x.box and (not track.box or x.logit > track.logit)]
    crowding = max([iou(x.placed, track.placed) for x in front], default=0)
    if track.box:
        value = expit(track.logit)
    else:
        covered = max([shared_area(x.placed, track.placed) * x.box.score for x in front], default=0)
        covered /= shared_area(track.placed, track.placed) + 1e-10
        penalty = s.miss_penalty + R._UNCERTAINTY_PENALTY * np.sqrt(track.variance[:2].sum())
        penalty += s.idle_penalty * track.idle * (1 - R._OCCLUSION_EXCUSE * covered)
        value = expit(min(track.logit, R._MAX_COASTING_LOGIT) - spread * penalty)
        value *= max(1 - track.idle**2, 0) * (s.confident_score if track.hits < 3 else 1)
    ranked = expit(logit(value) + track.doubt)
    if value < s.confident_score:
        ranked = max(value, min(ranked, s.confident_score * (0.9 + 0.1 * ranked)))
    ranked *= s.duplicate_weight if crowding > 0.84 else 1
    if track.box and track.box.score >= 0.95:
        return max(ranked, 0.7 + 0.3 * (track.box.score - 0.95) / 0.05)
    return ranked


def follow(frames, dt, s):
    """Yields each frame's tracks as (query, id, class, score, *box), for scores of ceiling 1."""
    tracks, pooled, pooled_weight, moments, next_id = (
        [],
        np.zeros((4, 4)),
        1e-10,
        np.zeros((3, 3)),
        0,
    )
    reached = np.r_[0, 0, frames[0].image_size]
    for t, frame in enumerate(frames):
        boxes = []
        for q in np.argsort(-frame.scores)[: np.count_nonzero(frame.scores)]:
            box, given, probs = (np.float64(field[q]) for field in frame[:3])
            if all(iou(box, other.box) <= s.nms_iou for other in boxes):
                boxes.append(SimpleNamespace(query=q, box=box, score=given, probs=probs))

        def lifetime(x):
            patience = x.strength**T._PATIENCE_POWER * min(x.hits / T._PATIENCE_HITS, 1)
            return s.track_seconds * (patience if x.idle else 1)

        tracks = [x for x in tracks if x.idle + dt <= 1.001 * lifetime(x)]
        for track in tracks:
            track.predict(dt, pooled / pooled_weight)
            track.box, kept = None, np.exp(-dt / s.history_seconds)
            track.errors, track.weight = track.errors * np.exp(-dt), track.weight * np.exp(-dt)
            track.logits, track.overlaps = kept * track.logits, kept * track.overlaps
        gains = np.reshape([x.gain(b, dt, s) for x in tracks for b in boxes], (-1, len(boxes)))
        pooled, pooled_weight = pooled * np.exp(-dt), pooled_weight * np.exp(-dt)
        for row, column in zip(*linear_sum_assignment(gains, maximize=True), strict=True):
            if gains[row, column] > 0:
                tracks[row].box = box = boxes[column]
                pooled += box.score**2 * tracks[row].correct(box, dt, s)
                pooled_weight += box.score**2
        taken = {track.box.query for track in tracks if track.box}
        for box in boxes:
            if box.query not in taken and box.score >= T._MIN_BIRTH_STRENGTH:
                tracks.append(Track(box, t == 0))
                tracks[-1].box = box

        reached = np.vstack([reached, *(track.box.box for track in tracks if track.box)])
        moments *= np.exp(-dt / 10)
        for track in tracks:
            track.idle += dt
            if track.box:
                track.remember(track.box, dt, s)
                moments[track.votes.argmax()] += track.box.score * track.latest ** np.arange(3)
        mean, square = (moments[:, 1:] / (moments[:, :1] + 1e-10)).T
        spreads = np.sqrt(np.maximum(square - mean**2, 0.75**2))
        for track in tracks:
            placed = corners(track.belief(pooled / pooled_weight)[0])
            track.placed = np.clip(
                placed, np.tile(reached.min(0)[:2], 2), np.tile(reached.max(0)[2:], 2)
            )
            if track.box and iou(track.placed, track.box.box) < 0.5:
                track.placed = track.box.box
            mean = track.logits[0] / track.logits[1]
            change, prior = track.latest - mean, R._AGREEMENT_PRIOR
            agreement = (track.overlaps[0] + prior) / (track.overlaps[1] + prior)
            track.doubt = (
                spreads[track.votes.argmax()]
                * s.disagreement_penalty
                * max(R._FULL_AGREEMENT - agreement, 0)
            )
            track.logit = mean + (R._RISE_WEIGHT if change > 0 else R._DIP_WEIGHT) * change
            track.logit -= track.doubt
        rows = []
        for track in tracks:
            value = score(track, tracks, spreads[track.votes.argmax()], s)
            if track.id < 0 and track.box and value >= s.confident_score:
                track.id, next_id = next_id, next_id + 1
            if track.id < 0 and not track.box:
                value = min(value, 0.99 * s.confident_score)
            query = track.box.query if track.box else -1
            rows.append((query, track.id, track.votes.argmax(), value, *track.placed))
        yield np.array(rows)
