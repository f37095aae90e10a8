import sys

from tests.support.programs import ROOT


def test_the_example_prints_its_results(host):
    printed = host.run(sys.executable, ROOT / "examples/rpc_calls.py", timeout=280).stdout
    assert printed.splitlines() == [
        "b'HELLO'",
        "499999500000",
        "[b'100', b'50', b'25']",
        "[b'A', b'B']",
        "ZeroDivisionError",
    ]
