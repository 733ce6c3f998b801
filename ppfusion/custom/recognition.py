"""The fast method for a program that is a stock model with other priors, layouts or site names."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import numpyro.distributions as dist
from numpyro.distributions.transforms import biject_to

from ppfusion import priors
from ppfusion.custom.estimates import Estimate, convert_to_data_units
from ppfusion.custom.guide import Factor, assemble_guide
from ppfusion.custom.probe import Probe
from ppfusion.custom.program import find_mask
from ppfusion.custom.scalar_sites import (
    compute_log_precision,
    find_noise_site,
    integrate_site_term,
    match_gamma_factor,
)
from ppfusion.custom.sites import is_unconstrained
from ppfusion.custom.stock_fit import PRIOR_OPTIONS, fit_structure
from ppfusion.custom.stock_priors import (
    IdentifiedPrior,
    compute_log_inverse_scale,
    identify_prior,
)
from ppfusion.custom.structure import Structure
from ppfusion.guide import Sites, get_tilted_family
from ppfusion.inference.coordinate_ascent import SolverConfig
from ppfusion.inference.solution import Solution
from ppfusion.inference.tracing import Trace, unwrap_distribution
from ppfusion.results.fit import Fit


@dataclass(frozen=True)
class StockEquivalent:
    """The stock model that equals a program, apart from the priors of some scalar sites."""

    structure: Structure
    priors: dict[str, IdentifiedPrior]
    """By role."""
    noise_site: str | None
    """None if the noise is known."""


def _has_plain_likelihood(probe: Probe) -> bool:
    """Return whether the only observed site is a Gaussian on each cell that is not missing."""
    observed = [k for k, site in probe.trace.items() if site.get("is_observed")]
    if len(observed) != 1 or observed != list(probe.data_sites):
        return False
    site = probe.trace[observed[0]]
    if type(unwrap_distribution(site["fn"])) is not dist.Normal or site["scale"] is not None:
        return False
    shape, mask = np.shape(site["value"]), find_mask(site["fn"])
    if np.broadcast_shapes(site["fn"].shape(), shape) != shape:
        return False
    is_observed = np.isfinite(probe.y).reshape(shape)
    values = np.asarray(site["value"])[is_observed]
    is_same_data = np.allclose(values, probe.y.reshape(shape)[is_observed], 1e-6, 0)
    if mask is not None and site["fn"].event_dim and np.shape(mask) != shape:
        return False
    return is_same_data and bool(np.all(is_observed == (True if mask is None else mask)))


def find_equivalent(probe: Probe, structure: Structure) -> StockEquivalent | None:
    """Return the equivalent stock model, if it accounts for every site of the program."""
    is_complete = structure.mappings.keys() == structure.shapes.keys()
    if not (structure.is_exact and is_complete and _has_plain_likelihood(probe)):
        return None
    sites = {role: mapping.site for role, mapping in structure.mappings.items()}
    if any(probe.effects[name].dependents != {*probe.data_sites} for name in sites.values()):
        return None
    identified = {k: identify_prior(probe, sites[k]) for k in PRIOR_OPTIONS if k in sites}
    role_priors = {role: prior for role, prior in identified.items() if prior is not None}
    parents = {name for prior in role_priors.values() for name in prior.parents}
    noise_site = find_noise_site(probe)
    if noise_site is None:
        has_plain_noise = not any(effect.changes_sd for effect in probe.effects.values())
    else:
        effect = probe.effects[noise_site]
        is_even = not np.ptp(probe.initial_moments[1]) and not np.ptp(
            probe.predict(effect.trace)[1]
        )
        has_plain_noise = is_even and effect.dependents == {*probe.data_sites}
    is_accounted = probe.effects.keys() <= {*sites.values(), *parents, noise_site}
    if not (has_plain_noise and is_accounted and role_priors.keys() == identified.keys()):
        return None
    if "signal" in sites or any(probe.effects[name].changes_mean for name in parents):
        return None
    return StockEquivalent(structure, role_priors, noise_site)


def fit_equivalent(
    probe: Probe, equivalent: StockEquivalent, solver_config: SolverConfig
) -> Fit | None:
    """Return the stock fit under the program's priors, or None if the stock function refuses."""
    options = {PRIOR_OPTIONS[role]: prior.option for role, prior in equivalent.priors.items()}
    options["noise"] = "gaussian" if equivalent.noise_site else probe.initial_moments[1]
    return fit_structure(probe, equivalent.structure, solver_config, **options)


