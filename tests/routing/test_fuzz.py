import ast
import errno
import random
import sys
from pathlib import Path

import pytest

from tests.routing.random_host import RandomHost
from tests.routing.test_differential import run_all
from tests.support.needs import size
from tests.support.netns import Namespace
from tiled.routing.layout import MORE


@pytest.mark.timeout(1800)
def test_damaged_messages_and_tables_cause_no_stray_read_and_no_endless_walk():
    maker, count = RandomHost(random.Random(3), odd=True), size(100_000, 10_000_000)
    with Namespace() as host:
        run_all(host, [*maker.set_up(), *(line for _ in range(20) for line in maker.change())])
        program = sys.executable, "-m", "tests.routing.fuzz", "1", str(count)
        done = host.run(
            *program, *maker.far[4], *maker.far[6], cwd=Path(__file__).parents[2], timeout=1700
        )
    outcomes = ast.literal_eval(done.stdout)
    assert sum(outcomes.values()) == count
    assert min(outcomes[MORE], outcomes[-errno.EBADMSG]) > count // 10
