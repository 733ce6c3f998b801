"""Metropolis sampling of the rotation R in (mixing @ R) @ (inverse(R) @ sources).

The likelihood does not depend on R. The target is the program's two priors along that orbit, with
the noise of each factor integrated out. A transfer moves a fraction of one source's weights to
another, which keeps each channel's total, and changes two columns of weights and one source.
Differences between positions from the warmup (ter Braak and Vrugt 2008) follow the ridges along
which the rotation and the shape of the weights change together.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array, lax
from jaxtyping import Float

from ppfusion.compilation.programs import compile_program
from ppfusion.distributions import proportions, smooth
from ppfusion.inference.coordinate_ascent import ArrayLeaf
from ppfusion.joint_priors import Proportions, Smooth
from ppfusion.separation.rotation.config import SamplerConfig
from ppfusion.separation.rotation.subspace import Subspace

CONFIG = SamplerConfig()


class RotationDraws(NamedTuple):
    """Draws of the rotation and of the hyperparameters of `Proportions`."""

    rotations: Float[np.ndarray, "draw source source"]
    hyper: Float[np.ndarray, "draw source+1"]


class Target(NamedTuple):
    """The factors before the rotation. Each noise covariance is a matrix times a local scale."""

    mixing: ArrayLeaf
    """Shape (source, channel), padded."""
    mixing_covariance: ArrayLeaf
    mixing_noise_scale: ArrayLeaf
    channel_mask: ArrayLeaf
    sources: ArrayLeaf
    """Shape (source, window, point)."""
    source_covariance: ArrayLeaf
    source_noise_scale: ArrayLeaf
    second_moment: ArrayLeaf
    prior_covariance: ArrayLeaf
    negative_tolerance: ArrayLeaf
    zero_tolerance: ArrayLeaf
    window_log_odds: ArrayLeaf
    point_weight: ArrayLeaf


class Proposals(NamedTuple):
    """The random numbers of each sweep. All but the first three have a chain axis."""

    zero_sd: ArrayLeaf
    is_adapting: ArrayLeaf
    pairs: ArrayLeaf
    transfer_steps: ArrayLeaf
    transfer_thresholds: ArrayLeaf
    steps: ArrayLeaf
    """Changes of the log scales, then of the hyperparameters."""
    partners: ArrayLeaf
    multiples: ArrayLeaf
    """Of the difference between two archived positions."""
    thresholds: ArrayLeaf


def sample_rotations(subspace: Subspace, prior: Smooth, seed: int) -> RotationDraws:
    """Return draws of the rotation of `subspace`, scaled so that the mean total weight is 1."""
    rng = np.random.default_rng(seed)
    channel_count, count = subspace.mixing.shape
    target = build_target(subspace, prior, rng)
    proposals = _draw_proposals(count, int(np.sum(target.channel_mask)), rng)
    scales = scipy.optimize.nnls(subspace.mixing, np.ones(channel_count))[0]
    scales = np.maximum(scales, 0.1 / count / np.abs(subspace.mixing).mean(0))
    initial = np.float32([*np.diag(scales).ravel(), *[0] * count, -2])
    positions = np.asarray(_run_chains(target, initial, proposals))
    sweep_count = len(positions)
    kept = np.linspace(sweep_count // 2, sweep_count - 1, CONFIG.draw_count // CONFIG.chain_count)
    draws = np.concatenate(positions[kept.astype(int)], dtype=float)
    return RotationDraws(draws[:, : count**2].reshape(-1, count, count), draws[:, count**2 :])


def build_target(subspace: Subspace, prior: Smooth, rng: np.random.Generator) -> Target:
    """Return the informative channels, and a few points in each window of the sources."""
    count, pixel_count = subspace.sources.shape
    mixing, covariances = subspace.mixing, subspace.mixing_covariance
    # The harmonic mean ignores channels that are missing entirely.
    precision = np.linalg.inv(covariances).mean(0)
    noise_scale = np.sqrt(np.einsum("ckl,kl->c", covariances, precision) / count)
    signal = np.sqrt(np.einsum("ck,kl,cl->c", mixing, precision, mixing) / count) / noise_scale
    is_informative = signal >= min(CONFIG.min_signal_to_noise, np.median(signal))
    channels = rng.permutation(np.flatnonzero(is_informative))[: CONFIG.max_channel_count]
    # Padding lets tables of similar size share a compilation.
    padded = np.resize(channels, max(32, 2 ** (len(channels) - 1).bit_length()))

    window_count = len(prior.negative_tolerances)
    point_count = max(CONFIG.points_per_window, -(-CONFIG.min_point_count // window_count))
    points = np.linspace(0, pixel_count - 1, window_count * point_count).round().astype(int)
    points = points.reshape(window_count, point_count)
    second_moment = subspace.second_moment
    leverage = (subspace.sources * np.linalg.solve(second_moment, subspace.sources)).sum(0) / count
    target = Target(
        mixing=mixing[padded].T,
        mixing_covariance=np.linalg.inv(precision),
        mixing_noise_scale=noise_scale[padded],
        channel_mask=np.arange(len(padded)) < len(channels),
        sources=subspace.sources[:, points],
        source_covariance=subspace.covariance,
        source_noise_scale=np.sqrt((subspace.local_variance / subspace.variance).mean(0))[points],
        second_moment=second_moment,
        prior_covariance=subspace.factor @ subspace.factor.T,
        negative_tolerance=np.array(prior.negative_tolerances)[:, None],
        zero_tolerance=prior.zero_tolerance,
        window_log_odds=smooth.compute_window_log_odds(leverage[points].mean(1)),
        point_weight=min(1.0, prior.pixel_weight * pixel_count / points.size),
    )
    return Target(*(np.asarray(value, np.float32) for value in target))


def _draw_proposals(count: int, channel_count: int, rng: np.random.Generator) -> Proposals:
    sweep_count = CONFIG.sweep_counts[count > CONFIG.small_source_count]
    shape = sweep_count, CONFIG.chain_count
    sweeps = np.arange(sweep_count)
    pairs = np.argwhere(~np.eye(count, dtype=bool))

    def draw_normal(size: int) -> np.ndarray:
        return rng.normal(size=(*shape, size))

    def draw_log_uniform(limits: tuple[float, float], size: int) -> np.ndarray:
        low, high = limits
        return np.asarray(low * (high / low) ** rng.random((*shape, size)))

    # The joint moves: none, which evaluates the density; the scales; the hyperparameters; and
    # the differences.
    move_count = 3 + CONFIG.difference_move_count
    steps = np.zeros((move_count, *shape, 2 * count + 1), np.float32)
    steps[1, ..., :count] = draw_normal(count) * draw_log_uniform(CONFIG.scale_step_limits, 1)
    steps[2, ..., count:-1] = (
        2 * (draw_normal(count) + draw_normal(1)) / (channel_count * count) ** 0.5
    )
    steps[2, ..., -1:] = 0.7 * draw_normal(1)
    multiples = draw_log_uniform(CONFIG.difference_limits, move_count) * (np.arange(move_count) > 2)
    thresholds = -rng.standard_exponential((*shape, move_count), np.float32)
    thresholds[..., 0] = -np.inf
    annealing = np.maximum(1 - sweeps / (CONFIG.annealing_fraction * sweep_count), 0) ** 2
    transfer_steps = draw_log_uniform(CONFIG.transfer_step_limits, len(pairs))
    is_adapting = (sweeps < sweep_count // 2) & ((sweeps + 1) % CONFIG.adaptation_interval == 0)
    return Proposals(
        zero_sd=np.float32(proportions.ZERO_FRACTION_SD + CONFIG.initial_zero_sd * annealing),
        is_adapting=is_adapting,
        pairs=pairs[np.argsort(rng.random((sweep_count, len(pairs))))],
        transfer_steps=np.float32(transfer_steps * draw_normal(len(pairs))),
        transfer_thresholds=-rng.standard_exponential((*shape, len(pairs)), np.float32),
        steps=np.moveaxis(steps, 0, 2),
        partners=rng.integers(CONFIG.archive_size, size=(*shape, move_count, 2)),
        multiples=np.float32(multiples),
        thresholds=thresholds,
    )


def _compute_totals(target: Target, rotation: Array) -> Float[Array, " channel"]:
    """Return each channel's total weight, or its noise if that is larger."""
    row_sums = rotation.sum(1)
    noise_sd = jnp.sqrt(row_sums @ target.mixing_covariance @ row_sums)
    return jnp.maximum(row_sums @ target.mixing, noise_sd * target.mixing_noise_scale)


