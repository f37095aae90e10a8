import signal

import pytest
from hypothesis import settings

from tests.support.netns import Namespace

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell's background job ignores SIGINT, and the programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def host():
    """A host with only loopback."""
    with Namespace() as made:
        yield made
