from contextlib import ExitStack

import pytest

import tiled
from tests.captures.files import channel_of


@pytest.fixture
def feed_of(tmp_path):
    """Makes a feed whose lines are captures, as `channel_of` takes them. It closes the last one."""
    with ExitStack() as stack:

        def make(how, *lines, **options):
            stack.close()
            channels = [channel_of(tmp_path / str(n), line) for n, line in enumerate(lines)]
            lines = [*map(stack.enter_context, channels)]
            return stack.enter_context(tiled.feed(lines, how, **options))

        yield make
