"""The observation model that `noise="auto"` selects from."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from scipy import special

from ppfusion.choices import Choice
from ppfusion.distributions.reading import Reading, compute_reading_log_density
from ppfusion.guide import Posterior, Sites, make_factor, make_gamma_factor
from ppfusion.noise import terms as noise_terms
from ppfusion.noise.base import NoiseModel
from ppfusion.noise.precision import noise_prior
from ppfusion.noise.selection import select_terms
from ppfusion.noise.terms import Cells, TermSettings, TermState
from ppfusion.operators import flatten_grid

TERM_DESCRIPTIONS = {
    "shot": "shot noise",
    "channel": "noise level by channel",
    "bin": "noise level by bin",
    "outliers": "outliers",
}


class InstrumentState(NamedTuple):
    """The result of `InstrumentNoise.update`."""

    factors: TermState
    weights: np.ndarray | None
    outlier_mask: np.ndarray | None
    extra_squared_error: float
    elbo_terms: dict[str, float]
    """The sites' terms, and what the likelihood gains over its weighted Gaussian surrogate."""


@dataclass(frozen=True)
class InstrumentNoise(NoiseModel):
    """Read noise, with any of shot noise, levels by channel or bin, and rare outliers.

    Levels are in the program's units. The sites are `noise_precision` and, for the terms in use,
    `noise_shot_logit`, `noise_channel_weight`, `noise_bin_weight` and `noise_outlier_logit`.
    """

    terms: tuple[str, ...] = ()
    """The keys of `TERM_DESCRIPTIONS` that are in the model."""
    step: float = 0.0
    """The quantization step."""
    limits: tuple[float, float] | None = None
    """Readings at or beyond (low, high) are clipped."""
    shot_levels: tuple[float, float] = (0.0, 1.0)
    """Shot noise starts at the first level. `noise_precision` refers to the second."""
    candidates: tuple[str, ...] = ()
    """The terms that `update` adds or removes by the ELBO."""
    gains: tuple[float, ...] = ()
    """The nats that each candidate gained in the last update."""
    holds_terms: bool = False
    """Whether `update` skips the selection."""

    name = "auto"

    @property
    def learns_weights(self) -> bool:  # type: ignore[override]
        selects_terms = self.candidates and not self.holds_terms
        return bool(self.terms or self.step or self.limits or selects_terms)

    @property
    def is_robust(self) -> bool:  # type: ignore[override]
        return "outliers" in self.terms

    @property
    def varies_by_channel(self) -> bool:  # type: ignore[override]
        return "channel" in self.terms

    @property
    def varies_by_bin(self) -> bool:  # type: ignore[override]
        return "bin" in self.terms

    @property
    def varies_by_cell(self) -> bool:
        return "shot" in self.terms or super().varies_by_cell

    @property
    def has_closed_form_elbo(self) -> bool:
        return not ({"shot", "outliers"} & {*self.terms} or self.step or self.limits)

    @property
    def description(self) -> str:
        parts = [TERM_DESCRIPTIONS[term] for term in self.terms]
        parts += ["quantization"] if self.step else []
        parts += ["clipping"] if self.limits else []
        return f"gaussian with {', '.join(parts)}" if parts else "gaussian"

    @property
    def choices(self) -> tuple[Choice, ...]:
        choices = []
        for term, gain in zip(self.candidates, self.gains):
            outcome = (
                ("included", "omitted", gain)
                if term in self.terms
                else ("omitted", "included", -gain)
            )
            choices.append(Choice(TERM_DESCRIPTIONS[term], *outcome, "noise"))
        return tuple(choices)

    def to_option(self) -> Any:
        return replace(
            self, scale=1.0, state=None, model_error=0.0, candidates=(), gains=(), holds_terms=False
        )

    # The program.

    def _compute_sd(self, sites: dict[str, Any], predict: Callable[[], Any], xp: Any) -> Any:
        precision = sites["noise_precision"]
        for name in ("noise_channel_weight", "noise_bin_weight"):
            precision = precision * sites.get(name, 1.0)
        if "shot" in self.terms:
            fraction = 1 / (1 + xp.exp(-sites["noise_shot_logit"]))
            profile = noise_terms.compute_shot_profile(predict(), fraction, self.shot_levels, xp)
            precision = precision / profile
        return self.scale * precision**-0.5

    def build_likelihood(self, mean: Array) -> dist.Distribution:
        config, (channel_count, *grid) = noise_terms.CONFIG, mean.shape
        level = dist.Gamma(config.level_concentration, config.level_concentration)
        site_priors = {
            "channel": ("noise_channel_weight", level.expand((channel_count, *[1] * len(grid)))),
            "bin": ("noise_bin_weight", level.expand((1, *grid))),
            "shot": ("noise_shot_logit", dist.Normal(*config.shot_prior)),
            "outliers": ("noise_outlier_logit", dist.Normal(*config.outlier_prior)),
        }
        sites = {"noise_precision": self.sample_precision(mean.shape)}
        for name, prior in (site_priors[term] for term in self.terms):
            sites[name] = numpyro.sample(name, prior.to_event())
        rate = jax.nn.sigmoid(sites["noise_outlier_logit"]) if self.is_robust else None
        return Reading(
            mean, self._compute_sd(sites, lambda: mean, jnp), rate, self.step, self.limits
        )

    # The fast method.

    @property
    def weights(self) -> np.ndarray | None:
        return super().weights if self.state is None else self.state.weights

    @property
    def outlier_mask(self) -> np.ndarray | None:
        return None if self.state is None else self.state.outlier_mask

    @property
    def extra_squared_error(self) -> float:
        return 0.0 if self.state is None else float(self.state.extra_squared_error)

    @property
    def precision(self) -> float | None:
        return None if self.state is None else float(self.state.factors.precision)

    def update(self, y: np.ndarray, mean: np.ndarray, variance: Any, precision: Any) -> Self:
        """Select the terms and fit them. The `precision` that suits the new weights is refitted.

        Under `model_error`, the terms and any fitted levels are kept: refitted ones would move
        weight into a few cells, to cancel the floor.
        """
        is_observed = ~np.isnan(y)
        arrays = (np.where(is_observed, values, 0) for values in (y, mean, variance))
        scale = np.broadcast_to(self.scale, y.shape) if np.ndim(self.scale) else self.scale
        cells = Cells(*(flatten_grid(values) for values in (*arrays, is_observed, scale)))
        shot_levels, held = self.shot_levels, None
        if self.model_error and self.state is not None:
            held = jax.tree.map(flatten_grid, self.state.factors)
        elif "shot" in self.terms + self.candidates:
            shot_levels = _estimate_shot_levels(cells)
        settings = TermSettings(self.terms, self.step, self.limits, shot_levels, self.model_error)
        gains = dict(zip(self.candidates, self.gains))
        if self.candidates and not (self.model_error or self.holds_terms):
            terms, gains = select_terms(cells, settings, self.candidates)
            settings = settings._replace(terms=terms)
        model = replace(
            self, terms=settings.terms, shot_levels=shot_levels, gains=tuple(gains.values())
        )
        if not (settings.terms or self.step or self.limits):
            return replace(model, state=None)

        def restore_grid(values: np.ndarray) -> np.ndarray:
            grid = y.shape[1:] if values.shape[1] > 1 else (1,) * (y.ndim - 1)
            return values.reshape(len(values), *grid)

        fitted = replace(model, scale=1.0, state=_fit_state(cells, settings, held))
        return replace(fitted.map_arrays(restore_grid), scale=self.scale)

    def hold_terms(self, holds: bool = True) -> Self:
        return replace(self, holds_terms=holds)

    def has_converged(self, previous: NoiseModel) -> bool:
        if not isinstance(previous, InstrumentNoise) or previous.terms != self.terms:
            return False
        if not math.isclose(self.extra_squared_error, previous.extra_squared_error, rel_tol=0.05):
            return False
        if (self.state is None) != (previous.state is None):
            return False
        return self.weights is None or super().has_converged(previous)

    def complete_solution(
        self, posterior: Posterior, means: Sites, terms: dict[str, Any], y: np.ndarray
    ) -> tuple[Posterior, Sites, dict[str, Any]]:
        posterior, means, terms = super().complete_solution(posterior, means, terms, y)
        if self.state is None:
            return posterior, means, terms
        factors, elbo_terms = self.state.factors, self.state.elbo_terms
        terms = terms | elbo_terms | {"likelihood": terms["likelihood"] + elbo_terms["likelihood"]}
        means = dict(means)
        for name, gamma in (("channel", factors.channel), ("bin", factors.bin)):
            if gamma is not None:
                posterior |= make_gamma_factor(f"noise_{name}_weight", *gamma)
                means[f"noise_{name}_weight"] = (gamma[0] / gamma[1]).astype(np.float32)
        for name, logit in (("shot", factors.shot), ("outlier", factors.outliers)):
            if logit is not None:
                site = f"noise_{name}_logit"
                posterior |= make_factor(site, "normal", loc=logit[0], scale=logit[1])
                means[site] = np.asarray(logit[0], np.float32)
        return posterior, means, terms

    # Results.

    def count_clipped(self, get_data: Callable[[], np.ndarray]) -> int:
        if self.limits is None:
            return 0
        y = get_data()
        return int(np.count_nonzero((y <= self.limits[0]) | (y >= self.limits[1])))

    def compute_cell_sd(self, sites: Sites, predict: Callable[[], np.ndarray]) -> np.ndarray:
        return np.asarray(self._compute_sd(dict(sites), predict, np))

    def compute_outlier_probability(self, residuals: np.ndarray, sites: Sites) -> np.ndarray | None:
        if not self.is_robust:
            return None
        logit = float(sites["noise_outlier_logit"])
        return noise_terms.compute_outlier_probability(np.nan_to_num(residuals) ** 2, logit)

    def compute_robust_weights(self, residuals: np.ndarray, sites: Sites) -> Any:
        probability = self.compute_outlier_probability(residuals, sites)
        if probability is None:
            return 1.0
        return noise_terms.compute_robust_weight(residuals**2, probability)

    def compute_log_density(self, y: np.ndarray, mean: np.ndarray, sd: np.ndarray) -> np.ndarray:
        """Return the log density of new readings, at the prior's typical outlier rate."""
        rate = special.expit(noise_terms.CONFIG.outlier_prior[0]) if self.is_robust else None
        return np.asarray(compute_reading_log_density(y, mean, sd, rate))


