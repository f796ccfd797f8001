import math

import numpy as np
import oracle
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_specprec import SpecPrecConfig
from hf_specprec.algorithms.experimental import oja_filter
from hf_specprec.ops import oja

MASK = torch.ones(1, 1, 1, dtype=torch.bool)


class SpikedStream:
    """Samples θ·z·v₀ + ξ through one filter, with v₀ the first axis."""

    def __init__(self, rows, width, theta_squared, seed=0, layout="rows", **options):
        self.config = SpecPrecConfig(oja_layout=layout, **options)
        self.state = {
            key: tensor.clone()
            for key, tensor in oja_filter.create_state(torch.empty(1, rows, width), self.config).items()
        }
        self.shape, self.theta_squared, self.generator = (
            (1, rows, width),
            theta_squared,
            torch.Generator().manual_seed(seed),
        )

    def draw_samples(self):
        samples = torch.randn(self.shape, generator=self.generator)
        samples[..., 0] *= math.sqrt(1 + self.theta_squared)
        return samples

    def filter_samples(self, samples):
        oja_filter.update_gate_(self.state, samples, MASK, self.config)
        oja_filter.apply_filter_(self.state, samples := samples.clone(), MASK, self.config)
        return samples

    @property
    def gate(self):
        return self.state["oja_gate"].item()


@pytest.mark.parametrize("layout", ["rows", "flat"])
@pytest.mark.parametrize("tau", [0.1, 0.5])
def test_matches_the_oracle(layout, tau):
    stream = SpikedStream(6, 10, theta_squared=30, layout=layout, oja_tau=tau, oja_delta=0.7)
    reference = oracle.OjaFilter(stream.state["oja_eigenvector"].double().numpy().ravel(), 0.7, tau)
    reshape_samples = {"rows": lambda x: x, "flat": lambda x: x.reshape(1, -1)}[layout]
    for _ in range(150):
        samples = stream.draw_samples()
        reference.update_gate(reshape_samples(samples[0].double().numpy()))
        expected = reference.apply_filter(reshape_samples(samples[0].double().numpy()))
        np.testing.assert_allclose(reshape_samples(stream.filter_samples(samples)[0].numpy()), expected, atol=2e-3)
        assert stream.gate == pytest.approx(reference.alpha, abs=2e-3)
    assert reference.alpha > 0.9


@settings(max_examples=8)
@given(st.sampled_from([(1, 64), (8, 64), (64, 32), (32, 256)]), st.integers(0, 1000))
def test_gate_stays_closed_on_pure_noise(shape, seed):
    stream, gates = SpikedStream(*shape, theta_squared=0, seed=seed), []
    for _ in range(300):
        stream.filter_samples(stream.draw_samples())
        gates.append(stream.gate)
    assert np.mean(gates) < 0.02


def test_gate_opens_and_the_spike_shrinks_to_the_noise():
    stream = SpikedStream(32, 128, theta_squared=25)
    outputs = [stream.filter_samples(stream.draw_samples()) for _ in range(60)]
    assert stream.gate > 0.99
    assert stream.state["oja_eigenvector"][0, 0, 0].abs() > 0.9
    assert outputs[-1][..., 0].square().mean() < 3
    assert outputs[-1][..., 1:].square().mean() == pytest.approx(1, abs=0.1)


def test_critical_sample_count_matches_the_published_formula():
    ratio, width = 1 + torch.tensor([0.2, 0.5, 2.0]), torch.tensor(512.0)
    critical_counts = oja.compute_critical_sample_count(ratio, width, 1.0)
    assert critical_counts.tolist() == [math.inf, math.inf, pytest.approx(512 * math.log(512) / 3)]
    state = oja.GateState(
        ratio_history=None, ratio=ratio, measurement_count=None, sample_count=critical_counts[2], gate=None
    )
    assert oja.compute_gate(state, width, 1.0, 0.25).tolist() == [0, 0, 0.5]


def test_one_outlier_does_not_open_the_gate():
    stream = SpikedStream(32, 64, theta_squared=0)
    for _ in range(50):
        stream.filter_samples(stream.draw_samples())
    stream.filter_samples(stream.draw_samples() + 1e3 * stream.state["oja_eigenvector"])
    assert stream.gate == 0
