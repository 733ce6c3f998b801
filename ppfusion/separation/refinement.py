"""The last stage of a separation: the joint priors, which take over from the mean-field fit."""

from ppfusion.choices import Choice
from ppfusion.inference.solution import Solution
from ppfusion.priors import HalfLaplace, PriorOption
from ppfusion.separation.problem import SeparationProblem
from ppfusion.separation.scene_fitting import fit_scene
from ppfusion.separation.smooth_fitting import select_source_prior


def apply_joint_prior(
    problem: SeparationProblem, solution: Solution, prior: PriorOption, seed: int
) -> tuple[SeparationProblem, Solution, tuple[Choice, ...]]:
    """Return the final program and solution for the option `prior`, and the choices made.

    Raises:
        ValueError: `prior` names a joint prior that the other options or the data rule out.
    """
    options = problem.options
    if prior == "abundance":
        return fit_scene(problem, solution, seed)
    constraints = options.known_sources, options.known_mixing, options.closure
    is_free = options.mixing_prior == HalfLaplace() and all(value is None for value in constraints)
    if prior == "smooth" and not is_free:
        raise ValueError(
            'prior="smooth" sets the prior on the weights, and cannot be combined with '
            "mixing_prior, known_sources, known_mixing or sum_to_one."
        )
    if prior in ("auto", "smooth") and is_free:
        return select_source_prior(problem, solution, seed, is_forced=prior == "smooth")
    return problem, solution, ()
