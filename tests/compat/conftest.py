import pytest

from tests.compat.versions import RELEASE, Version, check_out
from tests.support.daemon import running
from tests.support.netns import Namespace
from tests.support.programs import ROOT


@pytest.fixture(scope="session")
def release():
    return check_out(RELEASE)


@pytest.fixture(scope="session")
def today():
    return Version(ROOT)


@pytest.fixture(scope="package")
def daemon():
    """Today's, on a host with only loopback."""
    with Namespace() as host, running(host, depth=2048) as started:
        yield started