def _estimate_shot_levels(cells: Cells) -> tuple[float, float]:
    """Return the prediction's lowest level and its mean, which only parameterize the profile."""
    predictions = cells.mean[cells.is_observed]
    dark = float(np.quantile(predictions[:: predictions.size // 2**16 | 1], 0.01))
    return dark, dark + float(np.maximum(predictions - dark, 0).mean()) + 1e-6


def _fit_state(cells: Cells, settings: TermSettings, held: TermState | None) -> InstrumentState:
    factors = noise_terms.fit_terms(cells, settings, held)
    weights, outlier_mask = noise_terms.compute_cell_weights(cells, settings, factors)
    observed_weights = weights * cells.is_observed
    errors = observed_weights * ((cells.y - cells.mean) ** 2 + cells.variance)
    extra_error = 0.0
    if settings.step or settings.limits:
        # The sweep sees neither, so add what makes its update of the precision agree with ours.
        prior_shape, prior_rate = noise_prior(cells.y.size, settings.model_error)
        total_error = (2 * prior_shape + cells.is_observed.sum()) / factors.precision
        extra_error = max(float(total_error - 2 * prior_rate - errors.sum(dtype=float)), 0.0)
    log_heights = np.log(factors.precision * weights / (2 * np.pi)) * cells.is_observed
    surrogate = log_heights.sum(dtype=float) - factors.precision * (
        errors.sum(dtype=float) + extra_error
    )
    elbo_terms = noise_terms.compute_elbo_terms(cells, settings, factors)
    elbo_terms["likelihood"] -= float(surrogate) / 2
    weights = weights if np.ndim(weights) else None
    return InstrumentState(factors, weights, outlier_mask, extra_error, elbo_terms)
