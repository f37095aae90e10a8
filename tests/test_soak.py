import pytest

from tests.soak import soak
from tests.support.providers import PROVIDERS


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_minute_of_the_soak(provider):
    soak(provider, 14, seed=1)  # with the last round of faults, about 20 s