def _score_columns(
    target: Target, zero_sd: Array, rotation: Array, hyper: Array, indices: Array
) -> Array:
    """Return the log prior of the fractions of each source in `indices`."""
    columns, concentration = rotation.T[indices], Proportions.compute_concentration(hyper)
    totals = _compute_totals(target, rotation)
    noise_sd = jnp.sqrt(((columns @ target.mixing_covariance) * columns).sum(1, keepdims=True))
    log_densities = proportions.compute_fraction_log_density(
        columns @ target.mixing / totals,
        concentration[indices, None],
        concentration.sum(),
        hyper[-1],
        noise_sd * target.mixing_noise_scale / totals,
        zero_sd,
    )
    return jnp.asarray(log_densities @ target.channel_mask)


def _score_source(target: Target, row: Float[Array, " source"]) -> Array:
    """Return the terms of the smooth prior for the source `row @ sources`."""
    power = row @ target.second_moment @ row
    values = jnp.tensordot(row, target.sources, 1) / jnp.sqrt(power)
    variance = row @ target.source_covariance @ row / power * target.source_noise_scale**2
    log_nonnegative = smooth.log_soft_step(
        values / jnp.sqrt(variance + target.negative_tolerance**2)
    )
    zero_variance = variance + target.zero_tolerance**2
    log_zero = -0.5 * (
        values**2 / zero_variance + jnp.log(zero_variance / target.zero_tolerance**2)
    )
    log_potential = smooth.compute_window_log_potential(
        target.point_weight * log_nonnegative.sum(1),
        target.point_weight * log_zero.sum(1),
        jnp.asarray(target.window_log_odds),
    )
    log_variance = jnp.log(row @ target.prior_covariance @ row)
    # This is the source's part of the density of the correlation matrix.
    return log_potential.sum() - (len(row) + 1) / 2 * log_variance


