import pytest
from hypothesis import settings

from tests.support.netns import Namespace

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def host():
    """A host with only loopback."""
    with Namespace() as made:
        yield made