class _Translator:
    """Collects the factors, means and ELBO terms of a stock fit under the program's site names."""

    def __init__(self, probe: Probe, stock_fit: Fit):
        self.probe = probe
        self.stock_fit = stock_fit
        self.estimates = convert_to_data_units(stock_fit)
        self.stock_terms = stock_fit.history["terms"].to_series().to_dict()
        self.factors: dict[str, Factor] = {}
        self.means: Sites = {}
        self.terms: dict[str, Any] = {"likelihood": self.stock_terms["likelihood"]}
        """None marks a site whose factor is not optimal in the program."""

    def add_gaussian_site(self, name: str, estimate: Estimate) -> None:
        """Add a site that the data determine, so that the stock prior on it has no effect."""
        site = self.probe.trace[name]
        loc, scale = estimate.arguments["loc"], estimate.arguments["scale"]
        is_real = is_unconstrained(site["fn"].support)
        self.factors[name] = "normal" if is_real else "mapped", {"loc": loc, "scale": scale}
        # Two-point quadrature gives the mean to fourth order in the factor's small scale.
        transform = biject_to(unwrap_distribution(site["fn"]).support)
        self.means[name] = np.mean([transform(loc + sign * scale) for sign in (1, -1)], 0)
        is_valid = is_real or estimate.family == "mapped"
        self.terms[name] = integrate_site_term(site, loc, scale) if is_valid else None

    def add_gamma_site(self, name: str, stock_name: str, compute_log_value: Any) -> None:
        """Add the scalar site that sets the quantity that the stock site `stock_name` is."""
        match = match_gamma_factor(self.probe, name, compute_log_value, self.estimates[stock_name])
        if match is None or not match[1]:
            self.terms[name] = None
        else:
            self.add_gaussian_site(name, match[0])

    def add_role(self, role: str, name: str, estimate: Estimate, prior: IdentifiedPrior) -> None:
        """Add a site whose prior the stock fit used, with the sites that the prior depends on."""
        family = str(estimate.family)
        if not prior.parents:
            scalar_prior: Any = priors.resolve_prior(PRIOR_OPTIONS[role], prior.option)
            family = get_tilted_family(scalar_prior.density)
        self.factors[name] = family, estimate.arguments
        self.means[name] = estimate.mean
        self.terms[name] = self.stock_terms[role]
        if len(prior.parents) != 1:
            return

        def compute_log_value(trace: Trace) -> float:
            return compute_log_inverse_scale(trace[name]["fn"])

        stock_name = f"{role}_rate" if f"{role}_rate" in self.estimates else f"{role}_precision"
        self.add_gamma_site(prior.parents[0], stock_name, compute_log_value)
        # The stock term includes that of the scale under the stock hyperprior.
        arguments = self.stock_fit.posterior.get_arguments(stock_name)
        shape, rate = float(arguments["concentration"]), float(arguments["rate"])
        self.terms[name] += priors.compute_gamma_kl(shape, rate, priors.SCALE_PRIOR)


def _covers_data(probe: Probe, structure: Structure, stock_fit: Fit) -> bool:
    """Return whether the stock function fitted all of the data, and added no term of its own."""
    problem = stock_fit.problem
    if problem.data_selection or not np.array_equal(np.isnan(problem.y), np.isnan(probe.y)):
        return False
    shapes = {role: np.shape(stock_fit.site_means.get(role, 0)) for role in structure.shapes}
    terms = {*stock_fit.history["term"].values} - {"likelihood", "noise_precision"}
    return shapes == structure.shapes and terms == shapes.keys()


def translate_fit(probe: Probe, equivalent: StockEquivalent, stock_fit: Fit) -> Solution | None:
    """Return the stock fit as a solution of the program, with the program's exact ELBO.

    Returns:
        None if it is not the program's optimum, as when the prior on the noise is informative.
    """
    structure = equivalent.structure
    if not _covers_data(probe, structure, stock_fit):
        return None
    translator = _Translator(probe, stock_fit)
    for role, mapping in structure.mappings.items():
        estimate = translator.estimates[role].map_entries(mapping.arrange_values)
        if role in equivalent.priors:
            translator.add_role(role, mapping.site, estimate, equivalent.priors[role])
        else:
            translator.add_gaussian_site(mapping.site, estimate)
    if equivalent.noise_site:
        compute_log_value = partial(compute_log_precision, probe)
        translator.add_gamma_site(equivalent.noise_site, "noise_precision", compute_log_value)
    if None in translator.terms.values():
        return None

    params = {
        name: translator.factors[name.rpartition(".")[0]][1][name.rpartition(".")[2]]
        for name, site in probe.trace.items()
        if site["type"] == "param"
    }
    posterior = assemble_guide(probe.trace, translator.factors, params)
    dtype = np.result_type(*posterior.params.values())
    means = {name: np.asarray(mean, dtype) for name, mean in (translator.means | params).items()}
    trace = stock_fit.history["trace"].values + sum(translator.terms.values()) - stock_fit.elbo
    source_kl = stock_fit.history["source_kl"].values
    return Solution(posterior, means, translator.terms, trace, stock_fit.converged, source_kl)
