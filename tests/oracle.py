"""Unoptimized float64 reference implementations of the two methods. They share no code with the package."""

import math

import numpy as np


def create_givens_matrix(size, p, q, rotated, bits):
    gap = rotated[q, q] - rotated[p, p]
    angle = math.atan(2 * rotated[p, q] / gap) / 2 if gap else math.copysign(math.pi / 4, rotated[p, q])
    t = math.tan(angle / 2)
    t = t if bits is None else round(t * 2**bits) / 2**bits
    matrix = np.eye(size)
    matrix[p, p] = matrix[q, q] = (1 - t * t) / (1 + t * t)
    matrix[p, q], matrix[q, p] = 2 * t / (1 + t * t), -2 * t / (1 + t * t)
    return matrix


def run_greedy_jacobi(block, basis, rotation_count, bits):
    """`basis` is Q, with one eigenvector per column."""
    for _ in range(rotation_count):
        rotated = basis.T @ block @ basis
        p, q = np.unravel_index(np.abs(np.triu(rotated, 1)).argmax(), rotated.shape)
        basis = basis @ create_givens_matrix(len(block), p, q, rotated, bits)
    return basis


def run_simultaneous_round(block, basis, tolerance, damping, bits):
    """Uses the exact Cayley transform, so it is valid only for angles at which the package's series converges."""
    rotated, size = basis.T @ block @ basis, len(block)
    skew = np.zeros((size, size))
    for p in range(size):
        for q in range(p + 1, size):
            threshold = tolerance * math.sqrt((abs(rotated[p, p]) + damping) * (abs(rotated[q, q]) + damping))
            if abs(rotated[p, q]) > threshold:
                givens_matrix = create_givens_matrix(size, p, q, rotated, bits)
                skew[p, q] = givens_matrix[p, q] / (1 + givens_matrix[p, p])
    skew -= skew.T
    return basis @ np.linalg.solve(np.eye(size) - skew, np.eye(size) + skew)


class OjaFilter:
    def __init__(self, eigenvector, delta=1.0, tau=0.25):
        self.v, self.delta, self.tau = eigenvector, delta, tau
        self.ratio_history, self.ratio_ema, self.measurement_count, self.n = [1.0] * 16, 0.0, 0, 0

    def _compute_noise_and_ratio(self, samples):
        r, d = samples.shape
        projected_sq_norm = np.sum((samples @ self.v) ** 2)
        noise = (np.sum(samples**2) - projected_sq_norm) / (r * (d - 1))
        return noise, projected_sq_norm / (r * noise)

    def update_gate(self, samples, steps=1):
        r, d = samples.shape
        ratio = self._compute_noise_and_ratio(samples)[1]
        self.ratio_history.append(ratio)
        rate = min(0.1, r / 100)
        self.measurement_count += 1
        self.n += r * steps
        self.ratio_ema += rate * (min(ratio, 2 * sorted(self.ratio_history[-16:])[-2]) - self.ratio_ema)
        theta_squared = max(self.ratio_ema / (1 - (1 - rate) ** self.measurement_count) - 1, 0)
        self.alpha = 0.0
        if 2 * theta_squared > self.delta:
            critical_sample_count = d * math.log(d) / (self.delta * (2 * theta_squared - self.delta))
            self.alpha = 1 / (1 + math.exp(-(self.n - critical_sample_count) / (self.tau * critical_sample_count)))

    def update_eigenvector(self, samples):
        self.v = (
            self.v
            + self.delta / len(self.v) * samples.T @ (samples @ self.v) / self._compute_noise_and_ratio(samples)[0]
        )
        self.v /= np.linalg.norm(self.v)

    def shrink_samples(self, samples):
        shrink_fraction = min(max(0, 1 - self._compute_noise_and_ratio(samples)[1] ** -0.5), 0.95)
        return samples - self.alpha * shrink_fraction * np.outer(samples @ self.v, self.v)

    def apply_filter(self, samples):
        """The published order: v is updated before the shrink."""
        self.update_eigenvector(samples)
        return self.shrink_samples(samples)


def normalize_gradients(gradients):
    sq_norm_ema = math.inf
    for step, gradient in enumerate(gradients, 1):
        mean_square = np.mean(gradient**2)
        sq_norm_ema = (
            min(mean_square, sq_norm_ema)
            if step <= 2
            else sq_norm_ema + (min(mean_square, 9 * sq_norm_ema) - sq_norm_ema) / step
        )
        yield gradient / math.sqrt(max(mean_square, sq_norm_ema))


def compute_interval(step, every):
    return min(every + 1 / math.pi, max(1, step / 12))


def is_scheduled(step, every):
    """Whether ∫ dn/gap(n) crosses an integer during `step`, where gap is `compute_interval`."""
    event_counts = [
        n / compute_interval(n, every) + 12 * math.log(compute_interval(n, every)) for n in (step - 1, step)
    ]
    return math.floor(event_counts[1]) > math.floor(event_counts[0])


