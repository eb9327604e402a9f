"""The paper's equations in plain NumPy, with lists and loops: the oracle for every method.

`s` is a method's settings, by name.
"""

from types import SimpleNamespace

import numpy as np
from scipy import optimize, special, stats


def unit(x):
    return x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-12)


def iou(a, b):
    shared = np.prod((np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0))
    return shared / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - shared)


def hybrid(s, feature, probs):
    alpha = s.get("hybrid_weight", 0)
    return unit(np.concatenate([(1 - alpha) * unit(feature), alpha * unit(probs)], axis=-1))


def fuse(s, probs, other):
    weights = np.exp(-stats.entropy([probs, other], axis=1))
    if s["fusion"] == "convex":
        weights = np.array([1 - s["convex_weight"], s["convex_weight"]])
    return weights @ [probs, other] / weights.sum()


def dirichlet(s, counts):
    return (counts + s["prior_count"] / len(counts)) / (counts.sum() + s["prior_count"])


class Vmf:
    def __init__(self, s, prototypes, pi):
        self.s, self.rho, self.pi, self.window = s, prototypes.copy(), pi, []
        self.gamma = np.full(len(pi), float(s["initial_concentration"]))

    def expected(self):
        order = self.rho.shape[1] / 2
        ratio = special.ive(order, self.gamma) / special.ive(order - 1, self.gamma)
        return ratio[:, None] * self.rho

    def predict(self, dt):
        self.gamma = np.maximum(self.gamma * np.exp(-dt / self.s["concentration_seconds"]), 1)

    def classify(self, features):
        logits = self.s["emission_concentration"] / self.s["temperature"] * features
        prior = self.s["class_prior_weight"] * np.log(self.pi + 1e-10)
        return special.softmax(logits @ self.expected().T + prior, axis=-1)

    def update(self, features, probs):
        if not len(features):
            return
        s, eta = self.s, self.s["detector_weight"]
        self.window = [*self.window, (features, probs)][-s["window"] :]
        f, p = (np.concatenate(part) for part in zip(*self.window, strict=True))
        recency = np.arange(1, len(self.window) + 1) / len(self.window)
        omega = np.repeat(recency, [len(frame[0]) for frame in self.window])
        before = self.expected(), self.rho, self.gamma
        for _ in range(s["em_iterations"]):
            mixed = (p + 1e-10) ** eta * (self.classify(f) + 1e-10) ** (1 - eta)
            weighted = omega[:, None] * mixed / mixed.sum(axis=1, keepdims=True)
            counts = weighted.sum(axis=0)
            capped = np.minimum(counts, s["max_class_share"] * len(f))
            self.rho, self.gamma = before[1].copy(), before[2].copy()
            for c in np.flatnonzero(counts >= s["min_count"]):
                beta = s["emission_concentration"] * capped[c] / counts[c] * weighted[:, c] @ f
                beta += s["transition_concentration"] * before[0][c]
                self.rho[c], self.gamma[c] = unit(beta), np.clip(np.linalg.norm(beta), 1, 200)
            self.pi = dirichlet(s, capped)


class Gaussian:
    def __init__(self, s, prototypes, pi):
        self.s, self.pi, self.counts, self.past = s, pi, 0, []
        self.mu, self.P = prototypes.copy(), np.full(len(pi), float(s["initial_variance"]))

    def predict(self, dt):
        predicted = np.minimum(self.P + self.s["drift_variance"] * dt, 2)
        self.past.append((self.mu.copy(), self.P, predicted.copy()))
        self.P = predicted

    def classify(self, features):
        mu, P = self.mu, self.P
        for filtered, variance, predicted in self.past[::-1][: self.s["smoothing_lag"]]:
            gain = variance / predicted
            mu, P = filtered + gain[:, None] * (mu - filtered), variance + gain**2 * (P - predicted)
        spread = P + self.s["emission_variance"]
        logits = -((features[..., None, :] - mu) ** 2).sum(-1) / (2 * spread) - np.log(spread) / 2
        prior = self.s["class_prior_weight"] * np.log(self.pi + 1e-10)
        return special.softmax(logits + prior, axis=-1)

    def update(self, features, probs):
        if not len(features):
            return
        counts = probs.sum(axis=0)
        for c in np.flatnonzero(counts >= self.s["min_count"]):
            gain = self.P[c] / (self.P[c] + self.s["emission_variance"] / counts[c])
            self.mu[c] = unit(self.mu[c] + gain * (probs[:, c] @ features / counts[c] - self.mu[c]))
            self.P[c] *= 1 - gain
        self.counts = self.s["count_decay"] * self.counts + counts
        self.pi = dirichlet(self.s, self.counts)


