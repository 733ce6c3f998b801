"""Edited programs against NumPyro's AutoNormal, and unedited copies in extreme units."""

import time
import types
from pathlib import Path

import jax
import numpy as np
import optax
from numpyro import handlers
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal

import ppfusion as ppf
from analysis.edits import data, tuning, validation
from analysis.harness import get_seeds, print_figures, run_benchmark
from analysis.scores import spectral_angle
from ppfusion.inference.svi import SVIRunner

PEER_STEP_COUNT = 10_000
PEER_STEP_SIZES = 0.01, 0.05
PEER_DRAW_COUNT = 256
PEER_DIRECTORY = Path("out/peers")
"""Holds the peer's results, by edit and seed. Delete it after changing an edit or the machine."""


class Peer:
    """AutoNormal with Adam under cosine decay, compiled once for all seeds and step sizes."""

    def __init__(self, model, y):
        self.model, self.y = model, y
        self.guide = AutoNormal(model)
        adam = optax.inject_hyperparams(self.create_optimizer)(step_size=0.0)
        self.svi = SVI(model, self.guide, adam, Trace_ELBO())
        self.svi.init(jax.random.key(0), y)
        self.run_steps = jax.jit(self.run_steps)
        self.evaluate_guide = jax.jit(self.evaluate_guide)

    @staticmethod
    def create_optimizer(step_size):
        decay = optax.cosine_decay_schedule(1.0, PEER_STEP_COUNT)
        return optax.chain(optax.adam(decay), optax.scale(step_size))

    def run_steps(self, state):
        def update(state, _):
            return self.svi.stable_update(state, self.y)

        return self.svi.get_params(jax.lax.scan(update, state, length=PEER_STEP_COUNT)[0])

    def evaluate_guide(self, params):
        def evaluate_draw(key):
            sites = handlers.seed(handlers.substitute(self.guide, params), key)(self.y)
            trace = handlers.trace(handlers.substitute(self.model, params | sites)).get_trace(
                self.y
            )
            loss = Trace_ELBO().loss(key, params, self.model, self.guide, self.y)
            return -loss, trace["prediction"]["value"]

        return jax.lax.map(evaluate_draw, jax.random.split(jax.random.key(1), PEER_DRAW_COUNT))

    def fit(self, seed, step_size):
        """Return the ELBO, its error, the prediction, and the CPU time of the steps alone."""
        # A new guide draws new initial values, which the compiled steps accept.
        svi = SVI(self.model, AutoNormal(self.model), self.svi.optim, Trace_ELBO())
        state = svi.init(jax.random.key(seed), self.y)
        optax_state = state.optim_state[1][1]
        optax_state.hyperparams["step_size"] += step_size
        start = time.process_time()
        params = jax.block_until_ready(self.run_steps(state))
        seconds = time.process_time() - start
        elbos, predictions = (np.asarray(values, float) for values in self.evaluate_guide(params))
        elbo = np.nan_to_num(elbos.mean(), nan=-np.inf)
        return elbo, elbos.std() / np.sqrt(len(elbos)), predictions.mean(0), seconds


def load_peer_results(edit, y, seeds):
    """Return the peer's result at its better step size for each seed, computing missing ones."""
    paths = {seed: PEER_DIRECTORY / f"{edit.model.__name__}-{seed}.npz" for seed in seeds}
    if missing_seeds := [seed for seed, path in paths.items() if not path.exists()]:
        PEER_DIRECTORY.mkdir(parents=True, exist_ok=True)
        peer = Peer(edit.model, y)
        for seed in missing_seeds:
            results = [peer.fit(seed, step_size) for step_size in PEER_STEP_SIZES]
            elbo, error, prediction, _ = max(results, key=lambda result: result[0])
            # The first run includes compilation.
            np.savez(paths[seed], elbo, error, prediction, min(result[3] for result in results))
    return [list(np.load(path).values()) for path in paths.values()]


