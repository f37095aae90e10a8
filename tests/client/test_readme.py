"""The README's first config and program, as typed."""

import re
import tomllib

import pytest

from tests.client.talk import Talk
from tests.support.daemon import running
from tests.support.programs import ROOT, program
from tests.support.waiting import wait_until


def first_block(language):
    return re.search(f"```{language}\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]


@pytest.mark.parametrize("second", [b"", b"hello\n", bytes(range(8)), b"x" * 1400], ids=len)
def test_the_first_example_takes_any_second_datagram(host, second):
    channels = tomllib.loads(first_block("toml"))["channel"]
    with running(host, channels) as daemon, Talk(daemon) as talk:
        with program(daemon, first_block("python")) as process:
            wait_until(daemon.consumers)
            talk.send(b"first")
            assert talk.receive(1) == [b"first"]
            talk.send(second)
            number = int.from_bytes(second[:8].ljust(8, b"\0"), "big")
            assert process.finish() == f"b'first' [{number}]"
        assert "ready: 1 channel," in daemon.log
