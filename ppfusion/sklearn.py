"""`Separator`: `separate` as a scikit-learn transformer, with the interface of `NMF`."""

from typing import Any, Self

import numpy as np
from jaxtyping import Float

from ppfusion.optional import import_optional
from ppfusion.separation.api import separate
from ppfusion.separation.outputs import compute_mixing_gains
from ppfusion.separation.problem import SeparationProblem
from ppfusion.separation.projection import project_data

import_optional("sklearn", "sklearn")

from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin  # noqa: E402
from sklearn.utils.validation import check_array, check_is_fitted, check_random_state, validate_data  # noqa: E402


class Separator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Blind separation, in which each sample is a mixture. NaN means missing.

    Args:
        n_components: The number of sources. It is inferred if None.
        prior: As for `separate`.
        noise: As for `separate`.
        random_state: Seeds the initialization.

    Attributes:
        components_: The sources, shape (component, feature).
        baseline_: The constant offset that was fitted, a background's mean over the samples, or 0.
        n_components_: The number of sources.
        fit_: The whole `Fit`.
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        prior: Any = "auto",
        noise: Any = "auto",
        random_state: Any = 0,
    ):
        self.n_components = n_components
        self.prior = prior
        self.noise = noise
        self.random_state = random_state

    def _validate_samples(self, X: Any, **options: Any) -> Float[np.ndarray, "sample feature"]:
        samples: np.ndarray = validate_data(
            self, X, dtype=[np.float64, np.float32], ensure_all_finite="allow-nan", **options
        )
        return samples

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the sources of `X`, shape (sample, feature), and return self. `y` is ignored."""
        samples = self._validate_samples(X, ensure_min_samples=2, ensure_min_features=2)
        seed = check_random_state(self.random_state).randint(2**31 - 1)
        self.fit_ = separate(
            samples, num_sources=self.n_components, prior=self.prior, noise=self.noise, seed=seed
        )
        self.components_ = self.fit_.mean["sources"].values
        baseline = np.asarray(self.fit_.mean.get("baseline", 0.0))
        self.baseline_ = baseline.mean(0) if baseline.ndim else float(baseline)
        self.n_components_ = self._n_features_out = len(self.components_)
        return self

    def transform(self, X: Any) -> Float[np.ndarray, "sample component"]:
        """Return the non-negative weights of each sample in `X`, under the fitted noise."""
        check_is_fitted(self)
        samples = self._validate_samples(X, reset=False)
        if not self.n_components_:
            return np.zeros((len(samples), 0), samples.dtype)
        problem, means = self.fit_.problem, self.fit_.site_means
        assert isinstance(problem, SeparationProblem)
        y = (samples.astype(float) - problem.preprocessing.offset) / problem.scale
        weights = project_data(problem, means, y, has_new_pixels=False).weights
        gains = compute_mixing_gains(problem.preprocessing, means)
        return np.asarray(weights * gains, samples.dtype)

    def inverse_transform(self, X: Any) -> Float[np.ndarray, "sample feature"]:
        """Return the mixtures that the weights `X`, shape (sample, component), predict."""
        check_is_fitted(self)
        return np.asarray(check_array(X) @ self.components_ + self.baseline_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