class Cache:
    def __init__(self, s):
        self.s, self.entries = s, []

    def similarity(self, a, b):
        by_scale = 1 - np.linalg.norm(a.scale - b.scale) / np.sqrt(2)
        return (1 - self.s["scale_weight"]) * a.f @ b.f + self.s["scale_weight"] * by_scale

    def refine(self, box):
        similarities = np.array([self.similarity(box, entry) for entry in self.entries])
        if not self.entries:
            return
        box.nearest = self.entries[similarities.argmax()]
        box.known = similarities.max() >= self.s["match_similarity"]
        if box.known:
            box.seed = box.nearest.f, box.nearest.p
        if similarities.max() >= self.s["vote_similarity"]:
            alpha = special.softmax(self.s["cache_sharpness"] * similarities)
            box.fused = fuse(self.s, box.p, alpha @ [entry.p for entry in self.entries])

    def update(self, boxes, dt):
        s, was_empty = self.s, not self.entries
        for entry in self.entries:
            entry.age, entry.idle, entry.new = entry.age + dt, entry.idle + dt, []
        for box in boxes:
            clusters = [
                entry
                for entry in self.entries
                if was_empty
                and entry.new[0].p.argmax() == box.p.argmax()
                and self.similarity(box, entry.new[0]) > s["cluster_similarity"]
            ]
            if clusters:
                clusters[0].new.append(box)
            elif (was_empty or not box.known) and len(self.entries) < s["cache_size"]:
                self.entries.append(SimpleNamespace(f=0, scale=0, p=0, n=0, age=0, new=[box]))
            elif not was_empty:
                box.nearest.new.append(box)
        for e in filter(lambda entry: entry.new, self.entries):
            total = e.n + len(e.new)
            e.f = unit(e.n * e.f + sum(box.f for box in e.new))
            e.scale = (e.n * e.scale + sum(box.scale for box in e.new)) / total
            e.p = (e.n * e.p + sum(box.p for box in e.new)) / total
            e.n, e.idle = total, 0
        limit = s.get("entry_seconds", np.inf)
        self.entries = [
            e for e in self.entries if e.idle <= limit and (e.n >= 3 or e.age <= limit / 2)
        ]


class Track:
    def __init__(self, s, identity, box):
        self.s, self.id, self.look, self.idle, self.scores = s, identity, box.look, 0, []
        self.x, self.P = np.r_[self.measure(box), 0, 0, 0, 0], np.diag([10, 10, 10, 1, *[1e5] * 4])

    @staticmethod
    def measure(box):
        width, height = box.box[2:] - box.box[:2]
        return np.r_[(box.box[:2] + box.box[2:]) / 2, width * height, width / height]

    def predict(self, dt):
        self.x[6:][self.x[2:4] + dt * self.x[6:] <= 0] = 0
        F = np.eye(8) + dt * np.eye(8, k=4)
        Q = self.s["velocity_noise"] * np.kron([[dt**3 / 3, dt**2 / 2], [dt**2 / 2, dt]], np.eye(4))
        Q += dt * self.s["position_noise"] * np.diag([1, 1, 1, 0.01, 0, 0, 0, 0])
        self.x, self.P, self.idle = F @ self.x, F @ self.P @ F.T + Q, self.idle + dt
        half = np.sqrt([self.x[2] * self.x[3], self.x[2] / self.x[3]]) / 2
        self.box = np.r_[self.x[:2] - half, self.x[:2] + half]

    def update(self, box):
        K = self.P[:, :4] @ np.linalg.inv(self.P[:4, :4] + np.eye(4))
        self.x, self.P = self.x + K @ (self.measure(box) - self.x[:4]), self.P - K @ self.P[:4]
        decay = self.s["appearance_decay"]
        self.look, self.idle = unit(decay * self.look + (1 - decay) * box.look), 0


