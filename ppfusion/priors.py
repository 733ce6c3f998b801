"""Priors on sources, mixing weights and kernels: the arguments of the stock programs.

Called with a site's name inside a program, a prior declares its hyperparameters and returns the
site's distribution. Its other methods serve coordinate ascent, where `hyper` holds the same
hyperparameters on a log scale, so that they can be extrapolated.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import gammaln
from jaxtyping import Float
from numpyro.distributions import constraints
from scipy import special

from ppfusion.distributions import PieceMixture, Pieces
from ppfusion.distributions.quadrature import compute_outline
from ppfusion.distributions.scalar import ScalarDensity
from ppfusion.distributions.tilt import Tilted
from ppfusion.guide import Posterior, get_tilted_family, make_factor, make_gamma_factor
from ppfusion.validation import validate_choice

# Gamma(shape, rate), weak for data of unit size. The paper's improper one cannot be sampled.
SCALE_PRIOR = (1.0, 0.1)


@dataclass(frozen=True)
class MixtureConfig:
    """Limits on the fitted pieces of a mixture prior."""

    min_scale: float = 1e-7
    """A piece this much narrower than the data is indistinguishable from a point mass."""
    min_count: float = 1e-6
    """A piece with a lower expected count keeps its scale, and a weight above zero."""


MIXTURE_CONFIG = MixtureConfig()

type Hyper = dict[str, Array]


class SufficientStatistics(NamedTuple):
    """Expected sums over a site's entries, with the prior's pieces along the last axis."""

    entry_count: Float[Array, "*row piece"]
    """The number of entries."""
    absolute_sum: Float[Array, "*row piece"]
    """The sum of |x|."""
    square_sum: Float[Array, "*row piece"]
    """The sum of x^2."""

    def compute_gamma_coefficients(self, power: int, per_row: bool = False) -> tuple[Array, Array]:
        """Return the coefficients of log(b) and -b in the sum of log p(x | b).

        Here p(x | b) is proportional to exp(-b |x|^power / power). Rows are summed, unless
        `per_row` is set.
        """
        total = self.absolute_sum if power == 1 else self.square_sum
        if per_row:
            return self.entry_count / power, total / power
        piece_count = total.shape[-1]
        count = self.entry_count.reshape(-1, piece_count).sum(0) / power
        return count, total.reshape(-1, piece_count).sum(0) / power


def _build_pieces(weights: Array, inverse_scale: Array, power: int, signed: bool) -> Pieces:
    if power == 1:
        return Pieces(weights, inverse_scale, None, signed)
    return Pieces(weights, jnp.zeros_like(inverse_scale), inverse_scale, signed, gaussian=signed)


def compute_statistics(pieces: Pieces, tilted: Tilted, mask: Array) -> SufficientStatistics:
    """Return sums over the last axis of `tilted`. `mask` is 0 on padding and 1 elsewhere."""
    if tilted.scale_derivatives is not None:
        # Sums a and b for which a * s + b * s^2 / 2 has those derivatives in log(s) at s = 1.
        slope, curvature = tilted.scale_derivatives
        terms = jnp.ones_like(slope), 2 * slope - curvature, curvature - slope
        return SufficientStatistics(*((term * mask).sum(-1, keepdims=True) for term in terms))

    def sum_by_piece(values: list[Array]) -> Array:
        weighted = [
            (component.weight * value * mask).sum(-1)
            for component, value in zip(tilted.components, values)
        ]
        statistics = jnp.stack(weighted, -1)
        # A signed piece has two components, one for each sign.
        return statistics.reshape(*statistics.shape[:-1], -1, pieces.rates.shape[-1]).sum(-2)

    count = sum_by_piece([jnp.ones_like(component.scale) for component in tilted.components])
    squares = jnp.zeros_like(count)
    if pieces.precisions is not None:
        squares = sum_by_piece(
            [component.mean**2 + component.variance for component in tilted.components]
        )
    total = sum_by_piece([component.mean for component in tilted.components])
    return SufficientStatistics(count, total, squares)


def update_gamma(prior: tuple[Any, Any], count: Array, total: Array) -> tuple[Array, Array, Array]:
    """Return the optimal Gamma q(b) for the terms count * log(b) - total * b (eqs. 15, 17).

    Args:
        prior: The shape and rate of the Gamma prior on b.
        count: The coefficient of log(b).
        total: The coefficient of -b.

    Returns:
        The shape and rate of q, and the expectation of the terms minus KL(q || prior).
    """
    prior_shape, prior_rate = prior
    shape = prior_shape + count
    rate = prior_rate + total
    normaliser = prior_shape * jnp.log(prior_rate) - gammaln(prior_shape)
    return shape, rate, normaliser + gammaln(shape) - shape * jnp.log(rate)


def compute_gamma_kl(shape: Any, rate: Any, prior: tuple[Any, Any]) -> float:
    """Return the summed KL divergence of Gamma(shape, rate) from the Gamma `prior`, in NumPy."""
    prior_shape, prior_rate = prior
    kl = (shape - prior_shape) * special.digamma(shape) + shape * (prior_rate / rate - 1)
    kl += prior_shape * np.log(rate / prior_rate)
    kl += special.gammaln(prior_shape) - special.gammaln(shape)
    return float(np.sum(kl))


@dataclass(frozen=True)
class Prior:
    """A prior with no hyperparameters. A subclass that defines `pieces` works in every method."""

    per_source: ClassVar[bool] = False
    has_units: ClassVar[bool] = False
    """Whether the prior is stated in the user's units, so that results must keep its scale."""

    def pieces(self, hyper: Hyper) -> Pieces:
        """Return the density of one entry, given the log hyperparameters `hyper`."""
        raise NotImplementedError

    def __call__(self, name: str, num_sources: int = 1) -> dist.Distribution:
        """Declare the hyperparameters of the site `name`, and return an entry's distribution."""
        return PieceMixture(self.pieces({}))

    @property
    def signed(self) -> bool:
        """Whether entries may be negative."""
        return _has_signed_pieces(self)

    def select_row_scales(self, rows: Float[np.ndarray, "row entry"]) -> Float[np.ndarray, "row 1"]:
        """Return the divisors that give each of `rows` the size that this prior expects."""
        return np.asarray(np.sqrt(np.mean(rows**2, axis=1, keepdims=True)) + 1e-12)

    def initialize_hyper(self, size: float = 1.0) -> dict[str, np.ndarray]:
        """Return log hyperparameters that suit entries of magnitude `size`."""
        return {}

    def broadcast_hyper(self, hyper: dict[str, np.ndarray], count: int) -> dict[str, np.ndarray]:
        """Return `hyper` for a site with `count` sources."""
        if not self.per_source:
            return hyper
        return {name: np.full((count, 1), np.median(value)) for name, value in hyper.items()}

    def extract_hyper(self, name: str, values: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return the log hyperparameters of the site `name` from a fit's params and means."""
        return {}

    def update_hyper(self, hyper: Hyper, statistics: SufficientStatistics) -> tuple[Hyper, Array]:
        """Return updated hyperparameters, and the ELBO term beyond the entries' KL at `hyper`."""
        return hyper, jnp.zeros(())

    def build_posterior(
        self,
        name: str,
        hyper: Hyper,
        statistics: SufficientStatistics,
        linear: Array,
        precision: Array,
    ) -> Posterior:
        """Return the guide's factors for a site that `linear` and `precision` tilted."""
        pieces = self.pieces(hyper)
        arguments = {"weights": pieces.weights, "rates": pieces.rates}
        if pieces.precisions is not None:
            arguments["precisions"] = pieces.precisions
        arguments |= {"loc": linear / precision, "scale": precision**-0.5}
        return make_factor(name, "signed_mixture" if pieces.signed else "mixture", **arguments)


@lru_cache
def _has_signed_pieces(prior: Prior) -> bool:
    """Trace `prior.pieces`, which takes milliseconds and is needed for every initial state."""
    return bool(jax.eval_shape(prior.pieces, prior.initialize_hyper()).signed)


@dataclass(frozen=True)
class _GammaScalePrior(Prior):
    """exp(-b |x|^power / power), where b is a latent site with a Gamma prior (eqs. 2-3).

    On mixing weights, `per_source` gives each source a b of its own.
    """

    per_source: bool = False  # type: ignore[misc]

    power: ClassVar[int]
    mirrored: ClassVar[bool]

    def _get_site_name(self, name: str) -> str:
        return f"{name}_{'rate' if self.power == 1 else 'precision'}"

    def _sample_inverse_scale(self, name: str, num_sources: int) -> Array:
        shape = [num_sources] if self.per_source else []
        hyperprior = dist.Gamma(*SCALE_PRIOR).expand(shape).to_event()
        return jnp.asarray(numpyro.sample(self._get_site_name(name), hyperprior))

    def extract_hyper(self, name: str, values: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {"inverse_scale": np.log(values[self._get_site_name(name)])[..., None]}

    def initialize_hyper(self, size: float = 1.0) -> dict[str, np.ndarray]:
        return {"inverse_scale": np.full(1, -self.power * np.log(size))}

    def pieces(self, hyper: Hyper) -> Pieces:
        inverse_scale = jnp.exp(hyper["inverse_scale"])
        return _build_pieces(jnp.ones_like(inverse_scale), inverse_scale, self.power, self.mirrored)

    def update_hyper(self, hyper: Hyper, statistics: SufficientStatistics) -> tuple[Hyper, Array]:
        count, total = statistics.compute_gamma_coefficients(self.power, self.per_source)
        shape, rate, terms = update_gamma(SCALE_PRIOR, count, total)
        previous_terms = count * hyper["inverse_scale"] - total * jnp.exp(hyper["inverse_scale"])
        return {"inverse_scale": jnp.log(shape / rate)}, (terms - previous_terms).sum()

    def build_posterior(
        self,
        name: str,
        hyper: Hyper,
        statistics: SufficientStatistics,
        linear: Array,
        precision: Array,
    ) -> Posterior:
        count, total = statistics.compute_gamma_coefficients(self.power, self.per_source)
        hyperposterior = make_gamma_factor(
            self._get_site_name(name), SCALE_PRIOR[0] + count[0], SCALE_PRIOR[1] + total[0]
        )
        inverse_scale = np.exp(hyper["inverse_scale"][0])
        if self.power == 2:
            precision = precision + inverse_scale
        elif self.mirrored:
            return hyperposterior | super().build_posterior(
                name, hyper, statistics, linear, precision
            )
        else:
            linear = linear - inverse_scale
        family = "normal" if self.mirrored else "rectified"
        return hyperposterior | make_factor(
            name, family, loc=linear / precision, scale=precision**-0.5
        )


class HalfLaplace(_GammaScalePrior):
    """An exponential prior on x >= 0, whose rate is the latent site `<name>_rate`."""

    power = 1
    mirrored = False

    def __call__(self, name: str, num_sources: int = 1) -> dist.Distribution:
        return dist.Exponential(self._sample_inverse_scale(name, num_sources))


class Laplace(_GammaScalePrior):
    """A Laplace prior about zero, whose rate is the latent site `<name>_rate`."""

    power = 1
    mirrored = True

    def __call__(self, name: str, num_sources: int = 1) -> dist.Distribution:
        return dist.Laplace(0.0, 1 / self._sample_inverse_scale(name, num_sources))


class HalfNormal(_GammaScalePrior):
    """A Gaussian prior on x >= 0, whose precision is the latent site `<name>_precision`."""

    power = 2
    mirrored = False

    def __call__(self, name: str, num_sources: int = 1) -> dist.Distribution:
        return dist.HalfNormal(self._sample_inverse_scale(name, num_sources) ** -0.5)


class Normal(_GammaScalePrior):
    """A Gaussian prior about zero, whose precision is the latent site `<name>_precision`."""

    power = 2
    mirrored = True

    def __call__(self, name: str, num_sources: int = 1) -> dist.Distribution:
        return dist.Normal(0.0, self._sample_inverse_scale(name, num_sources) ** -0.5)


@dataclass(frozen=True)
class _MixturePrior(Prior):
    """Pieces of one shape and several scales. As in the paper, both fields are point estimates.

    Attributes:
        weights: The initial mixture weights.
        scales: The initial scales, for data of unit size.
        mirrored: Allow negative entries, by mirroring the pieces about zero.
    """

    weights: tuple[float, ...] = (0.6, 0.2, 0.2)
    scales: tuple[float, ...] = (0.01, 0.3, 2.0)
    mirrored: bool = False

    power: ClassVar[int]

    def __call__(self, name: str, num_sources: int = 1) -> dist.Distribution:
        weights: Any = jnp.array(self.weights)
        inverse_scale: Any = jnp.array(self.scales) ** -self.power
        weights = numpyro.param(f"{name}.weights", weights, constraint=constraints.simplex)
        argument = "rates" if self.power == 1 else "precisions"
        inverse_scale = numpyro.param(
            f"{name}.{argument}", inverse_scale, constraint=constraints.positive
        )
        return PieceMixture(_build_pieces(weights, inverse_scale, self.power, self.mirrored))

    def initialize_hyper(self, size: float = 1.0) -> dict[str, np.ndarray]:
        inverse_scale = -self.power * np.log(size * np.array(self.scales))
        return {"weights": np.log(self.weights), "inverse_scale": inverse_scale}

    def extract_hyper(self, name: str, values: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        inverse_scale = values[f"{name}.{'rates' if self.power == 1 else 'precisions'}"]
        return {
            "weights": np.log(values[f"{name}.weights"]),
            "inverse_scale": np.log(inverse_scale),
        }

    def pieces(self, hyper: Hyper) -> Pieces:
        inverse_scale = jnp.minimum(
            jnp.exp(hyper["inverse_scale"]), MIXTURE_CONFIG.min_scale**-self.power
        )
        return _build_pieces(
            jax.nn.softmax(hyper["weights"]), inverse_scale, self.power, self.mirrored
        )

    def update_hyper(self, hyper: Hyper, statistics: SufficientStatistics) -> tuple[Hyper, Array]:
        """Apply eqs. 30-31 without their pseudo-counts, which could decrease the ELBO."""
        count, total = statistics.compute_gamma_coefficients(self.power)
        min_count = MIXTURE_CONFIG.min_count
        upper_limit = -self.power * np.log(MIXTURE_CONFIG.min_scale)
        inverse_scale = jnp.minimum(jnp.log(count / total), upper_limit)
        updated = {
            "weights": jnp.log((count + min_count) / (count + min_count).sum()),
            "inverse_scale": jnp.where(count > min_count, inverse_scale, hyper["inverse_scale"]),
        }
        return updated, jnp.zeros(())


class LaplaceMixture(_MixturePrior):
    """The paper's prior on pixels (eq. 4). The default pieces are zero, faint and bright."""

    power = 1


class NormalMixture(_MixturePrior):
    """A mixture of Gaussians centred on zero. A narrow and a wide one make a spike and slab."""

    power = 2


@dataclass(frozen=True)
class Fixed(Prior):
    """Constant pieces, with the fields of `Pieces`. A user's own prior is saved in this form."""

    weights: tuple[float, ...]
    rates: tuple[float, ...]
    precisions: tuple[float, ...] | None = None
    mirrored: bool = False

    def pieces(self, hyper: Hyper) -> Pieces:
        precisions = None if self.precisions is None else jnp.array(self.precisions)
        return Pieces(jnp.array(self.weights), jnp.array(self.rates), precisions, self.mirrored)


@dataclass(frozen=True)
class ScalarPrior(Prior):
    """Any continuous scalar NumPyro distribution, as `resolve_prior` wraps it."""

    density: ScalarDensity

    has_units = True

    def __call__(self, name: str, num_sources: int = 1) -> dist.Distribution:
        return self.density.build_distribution()

    @property
    def signed(self) -> bool:
        return self.density.low < 0

    @property
    def _limits_scale(self) -> bool:
        """Whether rescaling an entry can move it out of the support."""
        return any(0 < abs(bound) < np.inf for bound in self.density.bounds)

    def pieces(self, hyper: Hyper) -> Pieces:
        # The coefficients multiply the sums of `compute_statistics`. NaN rejects scale moves.
        coefficient = jnp.full(1, jnp.nan if self._limits_scale else 1.0)
        return Pieces(jnp.ones(1), coefficient, coefficient, self.signed, density=self.density)

    def select_row_scales(self, rows: Float[np.ndarray, "row entry"]) -> Float[np.ndarray, "row 1"]:
        limit = np.abs(self.density.bounds).max()
        if limit < np.inf:
            return np.asarray(np.abs(rows).max(1, keepdims=True) / limit + 1e-12)
        return np.asarray(
            super().select_row_scales(rows) / compute_outline(self.density).typical_size
        )

    def build_posterior(
        self,
        name: str,
        hyper: Hyper,
        statistics: SufficientStatistics,
        linear: Array,
        precision: Array,
    ) -> Posterior:
        family = get_tilted_family(self.density)
        return make_factor(name, family, loc=linear / precision, scale=precision**-0.5)


type PriorOption = str | Prior | dist.Distribution

NAMED: dict[str, Prior] = {
    "sparse": LaplaceMixture(),
    "signed_sparse": LaplaceMixture(mirrored=True),
    "half_laplace": HalfLaplace(),
    "per_source": HalfLaplace(per_source=True),
    "laplace": Laplace(),
    "half_normal": HalfNormal(),
    "normal": Normal(),
    "spike_and_slab": NormalMixture((0.7, 0.3), (0.01, 2.0)),
    "signed_spike_and_slab": NormalMixture((0.7, 0.3), (0.01, 2.0), mirrored=True),
}


def resolve_prior(name: str, prior: PriorOption, unit: float = 1.0) -> Prior:
    """Return the prior that an option selects.

    Args:
        name: The name of the option, for error messages.
        prior: A key of `NAMED`, a `Prior`, or a scalar NumPyro distribution in the user's units.
        unit: The value in the user's units that is 1 in the program. It applies to a distribution.

    Raises:
        ValueError: The key is unknown, the distribution is not scalar, continuous and proper, or
            the option does not support `per_source`.
    """
    if isinstance(prior, dist.Distribution):
        density = ScalarDensity.from_distribution(name, prior)
        return ScalarPrior(replace(density, unit=float(unit)))
    if not isinstance(prior, Prior):
        prior = NAMED[validate_choice(name, prior, NAMED)]
    if prior.per_source and (name != "mixing_prior" or isinstance(prior, Laplace)):
        raise ValueError(
            f"{name} cannot be {prior!r}. One scale per source (per_source=True) is supported "
            "only on mixing_prior, and not with Laplace."
        )
    return prior


def get_prior_name(prior: Prior) -> str:
    """Return the key in `NAMED` of the same kind of prior, or else the name of its class."""
    if isinstance(prior, ScalarPrior):
        return prior.density.description

    def get_kind(candidate: Prior) -> tuple[type, bool | None, bool]:
        return type(candidate), getattr(candidate, "mirrored", None), candidate.per_source

    names = {get_kind(stock_prior): name for name, stock_prior in NAMED.items()}
    return names.get(get_kind(prior), type(prior).__name__)
