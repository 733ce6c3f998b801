"""The observed site that the programs share."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float
from numpyro.distributions import constraints

from ppfusion.noise import NoiseModel, create_noise_model


def observe(
    likelihood: dist.Distribution,
    y: ArrayLike | None,
    clipped: Bool[np.ndarray, "channel *grid"] | None = None,
) -> None:
    """Declare the observed site `y`, masking the cells that are NaN.

    Args:
        likelihood: The distribution of each cell.
        y: The data, or None to simulate them.
        clipped: Cells whose true reading exceeds `y` by the latent site `excess`. Its prior is
            flat, so integrating it out leaves the probability of exceeding `y`.
    """
    if y is not None:
        likelihood, y = likelihood.mask(~jnp.isnan(y)), jnp.nan_to_num(y)
        if clipped is not None:
            flat = dist.ImproperUniform(constraints.nonnegative, (), (int(clipped.sum()),))
            y = y.at[np.nonzero(clipped)].add(numpyro.sample("excess", flat))
    numpyro.sample("y", likelihood, obs=y)


def observe_noisy(
    mean: Float[Array, "channel *grid"],
    y: ArrayLike | None,
    noise: str | NoiseModel = "gaussian",
    noise_scale: Any = 1.0,
    clipped: Bool[np.ndarray, "channel *grid"] | None = None,
    model_error: float = 0.0,
) -> None:
    """Declare the sites of a noise model about `mean`, and the observed site `y`.

    Args:
        mean: The noise-free data.
        y: The data, NaN where missing, or None to simulate them.
        noise: A name in `ppfusion.noise.NOISE_MODELS`, or a model such as `InstrumentNoise`.
        noise_scale: Multiplies the learned level. For "known" it is the standard deviation, and
            for "poisson" the number of counts in one unit of `y`.
        clipped: As for `observe`.
        model_error: A floor on the learned noise level.

    Raises:
        ValueError: `noise` is not a known name.
    """
    model = create_noise_model(noise, noise_scale, model_error)
    observe(model.build_likelihood(mean), None if y is None else model.encode_data(y), clipped)
