import sys

from tests.support.programs import ROOT


def test_the_example_prints_its_results(host):
    printed = host.run(sys.executable, ROOT / "examples/segments_grid.py", timeout=280).stdout
    assert printed.splitlines() == [
        "filled [[1, 2, 3, 4], [7, 0, 7, 0], [7, 0, 7, 0]]",
        "first column [1, 7, 7]",
        "now read-only",
    ]
