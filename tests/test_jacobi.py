from fractions import Fraction

import numpy as np
import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_specprec.algorithms.experimental.signed_inverse import apply_signed_inverse
from hf_specprec.ops import givens, jacobi, kronecker

seeds = st.integers(0, 10_000)


def create_symmetric_blocks(size, seed, count=1, dtype=torch.float64):
    noise = torch.randn(count, size, size, generator=torch.Generator().manual_seed(seed), dtype=dtype)
    return noise + noise.mT


def create_identity_like(blocks):
    return torch.eye(blocks.shape[-1], dtype=blocks.dtype).expand_as(blocks)


def run_jacobi(pivot_order, blocks, basis=None, bits=8, sweeps=1, tolerance=1e-3):
    pivoting = jacobi.Pivoting(bits, tolerance, 0.01, blocks.shape[-1] ** 2 // 2 if pivot_order == "greedy" else None)
    return jacobi.diagonalize(blocks, create_identity_like(blocks) if basis is None else basis, pivoting, sweeps)


parametrize_pivot_order = pytest.mark.parametrize("pivot_order", ["simultaneous", "greedy"])


@given(st.floats(-1e3, 1e3), st.floats(-1e3, 1e3), st.sampled_from([4, 8, 12]))
def test_rounded_rotation_is_exactly_orthogonal(off_diagonal, gap, bits):
    t = Fraction(
        givens.quantize_(givens.compute_half_angle(torch.tensor(off_diagonal), torch.tensor(gap)), bits).item()
    )
    c, s = givens.compute_cosine_sine(t)
    assert c * c + s * s == 1
    assert 2**bits % t.denominator == 0
    assert abs(t) <= 2**0.5 - 1 + 2.0**-bits


@parametrize_pivot_order
@pytest.mark.parametrize("bits", [4, 8, 12, None])
def test_a_single_rotation_matches_the_oracle(pivot_order, bits):
    block = torch.tensor([[[3.0, 1.0], [1.0, -2.0]]], dtype=torch.float64)
    basis, _, _ = run_jacobi(pivot_order, block, bits=bits)
    np.testing.assert_allclose(basis[0].T, oracle.create_givens_matrix(2, 0, 1, block[0].numpy(), bits), atol=1e-12)


@given(st.integers(2, 12), seeds, st.sampled_from([4, 8, 12, None]))
def test_simultaneous_rounds_match_the_oracle(size, seed, bits):
    initial_basis = torch.linalg.qr(create_symmetric_blocks(size, seed + 1, count=2)).Q
    nearly_diagonal = torch.diag(torch.arange(size) - 3.3) + 0.08 * create_symmetric_blocks(size, seed, count=2)
    blocks = initial_basis.mT @ nearly_diagonal @ initial_basis
    basis, diagonal, _ = run_jacobi("simultaneous", blocks, initial_basis, bits, tolerance=0.03)
    for block, initial, actual, values in zip(blocks.numpy(), initial_basis.numpy(), basis, diagonal, strict=True):
        expected = initial.T
        for _ in range(3):
            expected = oracle.run_simultaneous_round(block, expected, 0.03, 0.01, bits)
        np.testing.assert_allclose(actual.T, expected, atol=1e-6)
        np.testing.assert_allclose(values, np.diag(expected.T @ block @ expected), atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rank", [1, 8, 256])
def test_the_cayley_series_does_not_diverge(rank, dtype):
    """Equal diagonal entries require the largest angle of every pair at once."""
    signs = torch.randn(1, 256, rank, generator=torch.Generator().manual_seed(0)).sign()
    blocks, basis = (signs @ signs.mT / rank).to(dtype), None
    for _ in range(6):
        basis, _, _ = run_jacobi("simultaneous", blocks, basis)
        assert torch.linalg.svdvals(basis.float()).min() > 0.9 and torch.linalg.svdvals(basis.float()).max() < 1.01
    assert jacobi.compute_residual(blocks.float(), basis) < 0.5


@given(st.integers(5, 12), seeds, st.sampled_from([4, 8, 12, None]))
def test_greedy_pivots_match_the_oracle(size, seed, bits):
    blocks = create_symmetric_blocks(size, seed, count=2)
    basis, _, _ = jacobi.diagonalize(blocks, create_identity_like(blocks), jacobi.Pivoting(bits, 0.0, 0.01, 8))
    for block, actual in zip(blocks.numpy(), basis, strict=True):
        np.testing.assert_allclose(actual.T, oracle.run_greedy_jacobi(block, np.eye(size), 8, bits), atol=1e-9)


@parametrize_pivot_order
@given(size=st.integers(1, 10), seed=seeds, bits=st.sampled_from([4, 8, 12]))
def test_inertia_is_preserved(pivot_order, size, seed, bits):
    blocks = create_symmetric_blocks(size, seed)
    basis, diagonal, _ = run_jacobi(pivot_order, blocks, bits=bits, sweeps=10)
    expected, rotated_eigenvalues = torch.linalg.eigvalsh(blocks), torch.linalg.eigvalsh(basis @ blocks @ basis.mT)
    assert torch.equal(expected.sign(), rotated_eigenvalues.sign())
    torch.testing.assert_close(rotated_eigenvalues, expected, atol=0, rtol=1e-4)
    # The error of the diagonal is quadratic in the remaining angles, which are below the resolution of `bits`.
    tolerance = expected.abs().max().item() * max(2 * 4.0**-bits * size, 1e-4)
    diagonal, is_resolved = diagonal.sort().values, expected.abs() > tolerance
    torch.testing.assert_close(diagonal, expected, atol=tolerance, rtol=0)
    assert torch.equal(diagonal.sign()[is_resolved], expected.sign()[is_resolved])


@parametrize_pivot_order
@given(size=st.integers(6, 16), seed=seeds)
def test_a_warm_start_converges_to_the_eigenvalues(pivot_order, size, seed):
    blocks = create_symmetric_blocks(size, seed)
    first_basis, _, _ = run_jacobi(pivot_order, blocks, bits=12)
    converged_basis, diagonal, _ = run_jacobi(pivot_order, blocks, first_basis, bits=12, sweeps=10)
    assert jacobi.compute_residual(blocks, converged_basis) < min(0.01, jacobi.compute_residual(blocks, first_basis))
    assert (
        jacobi.compute_residual(blocks, first_basis)
        < jacobi.compute_residual(blocks, create_identity_like(blocks))
        == 1
    )
    torch.testing.assert_close(diagonal.sort().values, torch.linalg.eigvalsh(blocks), atol=0.02, rtol=0)


def test_more_bits_leave_a_smaller_residual():
    blocks = create_symmetric_blocks(32, 0)
    results = [run_jacobi("simultaneous", blocks, bits=bits, sweeps=10, tolerance=0.0)[0] for bits in (4, 8, 12, None)]
    residuals = [jacobi.compute_residual(blocks, basis).item() for basis in results]
    assert all(coarse > 4 * fine for coarse, fine in zip(residuals, residuals[1:], strict=False))


def test_reorthogonalizing_removes_drift():
    drifted = torch.linalg.qr(create_symmetric_blocks(16, 0)).Q + 1e-4 * create_symmetric_blocks(16, 1)
    basis = jacobi.reorthogonalize(drifted)
    assert (basis @ basis.mT - torch.eye(16)).abs().max() < 1e-5 < (drifted @ drifted.mT - torch.eye(16)).abs().max()


def test_signed_inverse_and_its_trust_region():
    values, vectors = torch.linalg.eigh(create_symmetric_blocks(8, 0))
    gradient = create_symmetric_blocks(8, 1)[:, 0]
    expected = vectors[0] @ torch.diag(values[0].sign() / (values[0].abs() + 0.1)) @ vectors[0].T @ gradient[0]
    torch.testing.assert_close(apply_signed_inverse(gradient, vectors.mT, values, 0.1, 1e9)[0], expected)

    clipped = vectors[0].T @ apply_signed_inverse(gradient, vectors.mT, values, 0.1, 0.01)[0]
    torch.testing.assert_close(clipped[values[0] < 0].norm(), 0.01 * gradient.norm())
    torch.testing.assert_close(clipped[values[0] > 0], (vectors[0].T @ expected)[values[0] > 0])


@given(st.integers(1, 20_000), st.integers(1, 20_000), st.integers(1, 800))
def test_blocks_cover_any_side_with_minimal_padding(length, other_length, max_block_size):
    block_count, size = kronecker.partition_side(length, other_length, max_block_size)
    assert size <= max_block_size
    assert length <= block_count * size < length + block_count


def test_block_products_match_dense_ones(monkeypatch):
    monkeypatch.setattr(kronecker, "get_matmul_dtype", lambda device: torch.float64)
    factor, matrix = create_symmetric_blocks(4, 0, count=3), create_symmetric_blocks(12, 1).tril(3)
    dense = torch.block_diag(*factor)
    torch.testing.assert_close(kronecker.precondition(factor[None], matrix, None), dense @ matrix)
    torch.testing.assert_close(kronecker.precondition(None, matrix, factor[None]), matrix @ dense)
    covariance = (matrix @ matrix.mT)[0] * (dense != 0)
    kronecker.update_factor_(estimated_blocks := torch.zeros_like(factor[None]), matrix, torch.ones(1, 1, 1))
    estimate = torch.block_diag(*estimated_blocks[0])
    torch.testing.assert_close(estimate, covariance / covariance.diag().mean())
