import numpy as np
import pytest

from tests.regression_cases import (
    CASES,
    PATH_DEPENDENT_CASES,
    RECORD_DIRECTORY,
    run_case,
    summarize_fit,
)

# Rounding differs between processors, and iteration amplifies it.
TOLERANCE = 0.01


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_fit_matches_recorded_result(name):
    actual = summarize_fit(name, run_case(name))
    with np.load(RECORD_DIRECTORY / f"{name}.npz") as expected:
        assert actual.keys() == expected.keys()
        assert actual.pop("num_sources") == expected["num_sources"]
        elbo_tolerance = 0.005 * abs(expected["elbo"]) if name in PATH_DEPENDENT_CASES else 3
        assert abs(actual.pop("elbo") - expected["elbo"]) < elbo_tolerance
        for key, values in actual.items():
            scale = np.nanmax(np.abs(expected[key]).astype(float), initial=0)
            np.testing.assert_allclose(values, expected[key], atol=TOLERANCE * scale, err_msg=key)
