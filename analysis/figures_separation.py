"""Figs. 1-4 of Miskin & MacKay, with simulated drawings in place of the cartoons."""

import jax
import numpy as np
from matplotlib.figure import Figure

import ppfusion as ppf
from analysis.harness import (
    PAPER_MODEL,
    parse_figure_options,
    plot_histograms,
    plot_image_grid,
    save_figure,
)
from ppfusion import priors, simulate
from ppfusion.inference.coordinate_ascent import SolverConfig
from ppfusion.separation.solver import SeparationSolver
from ppfusion.separation.table import Table
from ppfusion.separation.updates import run_sweep

# The paper trains in three stages: with the noise and the prior fixed, the prior, then neither.
FIXED_FIELDS_BY_END_SWEEP = {
    30: ("log_noise_precision", "source_hyper"),
    60: ("source_hyper",),
    400: (),
}


def plot_prior_density():
    intensity = np.linspace(0, 4, 400)
    prior = ppf.distributions.LaplaceMixture(np.array([0.6, 0.4]), np.array([10.0, 0.7]))
    figure = Figure((5, 3), layout="constrained")
    ax = figure.subplots()
    ax.plot(intensity, np.exp(prior.log_prob(intensity)))
    ax.set(xlabel="intensity", ylabel="prior density")
    return figure


def fit_in_stages(y):
    """Return the means of five sources, and their KL per pixel after each sweep."""
    scale = np.sqrt(np.mean(y**2))
    table = Table(y.reshape(len(y), -1), scale, priors.LaplaceMixture(), priors.HalfLaplace())
    solver = SeparationSolver(table, 5, SolverConfig())
    initial_state = next(solver.initialize_states(5))._replace(log_noise_precision=np.float32(2))
    state = initial_state
    kl_history = []
    compiled_sweep = jax.jit(run_sweep)
    with jax.enable_x64(True):
        for end_sweep, fixed_fields in FIXED_FIELDS_BY_END_SWEEP.items():
            fixed_values = {name: getattr(initial_state, name) for name in fixed_fields}
            while len(kl_history) < end_sweep:
                state, _, ensemble = compiled_sweep(solver.data, state)
                state = state._replace(**fixed_values)
                kl_history.append(np.array(ensemble.source_kl[:5]) / y[0].size)
    sources = solver.extract_factors(jax.device_get(state)).sources
    return sources.reshape(5, *y.shape[1:]), np.array(kl_history)


def main():
    options = parse_figure_options(__doc__)
    y, truth, _ = simulate.drawings(seed=0)
    save_figure(plot_prior_density(), options, "miskin_1")

    means, kl = fit_in_stages(y)
    figure = plot_image_grid(
        {"hidden": truth, "observed": y, "recovered": means[np.argsort(-kl[-1])]}
    )
    for ax in figure.axes[-5:]:
        ax.images[0].set_clim(0, np.quantile(means, 0.999))
    save_figure(figure, options, "miskin_2")

    figure = Figure((6, 3.5), layout="constrained")
    ax = figure.subplots()
    ax.semilogy(kl)
    for end in list(FIXED_FIELDS_BY_END_SWEEP)[:-1]:
        ax.axvline(end, color="0.7", zorder=0)
    ax.axhline(1e-3, color="k", linestyle=":", label="the paper's pruning level")
    ax.set(xlabel="sweep", ylabel="KL from the prior, per pixel", ylim=(1e-6, 3))
    ax.legend()
    save_figure(figure, options, "miskin_3")

    recovered = ppf.separate(y, **PAPER_MODEL).mean["sources"]
    save_figure(
        plot_histograms({"hidden": truth, "observed": y, "recovered": recovered}),
        options,
        "miskin_4",
    )


if __name__ == "__main__":
    main()