def _score_mixing(target: Target, zero_sd: Array, rotation: Array, hyper: Array) -> Array:
    """Return the log prior of all weights and hyperparameters, with the Jacobian of the weights."""
    totals = _compute_totals(target, rotation)
    concentration, mask = Proportions.compute_concentration(hyper), jnp.asarray(target.channel_mask)
    return jnp.asarray(
        _score_columns(target, zero_sd, rotation, hyper, jnp.arange(len(rotation))).sum()
        + proportions.compute_total_log_density(totals, concentration, mask)
        + Proportions.compute_hyper_log_density(hyper)
    )


def compute_log_density(
    target: Target, rotation: Array, hyper: Array, zero_sd: Any = proportions.ZERO_FRACTION_SD
) -> Array:
    """Return the log of the target, up to a constant, with respect to the Haar measure."""
    source_scores = jax.vmap(partial(_score_source, target))(jnp.linalg.inv(rotation))
    log_determinant = jnp.linalg.slogdet(rotation)[1]
    return jnp.asarray(
        source_scores.sum()
        + _score_mixing(target, zero_sd, rotation, hyper)
        + _get_determinant_power(target) * log_determinant
    )


def _get_determinant_power(target: Target) -> Array:
    """Return the power of det(R): the weights' Jacobian, and the prior on the correlation."""
    return jnp.sum(target.channel_mask) - (len(target.mixing) + 1)


def _normalize_totals(target: Target, rotation: Array) -> Array:
    """Return the factor that makes the mean total weight 1."""
    totals = _compute_totals(target, rotation)
    return jnp.asarray(jnp.sum(target.channel_mask) / (totals @ target.channel_mask))