def compute_default_updates(gradients, initial_eigenvector, lr, block_counts, shrinks=True):
    """The default update on its default schedule, with exact eigenvectors of `block_counts` blocks on each side.

    The controller's multiplier is 1.
    """
    r, d = gradients[0].shape
    masks = [
        np.kron(np.eye(count), np.ones((side // count,) * 2)) for side, count in zip((r, d), block_counts, strict=True)
    ]
    inverse_sqrts, factors, bias_correction, momentum, cosine_sum = (
        [np.eye(r), np.eye(d)],
        [0, 0],
        0,
        np.zeros((r, d)),
        0,
    )
    oja_filter = OjaFilter(initial_eigenvector)
    for step, gradient in enumerate(normalize_gradients(gradients), 1):
        if is_scheduled(step, 5):
            oja_filter.update_gate(inverse_sqrts[0] @ gradient @ inverse_sqrts[1], compute_interval(step, 5))
            decay = 0.95 ** compute_interval(step, 5)
            bias_correction = decay * bias_correction + 1 - decay
            for side, half_whitened in enumerate([gradient @ inverse_sqrts[1], gradient.T @ inverse_sqrts[0]]):
                covariance = half_whitened @ half_whitened.T * masks[side]
                factors[side] = decay * factors[side] + (1 - decay) * covariance / np.mean(np.diag(covariance))
        for side in range(2 * is_scheduled(step, 40)):
            values, vectors = np.linalg.eigh(factors[side] / bias_correction)
            inverse_sqrts[side] = vectors @ np.diag((values + 0.003) ** -0.5) @ vectors.T
        if step > 1:
            cosine = np.sum(gradient * momentum) / np.linalg.norm(gradient) / np.linalg.norm(momentum)
            cosine_sum = np.clip(0.9 * cosine_sum + cosine, -1, 1)
        gain = max(cosine_sum, 0) * max(0, 1 - lr / 5e-4)
        momentum = 0.85 * momentum + 0.15 * gradient
        nesterov = 0.85 * momentum + 0.15 * gradient
        whitened = inverse_sqrts[0] @ nesterov @ inverse_sqrts[1]
        update = oja_filter.shrink_samples(whitened) if shrinks else whitened
        oja_filter.update_eigenvector(whitened)
        row_rms = np.sqrt(np.mean(update**2, axis=1, keepdims=True))
        update = update / np.maximum(row_rms, 0.25 * row_rms.mean())
        relative_magnitude = min(
            1, (0.85 * np.mean(momentum**2) ** 0.5 + 0.15 * np.mean(gradient**2) ** 0.5) * math.sqrt(1.85 / 0.15)
        )
        step_size = 1.4 * math.sqrt(min(r, 128) * min(d, 128)) / 128 * relative_magnitude * (1 + 2 * gain)
        yield step_size * update + 2 * gain * momentum / (1 - 0.85**step)


def compute_alignments(gradients, updates, strides):
    """Each normalized gradient's dot product with the trace of the earlier `updates`, over the sample."""
    sample, trace = (slice(None, None, strides[0]), slice(None, None, strides[1])), 0
    for gradient, update in zip(normalize_gradients(gradients), updates, strict=True):
        yield np.sum(gradient[sample] * trace) / math.sqrt(gradient.size)
        trace = 0.98 * trace + update[sample]


def compute_multipliers(alignments, lr_fractions, floor, ceiling):
    """The controller's multiplier after each alignment, for a trained model."""
    multiplier, sq_alignment_ema, weight_sum = 1.0, 0.0, 0.0
    for count, (alignment, fraction) in enumerate(zip(alignments, lr_fractions, strict=True), 1):
        sq_alignment_ema = 0.9 * sq_alignment_ema + 0.1 * alignment**2
        score = alignment / math.sqrt(sq_alignment_ema / (1 - 0.9**count))
        weight_sum += fraction**2
        rate = 0.5 * fraction**2 / math.sqrt(max(1, weight_sum))
        grown, shrunk = (multiplier * math.exp(rate * (score - threshold)) for threshold in (0.3, 0.1))
        multiplier = min(ceiling, max(floor, grown if grown > 1 else min(1, shrunk)))
        yield multiplier


def compute_factored_updates(gradients, beta2=0.999):
    """Adam on normalized gradients, with the second moment replaced by its rank-1 approximation."""
    momentum = mean_square = 0
    for step, gradient in enumerate(normalize_gradients(gradients), 1):
        momentum = 0.85 * momentum + 0.15 * gradient
        mean_square = beta2 * mean_square + (1 - beta2) * gradient**2
        factored = np.outer(mean_square.sum(1), mean_square.sum(0)) / mean_square.sum() / (1 - beta2**step)
        yield momentum / (1 - 0.85**step) / np.sqrt(np.maximum(factored, 1e-300))
