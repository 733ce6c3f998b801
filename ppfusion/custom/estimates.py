"""What an earlier fit says about each of its sites, in the units of its data."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ppfusion.guide import Sites
from ppfusion.results.fit import Fit

# The power of a site's unit in each argument of its factor.
ARGUMENT_EXPONENTS = {"loc": 1, "scale": 1, "width": 1, "rate": -1, "rates": -1, "precisions": -2}
# These arguments have the shape of the site, unless its factor is a mapped Gaussian.
ENTRYWISE_ARGUMENTS = "loc", "scale", "width"
# The power of the data's unit in the sites of separation and deconvolution.
SITE_EXPONENTS = {
    "sources": 1,
    "sources_rate": -1,
    "sources_precision": -2,
    "background": 1,
    "baseline": 1,
    "noise_precision": -2,
}


@dataclass(frozen=True)
class Estimate:
    """The approximate posterior of one site."""

    mean: np.ndarray
    sd: np.ndarray | None = None
    family: str | None = None
    """The family of the factor that it comes from, if any."""
    arguments: Sites = field(default_factory=dict)
    """That factor's arguments."""

    def map_entries(self, function: Any) -> Estimate:
        """Return the estimate with `function`, such as a transposition, applied to each array."""
        entrywise = {k: function(v) for k, v in self.arguments.items() if k in ENTRYWISE_ARGUMENTS}
        sd = None if self.sd is None else function(self.sd)
        return Estimate(function(self.mean), sd, self.family, self.arguments | entrywise)

    def apply_gain(self, gain: Any, offset: Any = 0.0) -> Estimate:
        """Return the estimate of `gain` x + `offset`. Shared arguments use the median `gain`."""
        arguments = {
            name: value * (gain if name in ENTRYWISE_ARGUMENTS else np.median(gain)) ** exponent
            for name, value in self.arguments.items()
            if (exponent := ARGUMENT_EXPONENTS.get(name))
        }
        if "loc" in arguments:
            arguments["loc"] = arguments["loc"] + offset
        sd = None if self.sd is None else self.sd * gain
        mean = self.mean * gain + offset
        return replace(self, mean=mean, sd=sd, arguments=self.arguments | arguments)


def _estimate_site(family: str | None, mean: np.ndarray, arguments: Sites) -> Estimate:
    if family == "gamma":
        return Estimate(mean, mean / np.sqrt(arguments["concentration"]), family, arguments)
    if family in (None, "mapped", "cosine") or not {"loc", "scale"} <= arguments.keys():
        return Estimate(mean, None, family, arguments)
    arguments |= {key: np.broadcast_to(arguments[key], mean.shape) for key in ("loc", "scale")}
    sd = arguments["scale"]
    if family not in ("normal", "stationary") and mean.min(initial=0) >= 0:
        # Near the boundary at zero, the standard deviation is about equal to the mean.
        sd = np.minimum(sd, mean)
    return Estimate(mean, sd, family, arguments)


def extract_estimates(fit: Fit) -> dict[str, Estimate]:
    """Return the estimate of each latent and `numpyro.param` site, as its program has them."""
    posterior = fit.posterior
    estimates = {name: Estimate(np.asarray(value)) for name, value in posterior.params.items()}
    for name, family in posterior.sites:
        arguments = {k: np.asarray(v, float) for k, v in posterior.get_arguments(name).items()}
        mean = fit.site_means.get(name, arguments.get("loc"))
        if mean is not None:
            estimates[name] = _estimate_site(family, np.asarray(mean, float), arguments)
    return estimates


def convert_to_data_units(fit: Fit) -> dict[str, Estimate]:
    """Return the estimates of `fit`, with a stock model's standardization of the data undone."""
    estimates = extract_estimates(fit)
    preprocessing, scale = fit.problem.preprocessing, fit.problem.scale
    if "response" not in estimates or fit.family.program is None:
        for name in SITE_EXPONENTS.keys() & estimates.keys():
            estimates[name] = estimates[name].apply_gain(scale ** SITE_EXPONENTS[name])
        for argument in ("rates", "precisions"):
            if (name := f"sources.{argument}") in estimates:
                estimates[name] = estimates[name].apply_gain(scale ** ARGUMENT_EXPONENTS[argument])
        if "background" in estimates and hasattr(preprocessing, "offsets"):
            offsets = preprocessing.offsets.reshape(estimates["background"].mean.shape)
            estimates["background"] = estimates["background"].apply_gain(1.0, offsets)
        return estimates
    channels = list(preprocessing.active_channels)
    scales = preprocessing.channel_scales[channels]
    if estimates["response"].mean.shape == (len(channels), 3):
        # The columns are the tanh response's offset, its gain, and its dimensionless bias.
        gains = np.column_stack([scales, scales, np.ones_like(scales)])
        offsets = np.outer(preprocessing.channel_offsets[channels], [1, 0, 0])
        estimates["response"] = estimates["response"].apply_gain(gains, offsets)
    if "log_noise" in estimates and len(estimates["log_noise"].mean) == len(channels):
        estimates["log_noise"] = estimates["log_noise"].apply_gain(1.0, np.log(scales)[:, None])
    return estimates