def fit_with_clock(model, y, seed):
    """Return the fit, and the CPU time since the call at each entry of its trace."""
    times, score = [], SVIRunner.score_params

    def score_with_clock(runner, params):
        iterate = score(runner, params)
        times.append((time.process_time() - start, iterate.elbo))
        return iterate

    SVIRunner.score_params = score_with_clock
    try:
        start = time.process_time()
        fit = ppf.fit(model, y, seed=seed)
        total = time.process_time() - start
    finally:
        SVIRunner.score_params = score
    # The scores share random numbers, and so an offset from the final estimate.
    offset = fit.elbo - times[-1][1] if times else 0
    return fit, [(seconds, elbo + offset) for seconds, elbo in times] + [(total, fit.elbo)]


def compare_edit(edit, seeds):
    y, clean = edit.create_data()
    rows = []
    for seed, peer_result in zip(seeds, load_peer_results(edit, y, seeds)):
        elbo, error, prediction, peer_seconds = peer_result
        fit, progress = fit_with_clock(edit.model, y, seed)
        lead = fit.elbo - elbo
        error_ratio = np.linalg.norm(fit.predict() - clean) / np.linalg.norm(prediction - clean)
        passed = lead > -max(5, 3 * np.hypot(error, fit.elbo_error)) and error_ratio <= 1.2
        seconds = next((seconds for seconds, value in progress if value >= elbo - 1), np.inf)
        times = peer_seconds, seconds, progress[-1][0]
        rows.append((passed, fit.converged, lead, error_ratio, *times))
    passed, converged, leads, error_ratios, *times = np.array(rows).T
    # The first seed compiles.
    peer_seconds, seconds, total_seconds = np.median(np.array(times)[:, 1:], 1)
    print_figures(
        f"{edit.model.__name__} ({edit.kind}, {fit.method})",
        passed=f"{passed.sum():.0f}/{len(rows)}",
        silent_failures=int(np.sum(converged > passed)),
        not_converged=int(np.sum(1 - converged)),
        least_lead=leads.min(),
        worst_error_ratio=error_ratios.max(),
        peer_seconds=peer_seconds,
        speedup=peer_seconds / seconds,
        speedup_of_whole_fit=peer_seconds / total_seconds,
    )


def measure_tuning_edits(options):
    for edit in tuning.EDITS:
        compare_edit(edit, get_seeds(options, 4))
        jax.clear_caches()


def measure_validation_edits(options):
    for edit in validation.EDITS:
        compare_edit(edit, get_seeds(options, 4))
        jax.clear_caches()


def copy_program(program):
    """Return a new function with the code of `program`, as if its source had been pasted."""
    copy = types.FunctionType(program.__code__, program.__globals__, "copy", program.__defaults__)
    copy.__kwdefaults__ = program.__kwdefaults__
    return copy


def measure_copies(options):
    cases = [
        (ppf.separate, ppf.models.separation, data.create_spectra, {}, "sources"),
        (
            ppf.deconvolve,
            ppf.models.deconvolution,
            data.create_lines,
            {"channel_axis": 0},
            "sources",
        ),
        (ppf.fuse, ppf.models.fusion, data.create_tracks, {"kernel_size": 3}, "signal"),
    ]
    for fit_stock, program, create_data, stock_options, name in cases:
        y, _ = create_data(options.seed)
        # The options come from a fit in other units, so that each copy is really fitted.
        model_options = fit_stock(y, **stock_options).model_options
        for unit in (1e-6, 1e9):
            stock_fit = fit_stock(unit * y, **stock_options)
            fit = ppf.fit(copy_program(program), unit * y, **model_options)
            expected, actual = (np.atleast_2d(f.mean[name].astype(float)) for f in (stock_fit, fit))
            print_figures(
                f"{program.__name__} x {unit:g} ({fit.method})",
                angle=spectral_angle(expected, actual),
                elbo_difference=fit.elbo - stock_fit.elbo,
            )


if __name__ == "__main__":
    run_benchmark(__doc__, [measure_tuning_edits, measure_validation_edits, measure_copies])
