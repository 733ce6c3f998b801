"""Initialization of a user's program from the fit of the stock model that it resembles."""

import math
from functools import partial
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
import scipy
from numpyro.distributions import constraints

from ppfusion.custom.config import CONFIG
from ppfusion.custom.estimates import Estimate, convert_to_data_units
from ppfusion.custom.probe import Probe
from ppfusion.custom.scalar_sites import compute_log_precision, find_noise_site, match_gamma_factor
from ppfusion.custom.sites import is_unconstrained
from ppfusion.custom.stock_fit import PRIOR_OPTIONS, fit_structure
from ppfusion.custom.stock_priors import identify_prior
from ppfusion.custom.structure import Structure
from ppfusion.inference.coordinate_ascent import SolverConfig
from ppfusion.inference.tracing import unwrap_distribution
from ppfusion.models.deconvolution import INK
from ppfusion.results.fit import Fit

ROBUST_LIKELIHOODS = (
    dist.StudentT,
    dist.Cauchy,
    dist.Laplace,
    dist.SoftLaplace,
    dist.MixtureGeneral,
    dist.MixtureSameFamily,
)

type Estimates = dict[str, Estimate]


def fit_similar_model(
    probe: Probe, structure: Structure, solver_config: SolverConfig
) -> Fit | None:
    """Return the stock fit with the named priors and the noise that are nearest the program's."""
    if structure.family == "fusion":
        return fit_structure(probe, structure, solver_config)
    likelihood = unwrap_distribution(probe.trace[probe.data_sites[0]]["fn"])
    is_robust = isinstance(likelihood, ROBUST_LIKELIHOODS)
    options: dict[str, Any] = {"noise": "student_t" if is_robust else "gaussian"}
    options["prior"] = INK if structure.family == "deconvolution" else "sparse"
    # Nonnegative factors are a valid start for signed sites, and are better determined.
    is_signed = np.nanmin(probe.y) < -CONFIG.signed_data_fraction * np.nanmax(probe.y)
    signed_priors = {"sources": "signed_sparse", "mixing": "normal", "kernels": "normal"}
    for role, mapping in structure.mappings.items():
        if role not in PRIOR_OPTIONS or not structure.is_direct:
            continue
        prior = identify_prior(probe, mapping.site)
        if prior is not None and prior.parents:
            options[PRIOR_OPTIONS[role]] = prior.option
        elif is_signed and is_unconstrained(probe.trace[mapping.site]["fn"].support):
            options[PRIOR_OPTIONS[role]] = signed_priors[role]
    return fit_structure(probe, structure, solver_config, **options)


def _is_simplex(site: dict[str, Any]) -> bool:
    return bool(unwrap_distribution(site["fn"]).support is constraints.simplex)


def _compute_size(values: np.ndarray, axis: int | None = None) -> np.ndarray:
    """Return the mean magnitude, with the largest values clipped so that it always exists."""
    magnitudes = np.abs(np.asarray(values, float))
    limit = np.quantile(magnitudes, 0.99, axis, keepdims=True)
    return np.asarray(np.minimum(magnitudes, limit).mean(axis) + 1e-300)


def _sample_prior_size(probe: Probe, name: str) -> float | None:
    """Return the size of an entry of the site `name`, or None if its prior's scale is learned."""
    if probe.list_parents(name):
        return None
    try:
        draws = probe.trace[name]["fn"].sample(jax.random.key(0), (CONFIG.prior_draw_count,))
    except NotImplementedError:
        return None
    return float(_compute_size(draws))


def _select_gains(probe: Probe, structure: Structure, roles: Estimates, role: str) -> np.ndarray:
    """Return the factor to move from each source to the weights in `role`, to suit the priors."""
    mappings = structure.mappings
    count = len(roles["sources"].mean)
    weights = roles[role].mean.reshape(-1, count)
    site = probe.trace[mappings[role].site]
    if _is_simplex(site) and role == "mixing":
        if np.shape(site["value"])[-1] != count or mappings[role].is_transposed:
            return np.asarray(1 / weights.sum(0))
        gains = scipy.optimize.nnls(weights, np.ones(len(weights)))[0]
        return np.asarray(np.maximum(gains, 1e-2 / np.abs(weights).max(0)))

    # Each prior pulls its site to its own size, in proportion to the number of entries.
    log_gains, total_count = np.zeros(count), 0
    rows = {role: (1, weights.T), "sources": (-1, roles["sources"].mean.reshape(count, -1))}
    limits = np.zeros(count), np.full(count, np.inf)
    for key, (sign, values) in rows.items():
        if key not in mappings or (key == "sources" and not structure.is_direct):
            continue
        if size := _sample_prior_size(probe, mappings[key].site):
            log_gains += sign * values.shape[1] * np.log(size / _compute_size(values, 1))
            total_count += values.shape[1]
        support = unwrap_distribution(probe.trace[mappings[key].site]["fn"]).support
        if hasattr(support, "upper_bound"):
            ratios = 0.95 * np.min(support.upper_bound) / np.abs(values).max(1)
            limits[sign > 0][:] = ratios**sign
    return np.asarray(np.clip(np.exp(log_gains / max(total_count, 1)), *limits))


def _transfer_gains(roles: Estimates, role: str, gains: np.ndarray) -> Estimates:
    sources = roles["sources"]
    source_gains = 1 / gains.reshape(-1, *[1] * (sources.mean.ndim - 1))
    return roles | {
        role: roles[role].apply_gain(gains),
        "sources": sources.apply_gain(source_gains),
    }


