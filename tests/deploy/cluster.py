"""A Kubernetes whose one node is a guest, with containerd and the kubelet.

The control plane runs outside, where the CPU is not emulated, on a host of the test's own. That
host and the node have one cable between them, and no route to anything else.
"""

import json
import secrets
import shutil
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.deploy import HOME
from tests.deploy.image import PAUSE
from tests.support.needs import need_tool
from tests.support.netns import Namespace
from tests.support.waiting import wait_until
from tests.vm import machine
from tests.vm.debian import call, fetch_packages
from tests.vm.roots import SUITE

NODE, CONTROL = "192.0.2.1", "192.0.2.2"
PATIENCE = 900  # seconds, for a node whose CPU is emulated
# Debian's Prometheus cannot discover pods.
FROM_CONDA = "kubernetes-server=1.34", "kubernetes-client=1.34", "etcd", "prometheus"
FROM_DEBIAN = "containerd", "runc", "containernetworking-plugins"
CONTAINERD = """
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
cni = {{bin_dir = "{plugins}", conf_dir = "{folder}"}}
"""
UNPACKING = """
version = 2
root = "{folder}/images"
state = "{folder}/state"
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
grpc.address = "{folder}/ctr"
debug.level = "error"
"""
POD_NETWORK = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "plugins": [{"type": "ptp", "ipam": {"type": "host-local", "subnet": "198.51.100.0/24"}}],
}
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "cgroupDriver": "cgroupfs",
    "evictionHard": {"memory.available": "100Mi"},
    "localStorageCapacityIsolation": False,
    "makeIPTablesUtilChains": False,
    "resolvConf": "",
    "runtimeRequestTimeout": "10m",
}


def _fetch_programs(folder):
    """Links them into `folder`/bin, and returns the folder of the network's plugins."""
    conda, debian = HOME / "kubernetes", fetch_packages(HOME / "containerd", SUITE, FROM_DEBIAN)
    if not (conda / "bin/kubelet").exists():
        channel = "--override-channels", "--channel=conda-forge"
        call(need_tool("micromamba"), "create", "--yes", f"--prefix={conda}", *channel, *FROM_CONDA)
    (folder / "bin").mkdir()
    for program in (*conda.glob("bin/*"), *debian.glob("usr/bin/*")):
        (folder / "bin" / program.name).symlink_to(program)
    return debian / "usr/lib/cni"


class Cluster:
    """`host` is the control plane's. Each program's log is in `folder`."""

    def __init__(self, stack, folder):
        self._stack, self.folder = stack, folder
        self.host, self.kubeconfig = stack.enter_context(Namespace()), folder / "kubeconfig"
        self._processes = {}

    def start(self, program, *arguments):
        """On the control plane's host, until the cluster ends."""
        with open(self.folder / f"{program}.log", "wb") as log:
            process = self.host.popen(self.folder / "bin" / program, *arguments, stderr=log)
        self._processes[program] = self._stack.enter_context(process)
        self._stack.callback(process.kill)

    def kubectl(self, *arguments, **options):
        where = f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.folder}/cache"
        command = self.folder / "bin/kubectl", *where, "--namespace=tiled", *arguments
        return self.host.run(*command, timeout=PATIENCE, **options).stdout

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output=json"))["items"]

    def wait_until(self, condition, what):
        def is_met():
            ended = [name for name, each in self._processes.items() if each.poll() is not None]
            assert not ended, f"{ended} ended. The logs are in {self.folder}"
            time.sleep(3)  # or kubectl would take the node's CPU
            return condition()

        return wait_until(is_met, PATIENCE, lambda: f"{what}: {self.kubectl('get', 'events')}")

    def write_settings(self):
        folder, token = self.folder, secrets.token_hex()
        plugins, authority = _fetch_programs(folder), str(folder / "apiserver.crt")
        server = {"server": f"https://{CONTROL}:6443", "certificate-authority": authority}
        access = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
        }
        files = {
            "kubeconfig": json.dumps(access),
            "tokens.csv": f"{token},test,test,system:masters\n",
            "containerd.toml": CONTAINERD.format(pause=PAUSE, plugins=plugins, folder=folder),
            "pods.conflist": json.dumps(POD_NETWORK),
            "kubelet.yaml": json.dumps(KUBELET),
        }
        for name, text in files.items():
            (folder / name).write_text(text)
        call("openssl", "genrsa", "-out", folder / "accounts.key")

    def start_control_plane(self):
        folder, access = self.folder, f"--kubeconfig={self.kubeconfig}"
        machine.lay_cable(self.host, CONTROL)
        self.start("etcd", f"--data-dir={folder}/etcd")
        self.start(
            "kube-apiserver",
            *("--etcd-servers=http://127.0.0.1:2379", f"--advertise-address={CONTROL}"),
            *(f"--cert-dir={folder}", f"--token-auth-file={folder}/tokens.csv"),
            *("--authorization-mode=RBAC", "--kubelet-preferred-address-types=InternalIP"),
            "--service-cluster-ip-range=203.0.113.0/24",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={folder}/accounts.key",
            f"--service-account-signing-key-file={folder}/accounts.key",
        )
        self.wait_until(lambda: self.kubectl("get", "--raw=/readyz", check=False) == "ok", "API")
        alone = "--leader-elect=false", "--secure-port=0"
        self.start("kube-scheduler", access, *alone)
        self.start("kube-controller-manager", access, *alone, "--node-monitor-grace-period=10m")

    def make_disk(self, archives):
        """containerd's folder, with the images unpacked. The node would take minutes for that."""
        folder, programs = self.folder, self.folder / "bin"
        (settings := folder / "unpacking.toml").write_text(UNPACKING.format(folder=folder))
        ctr = programs / "ctr", f"--address={folder}/ctr", "--namespace=k8s.io"
        with self.host.popen(programs / "containerd", "--config", settings) as containerd:
            try:
                wait_until((folder / "ctr").exists, PATIENCE, "containerd")
                for archive in archives:
                    call(*ctr, "images", "import", archive)
            finally:
                containerd.terminate()
        call(need_tool("mkfs.ext4"), "-d", folder / "images", folder / "disk", "4G")
        shutil.rmtree(folder / "images")
        self._stack.callback((folder / "disk").unlink)

    def start_node(self):
        folder, script = self.folder, Path(__file__).with_name("node.sh")
        how = {"kernel": "6.18", "disk": folder / "disk", "cpus": 3}  # the daemon asks for two
        node = machine.beside(self.host, (script, folder, NODE), folder / "node.log", **how)
        self._processes["the node"] = self._stack.enter_context(node)
        self.wait_until(lambda: " Ready " in self.kubectl("get", "nodes"), "the node")


@contextmanager
def cluster(folder, archives):
    """Yields it once its node is ready, and has the images of these archives."""
    with ExitStack() as stack:
        made = Cluster(stack, folder)
        made.write_settings()
        made.make_disk(archives)
        made.start_control_plane()
        made.start_node()
        yield made