def _run_transfers(target: Target, rotation: Array, hyper: Array, proposals: Proposals) -> Array:
    """Return the rotation after a Metropolis transfer between each ordered pair of sources."""
    count = len(rotation)
    identity, zero_sd = jnp.eye(count, dtype=rotation.dtype), jnp.asarray(proposals.zero_sd)

    def apply_transfer(
        state: tuple[Array, ...], proposal: tuple[Array, ...]
    ) -> tuple[ArrayLeaf, None]:
        rotation, unmixing, source_scores, column_scores = state
        pair, step, threshold = proposal
        donor, recipient, fraction = pair[0], pair[1], -jnp.expm1(-step)
        moved = jnp.outer(fraction * rotation[:, donor], identity[recipient] - identity[donor])
        row = (unmixing[donor] - fraction * unmixing[recipient]) * jnp.exp(step)
        source_change = _score_source(target, row) - source_scores[donor]
        column_changes = _score_columns(target, zero_sd, rotation + moved, hyper, pair)
        column_changes -= column_scores[pair]
        log_ratio = source_change + column_changes.sum() - _get_determinant_power(target) * step
        proposed = (
            rotation + moved,
            unmixing + jnp.outer(identity[donor], row - unmixing[donor]),
            source_scores + identity[donor] * source_change,
            column_scores + column_changes @ identity[pair],
        )
        return jax.tree.map(partial(jnp.where, threshold < log_ratio), proposed, state), None

    unmixing = jnp.linalg.inv(rotation)
    state = (
        rotation,
        unmixing,
        jax.vmap(partial(_score_source, target))(unmixing),
        _score_columns(target, zero_sd, rotation, hyper, jnp.arange(count)),
    )
    transfers = proposals.pairs, proposals.transfer_steps, proposals.transfer_thresholds
    return jnp.asarray(lax.scan(apply_transfer, state, transfers)[0][0])


def _run_sweep(
    target: Target, archive: Array, position: Array, proposals: Proposals
) -> tuple[Array, Array]:
    """Return one chain's position (the flat rotation, then `hyper`) and its log density."""
    count = len(target.mixing)

    def unpack_position(position: Array) -> tuple[Array, Array]:
        return position[: count**2].reshape(count, count), position[count**2 :]

    def apply_joint_move(
        state: tuple[Array, ...], proposal: tuple[Array, ...]
    ) -> tuple[ArrayLeaf, None]:
        position, log_density, log_determinant = state
        step, partners, multiple, threshold = proposal
        rotation, hyper = unpack_position(
            position + multiple * (archive[partners[0]] - archive[partners[1]])
        )
        # A sum is symmetric under the flat measure, and a product under the Haar measure.
        log_ratio = count * (log_determinant - jnp.linalg.slogdet(rotation)[1])
        rotation, hyper = rotation * jnp.exp(step[:count]), hyper + step[count:]
        rotation *= _normalize_totals(target, rotation)
        new_density = compute_log_density(target, rotation, hyper, proposals.zero_sd)
        is_accepted = (threshold < log_ratio + new_density - log_density) | (threshold == -jnp.inf)
        proposed = jnp.append(rotation, hyper), new_density, jnp.linalg.slogdet(rotation)[1]
        return jax.tree.map(partial(jnp.where, is_accepted), proposed, state), None

    rotation, hyper = unpack_position(position)
    position = jnp.append(_run_transfers(target, rotation, hyper, proposals), hyper)
    moves = proposals.steps, proposals.partners, proposals.multiples, proposals.thresholds
    (position, log_density, _), _ = lax.scan(
        apply_joint_move, (position, *jnp.zeros(2, position.dtype)), moves
    )
    return position, log_density


@compile_program()
def _run_chains(target: Target, initial: ArrayLeaf, proposals: Proposals) -> Array:
    """Return the position of every chain after every sweep."""
    chain_axes = Proposals(None, None, None, 0, 0, 0, 0, 0, 0)
    sweep_chains = jax.vmap(partial(_run_sweep, target), (None, 0, chain_axes))
    restart_gap = CONFIG.restart_gap_per_source * len(target.mixing)

    def advance_chains(state: tuple[Array, Array], proposal: Proposals) -> tuple[ArrayLeaf, Array]:
        positions, archive = state
        positions, log_densities = sweep_chains(archive, positions, proposal)
        is_lost = proposal.is_adapting & (log_densities < jnp.median(log_densities) - restart_gap)
        positions = jnp.where(is_lost[:, None], positions[log_densities.argmax()], positions)
        updated = jnp.vstack([positions, archive[: -len(positions)]])
        return (positions, jnp.where(proposal.is_adapting, updated, archive)), positions

    positions = jnp.tile(initial, (CONFIG.chain_count, 1))
    archive = jnp.tile(initial, (CONFIG.archive_size, 1))
    return jnp.asarray(lax.scan(advance_chains, (positions, archive), proposals)[1])
