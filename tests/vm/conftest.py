import os

import pytest

from tests.routing.conftest import rig, view

__all__ = ["rig", "view"]


@pytest.fixture(autouse=True)
def _only_in_the_guest():
    if not os.environ.get("TILED_VM"):
        pytest.skip("run by scripts/test-vm")
