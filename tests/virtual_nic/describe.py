"""What the card says of itself, in answers to queries and in sysfs."""

import shutil
from struct import pack

from tests.card.layout import MAX_SESSION

DEVICE = "mlx5_0"
PCI = "0000:3b:00.0"
REGISTERS = 128
MAX_REQUESTS, MAX_ENTRIES, MAX_TABLE = 1 << 15, 1 << 22, 2048
RAW_IP_CHECKSUM, FLOW_STEERING = 1 << 26, 1 << 29
GRE_OFFLOAD = 2


def guid(mac):
    return mac[:3] + b"\x03\x00" + mac[3:]


def context(model):
    """struct mlx5_ib_alloc_ucontext_resp"""
    profile = model.profile
    limits = pack("=4I2H3I", 1 << 18, 512, REGISTERS, 64, 1024, 512, *[MAX_REQUESTS] * 3)
    inline_mode = 2 if profile.inline_header else 1
    features = pack("=2H2I4B", 1, 0, bool(profile.clock_khz), 72, 1, 1, inline_mode, 0)
    return limits + features + pack("=Q4I", 0, 12, 1, 0, 0)


def device(model):
    """struct ib_uverbs_ex_query_device_resp, and struct mlx5_ib_query_device_resp"""
    profile = model.profile
    major, minor, patch = profile.firmware
    flags = FLOW_STEERING | (RAW_IP_CHECKSUM if profile.checksums else 0)
    core = pack("=Q8s8sqq", major << 32 | minor << 16 | patch, *[guid(model.mac)] * 2, -1, -4096)
    # As the kernel does, it reckons max_qp_wr in requests of 256 bytes.
    core += pack("=8I", 0x2C9, profile.part, 0, 1 << 18, MAX_REQUESTS // 4, flags, 30, 30)
    core += pack("=4I80xHBB4x", 1 << 24, MAX_ENTRIES - 1, 1 << 24, 1 << 23, 1, 16, 1)
    timestamp_mask = (1 << 63) - 1 if profile.clock_khz else 0
    core += pack("=II24xQQQ", 0, 304, timestamp_mask, profile.clock_khz, flags)
    core += pack("=6I", 1 << 8, 1 << 16, MAX_TABLE, 0, 1 << 23, 4 if profile.checksums else 0)
    fields = 0xFF | (1 << 31 if profile.tunnels else 0)
    driver = pack("=II8xQB7x", 0, 104, fields, 1)
    driver += pack("=II16x", *((MAX_SESSION, 7) if profile.compression else (0, 0)))
    driver += pack("=II8x", 6 * profile.multi_packet, profile.compression)
    driver += pack("=5I4x", *((6, 13, 9, 16, 1 << 8) if profile.strides else [0] * 5))
    return core, driver + pack("=I4x", GRE_OFFLOAD if profile.tunnels else 0)


def port(model):
    """struct ib_uverbs_query_port_resp"""
    state, physical = (4, 5) if model.port_is_up else (1, 3)
    return pack("=5I3H3B5x5Bx", 0, 1 << 30, 0, 0, 1, 1, 0, 0, state, 5, 3, 2, 32, physical, 2, 0)


def write_tree(root, files):
    for name, value in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        fresh = path.with_name(".new")
        fresh.write_text(f"{value}\n")
        fresh.replace(path)


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(target)


def add_to_sysfs(model):
    root, profile = model.folder / "sys", model.profile
    function = f"bus/pci/devices/{PCI}"
    rdma, node = f"class/infiniband/{DEVICE}", "class/infiniband_verbs/uverbs0"
    vendor = "000015B3"
    files = {
        f"{function}/modalias": f"pci:v{vendor}d{profile.part:08X}sv{vendor}sd00000001bc02sc00i00",
        f"{function}/numa_node": 0,
        f"{function}/vendor": "0x15b3",
        f"{function}/device": hex(profile.part),
        f"{function}/subsystem_vendor": "0x15b3",
        f"{function}/subsystem_device": "0x0001",
        f"{function}/class": "0x020000",
        f"{function}/resource": "\n".join(["0x0 0x0 0x0"] * 6),
        f"{function}/uevent": f"PCI_SLOT_NAME={PCI}",
        f"{function}/net/{model.interface}/dev_port": 0,
        "bus/pci/drivers/mlx5_core/uevent": "",
        "class/infiniband_verbs/abi_version": 6,
        f"{node}/ibdev": DEVICE,
        f"{node}/dev": "1:3",  # /dev/null, which the shim opens in its place
        f"{node}/abi_version": 1,
        f"{rdma}/node_type": "1: CA",
        f"{rdma}/node_guid": guid(model.mac).hex(":", 2),
        f"{rdma}/fw_ver": "{}.{}.{:04}".format(*profile.firmware),
        f"{rdma}/hca_type": f"MT{profile.part}",
        f"{rdma}/board_id": "VIRTUAL_NIC",
        f"{rdma}/ports/1/link_layer": "Ethernet",
        f"{rdma}/ports/1/rate": "100 Gb/sec (4X EDR)",
        f"{rdma}/ports/1/gids/0": "fe80:0000:0000:0000:" + guid(model.mac).hex(":", 2),
        f"{rdma}/ports/1/pkeys/0": "0xffff",
    }
    write_tree(root, files)
    link(root / function / "driver", "../../drivers/mlx5_core")
    link(root / rdma / "device", f"../../../{function}")
    link(root / node / "device", f"../../../{function}")


def changing_files(model):
    port, counters = f"class/infiniband/{DEVICE}/ports/1", model.card.counters
    return {
        f"{port}/state": "4: ACTIVE" if model.port_is_up else "1: DOWN",
        f"{port}/hw_counters/out_of_buffer": counters.out_of_buffer,
    }


def remove_from_sysfs(model):
    for folder in f"infiniband/{DEVICE}", "infiniband_verbs/uverbs0":
        shutil.rmtree(model.folder / "sys/class" / folder)
