import pytest

import tiled
from tests.rpc.places import address_of, daemon, far, near

__all__ = ["daemon", "far", "near"]


@pytest.fixture
def exporter(far):
    with tiled.segments.Exporter(far) as made:
        yield made


@pytest.fixture
def importer(near, far, exporter):
    with tiled.segments.Importer(near, address_of(far), timeout=60) as made:
        yield made


@pytest.fixture
def share(exporter, importer):
    """Publishes memory, or a size, and connects. Returns both sides."""

    def make(memory, rights="rw"):
        segment = exporter.create(memory).publish(len(exporter.segments()), {"127.0.0.1": rights})
        return segment, importer.connect(segment.id, segment.key)

    return make
