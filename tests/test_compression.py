"""Sweeps in the principal subspace of the channels, against sweeps of the whole table."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from ppfusion import priors, simulate
from ppfusion.inference.coordinate_ascent import SolverConfig, enable_high_precision
from ppfusion.inference.factorization import eliminate_backward
from ppfusion.noise import GaussianNoise
from ppfusion.separation.layout import BlockLayout
from ppfusion.separation.solver import SeparationSolver
from ppfusion.separation.table import Table
from ppfusion.separation.updates import update_pixels

SHAPE = 50, 1400


def create_table(y, **options):
    return Table(y, float(y.std()), priors.HalfLaplace(), priors.HalfLaplace(), **options)


@pytest.mark.parametrize(
    ("noise_shape", "has_baseline"), [((SHAPE[0], 1), False), ((1, SHAPE[1]), True)]
)
def test_exact_compressed_update_equals_the_plain_one(noise_shape, has_baseline):
    rng = np.random.default_rng(0)
    options = {"noise_model": GaussianNoise(rng.uniform(0.5, 2, noise_shape))}
    if has_baseline:
        options |= {"basis": rng.random((2, SHAPE[1])), "baseline": rng.random((2, SHAPE[0]))}
    table = create_table(simulate.spectra(0, 3, *SHAPE).y, **options)
    solver = SeparationSolver(table, 3, SolverConfig(), np.float64)
    state = next(solver.initialize_states(3))
    # Random weights lie mostly outside the subspace.
    mixing = state.mixing * rng.uniform(0, 2, state.mixing.shape)
    state = state._replace(mixing=mixing, mixing_variance=0.1 * mixing**2)
    with enable_high_precision():
        expected, actual = (
            jax.device_get(jax.jit(update_pixels)(replace(solver.data, compression=value), state))
            for value in (None, solver.compression)
        )
    assert solver.compression.coordinates.shape[1] == 16
    total = expected.sums.squared_residual.sum(keepdims=True)
    expected = expected._replace(sums=expected.sums._replace(squared_residual=total))
    for pair in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-6, atol=1e-7)


def test_subspace_includes_a_source_in_one_pixel():
    rng = np.random.default_rng(0)
    y = simulate.spectra(0, 3, 50, 100_000).y
    spectrum = rng.exponential(size=50)
    y[:, 7] += 0.08 * y.std() * spectrum  # Its energy is a third of the noise edge's.
    solver = SeparationSolver(create_table(y), 3, SolverConfig())
    inside = np.asarray(solver.compression.encoder) @ spectrum
    assert inside @ inside > 0.9 * spectrum @ spectrum


@pytest.mark.parametrize("shapes", [[(27, 290), (30, 320)], [(100, 2100), (110, 2400)]])
def test_similar_tables_share_a_layout(shapes):
    layouts = [BlockLayout.from_table(create_table(np.ones(s)), np.float32) for s in shapes]
    assert layouts[0] == replace(layouts[1], num_pixels=shapes[0][1])


@pytest.mark.parametrize("seed", range(3))
def test_backward_elimination_equals_refitting_without_each_lowest_source(seed):
    rng = np.random.default_rng(seed)
    basis = 3 * (rng.random((12, 5)) + 1)
    targets = basis @ rng.gamma(0.3, 1, (5, 60)) + rng.normal(size=(12, 60))
    covariance = np.linalg.inv(basis.T @ basis)
    result = eliminate_backward(covariance @ basis.T @ targets, covariance, 1.0)

    expected = np.zeros_like(result)
    for pixel, target in enumerate(targets.T):
        support = list(range(5))
        while support:
            columns = basis[:, support]
            estimates = np.linalg.lstsq(columns, target)[0]
            scores = estimates / np.diag(np.linalg.inv(columns.T @ columns)) ** 0.5
            if scores.min() >= 1:
                expected[support, pixel] = estimates
                break
            del support[scores.argmin()]
    assert 0.2 < np.mean(expected == 0) < 0.9
    np.testing.assert_allclose(result, expected, atol=1e-8)
