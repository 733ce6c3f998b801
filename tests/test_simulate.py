import pytest

from ppfusion import simulate


@pytest.mark.parametrize(
    "simulate_data",
    [
        simulate.kernel,
        lambda name: simulate.star_field(0, name),
        lambda name: simulate.specimen(0, name),
    ],
)
def test_unknown_name_is_rejected(simulate_data):
    with pytest.raises(ValueError, match=r"must be one of .*, not 'airy'"):
        simulate_data("airy")
