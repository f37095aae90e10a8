import signal

import pytest
from hypothesis import settings

from tests.support.netns import Namespace
from tests.support.rig_card import PLUGGED_IN

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell's background job ignores SIGINT, and the programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    """In the lab, only the tests that use one of its cards run, and those made for the VM."""

    def belongs(item):
        values = item.callspec.params.values() if hasattr(item, "callspec") else ()
        return item.get_closest_marker("vm") or any(
            isinstance(value, str) and value in PLUGGED_IN for value in values
        )

    if PLUGGED_IN:
        items[:] = filter(belongs, items)


@pytest.fixture
def host():
    """A host with only loopback."""
    with Namespace() as made:
        yield made