def _balance_roles(probe: Probe, structure: Structure, roles: Estimates) -> Estimates:
    """Return the same prediction, with its scale divided among the sites that the program has."""
    mappings = structure.mappings
    if "kernels" in roles:
        kernels, mixing = roles["kernels"], roles["mixing"]
        channel_shape = -1, *[1] * (kernels.mean.ndim - 1)
        is_normalized = "kernels" not in mappings or _is_simplex(
            probe.trace[mappings["kernels"].site]
        )
        if is_normalized:
            sums = kernels.mean.reshape(len(kernels.mean), -1).sum(1)
            kernels, mixing = (
                kernels.apply_gain(1 / sums.reshape(channel_shape)),
                mixing.apply_gain(sums[:, None]),
            )
        if "mixing" in mappings:
            roles = roles | {"kernels": kernels, "mixing": mixing}
        elif is_normalized:
            return roles | {
                "kernels": kernels,
                "sources": roles["sources"].apply_gain(mixing.mean.mean()),
            }
        else:
            roles = roles | {"kernels": kernels.apply_gain(mixing.mean.reshape(channel_shape))}
    role = "mixing" if "mixing" in mappings else "kernels"
    return _transfer_gains(roles, role, _select_gains(probe, structure, roles, role))


def _crop_signal(structure: Structure, signal: Estimate) -> Estimate:
    """Return the periodic signal of a stock fusion on the grid of the program's signal."""
    extent, origin = structure.shapes["signal"][1:], structure.signal_origin
    if signal.mean.shape == extent and not any(origin):
        return signal
    ranges = zip(extent, origin, signal.mean.shape)
    index = np.ix_(*((np.arange(size) - start) % period for size, start, period in ranges))
    cropped = signal.map_entries(lambda values: values[index])
    return Estimate(cropped.mean, cropped.sd)


def _map_role_to_site(
    probe: Probe, structure: Structure, role: str, estimate: Estimate
) -> Estimate:
    mapping = structure.mappings[role]
    shape = structure.shapes[role]
    if estimate.family in ("mapped", "cosine"):  # Their arguments are not laid out like the site.
        estimate = Estimate(estimate.mean)
    estimate = estimate.map_entries(lambda values: mapping.arrange_values(values.reshape(shape)))
    if not _is_simplex(probe.trace[mapping.site]):
        return estimate
    mean = np.maximum(estimate.mean, 1e-4 * estimate.mean.max())
    return Estimate(mean / mean.sum(-1, keepdims=True))


def _match_prediction(probe: Probe, sites: Estimates, name: str) -> Estimate:
    """Return the sources `name`, rescaled for any gain that the program applies to them."""
    values = {key: estimate.mean for key, estimate in sites.items() if key in probe.effects}
    mean, _ = probe.predict(probe.trace_at(values))
    doubled_mean, _ = probe.predict(probe.trace_at(values | {name: 2 * values[name]}))
    sizes = [np.nanmean(np.nanstd(rows, -1)) for rows in (probe.y, mean, doubled_mean)]
    with np.errstate(all="ignore"):
        gain = (sizes[0] / sizes[1]) ** (1 / np.log2(sizes[2] / sizes[1]))
    is_needed = np.isfinite(gain) and gain > 0 and abs(np.log(gain)) > CONFIG.max_log_gain_error
    return sites[name].apply_gain(gain) if is_needed else sites[name]


def estimate_sites(probe: Probe, structure: Structure, stock_fit: Fit) -> Estimates:
    """Return estimates of the program's sites from `stock_fit`, which has its `structure`.

    A site in no role is initialized if it has the name and the shape of a stock site.
    """
    roles = convert_to_data_units(stock_fit)
    if "signal" in roles and roles["signal"].mean.ndim == probe.y.ndim - 1:
        roles["signal"] = _crop_signal(structure, roles["signal"])
    sizes = {role: roles[role].mean.size for role in structure.shapes if role in roles}
    if not structure.mappings.keys() <= sizes.keys():
        return {}
    if any(size != math.prod(structure.shapes[role]) for role, size in sizes.items()):
        # The stock function fitted a window, which still gives the instrument.
        roles = {name: roles[name] for name in ("kernels",) if name in structure.mappings}
    elif structure.family != "fusion":
        roles = _balance_roles(probe, structure, roles)

    site_names = {role: p.site for role, p in structure.mappings.items() if role in roles}
    sites = {
        name: estimate
        for name, estimate in roles.items()
        if name in probe.effects and name.partition(".")[0] not in structure.shapes
        if estimate.mean.shape == np.shape(probe.trace[name]["value"])
    }
    sites |= {
        name: _map_role_to_site(probe, structure, k, roles[k]) for k, name in site_names.items()
    }
    if "sources" in site_names and structure.is_direct and not structure.is_exact:
        sites[site_names["sources"]] = _match_prediction(probe, sites, site_names["sources"])
    for name in site_names.values():  # A mixture's learned pieces are parameters of its factor.
        sites |= {f"{name}.{k}": Estimate(value) for k, value in sites[name].arguments.items()}

    noise_site, precision = find_noise_site(probe), roles.get("noise_precision")
    if noise_site and precision:
        compute_log_value = partial(compute_log_precision, probe)
        if match := match_gamma_factor(probe, noise_site, compute_log_value, precision):
            sites[noise_site] = match[0]
    return sites
