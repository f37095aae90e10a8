"""What the DaemonSet needs of a runtime that tests/deploy/ does not imitate."""

from pathlib import Path

import yaml

MANIFEST = Path(__file__).parents[2] / "packaging/kubernetes/daemon.yaml"
# containerd's default seccomp profile allows these calls only to a container with that capability.
GUARDED_CALLS = {"mbind": "SYS_NICE", "bpf": "BPF"}


def test_the_default_seccomp_profile_lets_the_daemon_make_its_calls():
    *_, daemon_set = yaml.safe_load_all(MANIFEST.read_text())
    (container,) = daemon_set["spec"]["template"]["spec"]["containers"]
    assert set(GUARDED_CALLS.values()) <= set(container["securityContext"]["capabilities"]["add"])
