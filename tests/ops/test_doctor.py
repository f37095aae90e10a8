import json
import socket
import subprocess
import sys

import pytest

from tests.support.daemon import PORT, TILED, prepared, running
from tests.support.needs import need_tool
from tests.support.rig import veth_rig
from tiled.cli.checks import host as host_checks
from tiled.cli.checks import interfaces
from tiled.cli.checks.finding import cpus_in, listed
from tiled.config import Config, DaemonConfig, InterfaceConfig
from tiled.providers.base import Needs
from tiled.providers.xdp.device import KERNEL, Device, Queues, Tagging
from tiled.providers.xdp.probe import needs_of
from tiled.supervisor.plan import Plan
from tiled.supervisor.state.interfaces import InterfacePlan

CARD = "sys/bus/pci/devices/0000:3b:00.0"


def doctor(daemon, *prefix):
    """The exit status, and what is not well, by check."""
    command = *prefix, *TILED, "doctor", "--json", "-c", daemon.file
    done = daemon.host.run(*command, env=daemon.environment, check=False)
    assert not done.stderr
    findings = json.loads(done.stdout)
    return done.returncode, {each["check"]: each for each in findings if each["level"] != "ok"}


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes the files of a made-up host: two NUMA nodes, and a card on the second."""
    monkeypatch.setenv("SYSFS_PATH", str(tmp_path / "sys"))

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    nodes = "sys/devices/system/node/node"
    write({f"{nodes}0/cpulist": "0-3", f"{nodes}1/cpulist": "4-7", f"{CARD}/net/eth0/mtu": 1500})
    return write


def test_a_sound_host_passes_and_is_left_as_it_was(tmp_path):
    with veth_rig("xdp") as rig, prepared(rig) as daemon:
        daemon.environment["TILED_CACHE_DIR"] = str(tmp_path)
        before = rig.host.ip("link show")
        status, findings = doctor(daemon)
        assert (status, findings.keys() - {"huge pages", "modules", "NUMA"}) == (0, set())
        assert "ok       provider: eth0 gets xdp" in daemon.command("doctor").stdout
        assert rig.host.ip("link show") == before
        assert not (daemon.run_dir.exists() or daemon.segments() or list(tmp_path.iterdir()))


def test_every_lack_is_reported_at_once_with_its_cure():
    channels = [{"name": "many", "ports": ["53-600"], "depth": 4096}]
    with veth_rig("xdp") as rig, prepared(rig, channels) as daemon:
        limits = need_tool("prlimit"), "--memlock=65536", "--nofile=1024"
        status, findings = doctor(
            daemon, *limits, "setpriv", "--bounding-set=-all,+dac_read_search"
        )
    assert status == 1
    lacks = findings["capabilities"]  # as root, whom no command would help
    assert "CAP_NET_RAW, CAP_NET_ADMIN, CAP_BPF, CAP_NET_BIND_SERVICE" in lacks["text"]
    assert "container or unit" in lacks["text"] and lacks["cure"] is None
    assert "--memlock=unlimited" in findings["locked memory"]["cure"]
    assert "1096 sockets" in findings["open files"]["text"]


def test_the_cure_for_too_little_shared_memory_works(host):
    with prepared(host, depth=4096) as daemon:

        def in_small_shm(then):
            script = f'mount -t tmpfs -o size=1M shm /dev/shm && {then} && exec "$@"'
            return doctor(daemon, need_tool("unshare"), "--mount", "sh", "-c", script, "sh")

        status, findings = in_small_shm("true")
        assert (status, findings["shared memory"]["level"]) == (1, "problem")
        status, findings = in_small_shm(findings["shared memory"]["cure"].removeprefix("sudo "))
        assert (status, findings.get("shared memory")) == (0, None)


def test_one_interfaces_problem_hides_no_other():
    listed = [{"name": "eth9"}, {"name": "eth0", "provider": "xdp", "tiles": 2}]
    with veth_rig("xdp") as rig, prepared(rig, interfaces=listed) as daemon:
        done = daemon.command("doctor", "-c", daemon.file, check=False)
        daemon.file.write_text("[[channel")
        assert daemon.command("doctor", "-c", daemon.file, check=False).returncode == 2
    said = " ".join(done.stdout.split())
    assert (done.returncode, "'eth9'" in said, "set tiles = 1" in said) == (1, True, True)


def test_queues_and_stripped_tags_get_commands_with_the_name_quoted():
    card = Device(
        "a;b", 2, "ice", queues=Queues(4, 4, 64, True), tagging=Tagging(strips=True, has_vlans=True)
    )
    settings = InterfaceConfig("a;b", tiles=2)
    plan = InterfacePlan(settings, None, "xdp", needs_of([card], settings))
    found = *interfaces.queues(card, 2), *interfaces.provider(plan, DaemonConfig())
    assert [each.cure for each in found if each.level == "advice"] == [
        "sudo ethtool -L 'a;b' combined 2",
        "sudo ethtool -K 'a;b' rxvlan off",
    ]


@pytest.mark.parametrize(("cpus", "level"), [((), "advice"), ((1, 5), "advice"), ((4, 5), "ok")])
def test_tiles_belong_on_the_cards_node(write, cpus, level):
    (finding,) = interfaces.numa(InterfaceConfig("eth0", tiles=2, cpus=cpus), 1)
    assert (finding.level, "cpus = [6, 7]" in finding.text) == (level, level == "advice")


def test_the_cure_moves_interrupts_near_the_card_and_off_the_tiles(write, tmp_path):
    for number, cpus in (40, "4"), (41, "6"), (42, "0"):
        write({f"{CARD}/msi_irqs/{number}": "msix", f"proc/irq/{number}/smp_affinity_list": cpus})

    def findings():
        return list(interfaces.interrupts("eth0", 1, {6, 7}, tmp_path / "proc"))

    (finding,) = findings()
    assert "2 of eth0's 3" in finding.text
    subprocess.run(finding.cure.replace("sudo ", ""), shell=True, check=True)
    assert (tmp_path / "proc/irq/42/smp_affinity_list").read_text() == "4-5\n"
    write({"proc/77/comm": "irqbalance"})
    assert [each.cure for each in findings()] == [None, "sudo systemctl disable --now irqbalance"]


def test_a_card_without_its_modules_is_a_problem_only_for_mlx5(write):
    def lacks(provider):
        config = Config(interface=(InterfaceConfig("eth0", provider),))
        cures = ((each.level, each.cure or "") for each in host_checks.modules(config))
        return [(level, cure.split()[-1]) for level, cure in cures if "modprobe" in cure]

    write({f"{CARD}/vendor": "0x15b3", f"{CARD}/class": "0x020000"})
    assert (lacks("mlx5"), lacks("auto")) == ([("problem", "mlx5_ib")], [("advice", "mlx5_ib")])
    write({f"{CARD}/vendor": "0x8086", "sys/class/infiniband/mlx5_0/node_guid": "0"})
    assert lacks("mlx5") == [("problem", "ib_uverbs")]


def test_huge_pages_are_counted_beside_those_that_others_use(write):
    pages = "sys/kernel/mm/hugepages/hugepages-2048kB"
    write({f"{pages}/nr_hugepages": 100, f"{pages}/free_hugepages": 3})
    settings, needs = InterfaceConfig("eth0", tiles=2), Needs(2048, 1792, 0, 0)
    plan = Plan([InterfacePlan(settings, None, "xdp", needs, ring_chunks=4000)], [], 0, 0)
    (finding,) = host_checks.huge_pages(Config(), plan, [])
    assert finding.cure.startswith("sudo sysctl vm.nr_hugepages=105")


@pytest.mark.parametrize(
    ("setting", "collapses", "level"),
    [("[never] deny", True, "ok"), ("never [deny]", True, "advice"), ("[never]", False, "advice")],
)
def test_transparent_huge_pages_will_do(write, monkeypatch, setting, collapses, level):
    write({"sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages": 0})
    write({"sys/kernel/mm/transparent_hugepage/shmem_enabled": setting})
    if not collapses:
        monkeypatch.setattr(host_checks, "MADV_COLLAPSE", 9999)  # as an old kernel sees it
    elif KERNEL < (6, 1):
        pytest.skip("MADV_COLLAPSE came with Linux 6.1")
    interface = InterfacePlan(InterfaceConfig("eth0"), None, "xdp", Needs(2048, 1792, 0, 0))
    (finding,) = host_checks.huge_pages(Config(), Plan([interface], [], 0, 0), [])
    assert finding.level == level


def test_low_limits_on_socket_buffers_are_named(write, tmp_path, monkeypatch):
    monkeypatch.setattr(host_checks, "missing", list)
    write({"proc/sys/net/core/rmem_max": 212992, "proc/sys/net/core/wmem_max": 1 << 30})
    (finding,) = host_checks.socket_buffers(tmp_path / "proc")
    assert finding.cure == "sudo sysctl net.core.rmem_max=16777216"


def test_lists_of_cpus_are_read_and_written_as_the_kernel_does():
    assert cpus_in("0-2,5,7-8") == {0, 1, 2, 5, 7, 8}
    assert listed({0, 1, 2, 5, 7, 8}) == "0-2,5,7-8"


@pytest.mark.parametrize("check", ["ports", "metrics", "users", "run directory", "Python"])
def test_what_stops_a_start_is_a_problem(host, tmp_path, check):
    with (
        prepared(host, allow=["no-such-user"] if check == "users" else ["root"]) as daemon,
        host.socket() as udp,
        host.socket(kind=socket.SOCK_STREAM) as tcp,
    ):
        if check == "ports":
            udp.bind(("", PORT))
        elif check == "metrics":
            tcp.bind(("127.0.0.1", 9750))
            tcp.listen()
            daemon.config["metrics"]["listen"] = "127.0.0.1:9750"
            daemon.write_config()
        elif check == "run directory":
            daemon.environment["TILED_RUN_DIR"] = str(daemon.file / "run")
        elif check == "Python":
            (tmp_path / "numba.py").write_text("raise ImportError('Numba needs another NumPy')")
            daemon.environment |= {"PYTHONPATH": str(tmp_path), "TILED_CPU": "generic"}
        status, findings = doctor(daemon)
        started = daemon.command("run", "-c", daemon.file, check=False, timeout=240)
    problems = [name for name, each in findings.items() if each["level"] == "problem"]
    assert (status, problems, bool(started.returncode)) == (1, [check], True)


def test_the_ports_of_the_configs_own_daemon_are_no_problem(host):
    with running(host) as daemon:
        assert doctor(daemon)[0] == 0


@pytest.mark.parametrize(
    ("call", "check"),
    [("pidfd_open", "system calls"), ("memfd_create", "system calls"), ("seccomp", "sandbox")],
)
def test_a_call_that_a_policy_forbids_is_a_problem_that_no_package_cures(host, call, check):
    forbidding = f"""if True:
        import errno, os, sys, pyseccomp as seccomp
        rules = seccomp.SyscallFilter(seccomp.ALLOW)
        rules.add_rule(seccomp.ERRNO(errno.EPERM), {call!r})
        if {call!r} == "seccomp":  # which libseccomp would then do by prctl(PR_SET_SECCOMP)
            rules.add_rule(seccomp.ERRNO(errno.EPERM), "prctl", seccomp.Arg(0, seccomp.EQ, 22))
        rules.load()
        os.execv(sys.argv[1], sys.argv[1:])
    """
    with prepared(host) as daemon:
        status, findings = doctor(daemon, sys.executable, "-c", forbidding)
    assert (status, findings[check]["level"], findings[check]["cure"]) == (1, "problem", None)


def test_no_private_folder_for_compiled_code_is_a_problem(host, tmp_path):
    tmp_path.chmod(0o777)
    with prepared(host) as daemon:
        for name in "TILED_CACHE_DIR", "CACHE_DIRECTORY", "XDG_CACHE_HOME", "TMPDIR":
            daemon.environment[name] = str(tmp_path)
        assert doctor(daemon)[1]["compile cache"]["level"] == "problem"


def test_only_modules_that_are_not_loaded_are_prescribed(write):
    def cures():
        return [each.cure for each in host_checks.modules(Config()) if "Mellanox" in each.text]

    write({f"{CARD}/vendor": "0x15b3", f"{CARD}/class": "0x020000"})
    write({"sys/module/mlx5_core/refcnt": 0})
    assert cures() == ["sudo modprobe --all mlx5_ib"]
    write({"sys/module/mlx5_ib/refcnt": 0})
    assert cures() == [None]


def test_a_read_only_dev_shm_is_not_mounted_over(host):
    script = 'mount -t tmpfs -o ro shm /dev/shm && exec "$@"'
    with prepared(host) as daemon:
        _, findings = doctor(daemon, need_tool("unshare"), "--mount", "sh", "-c", script, "sh")
    assert findings["shared memory"]["cure"] == "sudo mount -o remount,rw /dev/shm"
