"""What only a real AArch64 process can show: scripts/test-arm64"""

import os
import subprocess
import sys

from tests.support.daemon import TILED


def test_the_demo_accounts_for_every_packet(host):
    assert os.uname().machine == "aarch64"
    demo = host.run(*TILED, "demo", "--seconds", "2", timeout=600)
    assert "Every packet is accounted for." in demo.stdout


def test_a_consumer_runs_our_code_with_no_llvm():
    script = "from tiled.client.calls import library\n"
    script += "library(); print(open('/proc/self/maps').read())"
    maps = subprocess.check_output([sys.executable, "-c", script], text=True)
    rights = {line.split()[1] for line in maps.splitlines() if "tiled-code" in line}
    assert rights - {"rw-p"} == {"r-xp"}
    assert "llvm" not in maps.lower()
