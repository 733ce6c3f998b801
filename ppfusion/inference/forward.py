"""The forward model, evaluated by running the program."""

from collections.abc import Callable, Mapping
from threading import RLock
from typing import Any

import numpy as np
from numpyro import handlers
from numpyro.primitives import Messenger

# NumPyro has one global stack of effect handlers, so only one thread may run a program at a time.
PROGRAM_LOCK = RLock()


class _PredictionReached(Exception):
    """Carries the value of the site `prediction` out of a program."""


class _StopAtPrediction(Messenger):  # type: ignore[misc]
    def process_message(self, message: dict[str, Any]) -> None:
        if message["type"] == "deterministic" and message["name"] == "prediction":
            raise _PredictionReached(message["value"])


def compute_prediction(
    program: Callable[..., None], sites: Mapping[str, Any], **options: Any
) -> np.ndarray:
    """Return the deterministic site `prediction` of `program(**options)` at `sites`.

    The program stops at that site, so the noise is never evaluated. A site that `sites` lacks is
    drawn from its prior, which suits hyperparameters that the prediction does not depend on.

    Raises:
        ValueError: The program has no such site.
    """
    values = {name: value for name, value in sites.items() if name != "prediction"}
    try:
        with PROGRAM_LOCK:
            _StopAtPrediction(handlers.substitute(handlers.seed(program, 0), values))(**options)
    except _PredictionReached as reached:
        return np.array(reached.args[0])
    raise ValueError("The program has no deterministic site 'prediction'.")
