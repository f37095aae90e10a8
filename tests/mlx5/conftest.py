import pytest

from tests.mlx5.bench import open_bench
from tests.support.rig_mlx5 import PROFILES


@pytest.fixture(params=PROFILES)
def each_bench(request):
    with open_bench(request.param) as bench:
        yield bench


@pytest.fixture
def bench():
    with open_bench("newer") as bench:
        yield bench