def match(s, tracks, boxes, appearance_weight):
    gain = np.zeros((len(tracks), len(boxes)))
    for j, i in np.ndindex(gain.shape):
        if (overlap := iou(tracks[j].box, boxes[i].box)) >= s["min_iou"]:
            distance = 1 - tracks[j].look @ boxes[i].look
            gain[j, i] = 1 - (1 - appearance_weight) * (1 - overlap) - appearance_weight * distance
    for j, i in zip(*optimize.linear_sum_assignment(gain.clip(0), maximize=True), strict=True):
        if gain[j, i] > 0:
            boxes[i].track = tracks[j]


def score(s, box, probs):
    if s["scoring"] == "paper":
        return probs.max()
    return special.expit(special.logit(box.s) + np.log(probs.max() / box.p.max()))


def run(s, frames, dt):
    """Algorithm 1, with the parts that `s` has settings for. Yields {query: box} per frame."""
    cache, tracked = Cache(s) if "cache_size" in s else None, "max_tracks" in s
    smoother = Vmf if "window" in s else Gaussian if "smoothing_lag" in s else None
    classes = len(frames[0].class_embeddings)
    text = hybrid(s, np.float64(frames[0].class_embeddings), np.eye(classes))
    stad = smoother(s, text, np.ones(classes) / classes) if smoother and not tracked else None
    tracks, births = [], 0

    for index, frame in enumerate(frames):
        boxes = {}
        if stad and index:
            stad.predict(dt)
        for q in np.flatnonzero(frame.scores):
            corners, p, feature = (
                np.float64(field[q]) for field in (frame.boxes, frame.class_probs, frame.features)
            )
            boxes[q] = box = SimpleNamespace(box=corners, s=float(frame.scores[q]), p=p, fused=p)
            box.f, box.look, box.track = hybrid(s, feature, p), unit(feature), None
            box.scale, box.seed = (corners[2:] - corners[:2]) / frame.image_size, (box.f, p)
            if cache:
                cache.refine(box)
            if stad:
                box.fused = fuse(s, p, stad.classify(box.f))
            box.raw, box.score = score(s, box, p), score(s, box, box.fused)

        kept = []
        for box in sorted(boxes.values(), key=lambda box: -box.score):
            box.duplicate = any(iou(box.box, other.box) > s["nms_iou"] for other in kept)
            kept += [] if box.duplicate else [box]
        if stad:
            used = [box for box in kept if box.raw >= s["update_score"]]
            stad.update(np.array([box.f for box in used]), np.array([box.p for box in used]))
        if cache:
            cache.update([box for box in kept if box.raw >= s["cache_score"]], dt)

        if tracked:
            for track in tracks:
                track.predict(dt)
                if smoother:
                    track.belief.predict(dt)
            tracks = [track for track in tracks if track.idle <= s["track_seconds"] + 1e-4]
            high = [box for box in kept if box.score >= s["confident_score"]]
            low = [box for box in kept if s["weak_score"] <= box.score < s["confident_score"]]
            match(s, tracks, high, s["appearance_weight"])
            match(s, [t for t in tracks if all(box.track is not t for box in high)], low, 0)
            for box in kept:
                if track := box.track:
                    track.update(box)
                    if smoother:
                        box.fused = fuse(s, box.fused, track.belief.classify(box.f))
                        if box.raw >= s["update_score"]:
                            track.belief.update(box.f[None], box.p[None])
                elif box.score >= max(s["birth_score"], s["weak_score"]):
                    box.track = track = Track(s, births, box)
                    tracks, births = [*tracks, track], births + 1
                    if smoother:
                        f, p = box.seed
                        track.belief = smoother(
                            s, unit((1 - p[:, None]) * text + p[:, None] * f), p
                        )

        for box in boxes.values():
            box.score = score(s, box, box.fused)
            if tracked and s["scoring"] == "paper" and box.track:
                recent = box.track.scores = [*box.track.scores, box.score][-5:]
                box.score = min(
                    0.7 * box.score + 0.3 * np.mean(recent) + 0.1 * (len(recent) > 2), 1
                )
            elif tracked and s["scoring"] == "paper":
                box.score -= 0.05
            box.score *= s["duplicate_weight"] if box.duplicate else 1
        yield {q: box for q, box in boxes.items() if box.score > 0 and box.score >= s["min_score"]}
