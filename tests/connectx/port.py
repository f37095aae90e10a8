"""The commands of the Ethernet port: its registers, its vport context and its counters."""

import struct

from tests.connectx import events
from tests.connectx.objects import BAD_PARAMETER, Refused

PORT_DOWN, PORT_ACTIVE = 1, 4
UP, DOWN = 1, 2
SPEED_100G_CR4 = 1 << 20
FCS, FRAMING = 4, 22  # the port's MTU counts the Ethernet header, one tag and the FCS
IEEE_802_3_COUNTERS = 0
INLINE_ETHERNET_HEADER = 1
ZEROS = {"PFCC", "HOST_ENDIANNESS", "NODE_DESC", "MTCAP"}  # they take writes, and read as zeros
SELECTED = {
    "mtu": ["mtu"],
    "roce_en": ["roce_en"],
    "promisc": ["promisc_uc", "promisc_mc", "promisc_all"],
    "disable_uc_local_lb": ["disable_uc_local_lb"],
    "disable_mc_local_lb": ["disable_mc_local_lb"],
}


class PortCommands:
    def __init__(self, device):
        self._device, self._card, self._headers = device, device.card, device.headers
        self._registers, self._mtu = self._headers.names("MLX5_REG_"), 1500 + FRAMING
        guid = device.mac[:3] + b"\xff\xfe" + device.mac[3:]
        self._context = self._headers.new(
            "nic_vport_context",
            permanent_address=bytes(2) + device.mac,
            mtu=self._mtu,
            min_wqe_inline_mode=INLINE_ETHERNET_HEADER if device.profile.inline_header else 0,
            **dict.fromkeys(("node_guid", "port_guid", "system_image_guid"), guid),
        )
        self._card.max_frame, self._card.turns_round = self._mtu - FCS, True
        self._card.enabled = device.profile.is_virtual_function  # its link is the parent's
        self._was_up = self.is_up

    @property
    def is_up(self):
        return bool(self._card.enabled and not self._card.unplugged)

    def report_link(self):
        if self.is_up != self._was_up:
            self._was_up = self.is_up
            change = PORT_ACTIVE if self.is_up else PORT_DOWN
            self._device.raise_event(events.PORT_CHANGE, struct.pack(">8xB", 1 << 4), change)

    def access_reg(self, request, answer):
        data, name = bytearray(request.tail()), self._registers.get(request.register_id, "")
        if handler := getattr(self, f"_{name.lower()}", None):
            handler(self._headers.view(f"{name.lower()}_reg", data), request.op_mod == 0)
        elif name not in ZEROS:
            raise Refused(BAD_PARAMETER, f"register {request.register_id:#x} is not modelled")
        answer.tail()[: len(data)] = data

    def _pmtu(self, register, is_write):
        if is_write:
            self._mtu = register.admin_mtu
            self._card.max_frame = self._mtu - FCS
        register.set(max_mtu=10000, admin_mtu=self._mtu, oper_mtu=self._mtu)

    def _ptys(self, register, is_write):
        for kind in "capability", "admin", "oper":
            register.set(**{f"eth_proto_{kind}": SPEED_100G_CR4})

    def _paos(self, register, is_write):
        if is_write and not self._device.profile.is_virtual_function:
            self._card.enabled = register.admin_status == UP
            self.report_link()
        register.admin_status = UP if self._card.enabled else DOWN
        register.oper_status = UP if self.is_up else DOWN

    def _ppcnt(self, register, is_write):
        if register.grp == IEEE_802_3_COUNTERS:
            counters = self._card.counters
            values = {
                "a_frames_transmitted_ok": counters.wire_out,
                "a_frames_received_ok": counters.wire_in,
                "a_octets_transmitted_ok": counters.wire_out_bytes + FCS * counters.wire_out,
                "a_octets_received_ok": counters.wire_in_bytes + FCS * counters.wire_in,
                "a_frame_too_long_errors": counters.oversize,
            }
            group = register.counter_set.eth_802_3_cntrs_grp_data_layout
            for name, value in values.items():
                group.set(**{f"{name}_high": value >> 32, f"{name}_low": value & 0xFFFFFFFF})

    def query_vport_counter(self, request, answer):
        counters = self._card.counters
        answer.received_eth_unicast.set(packets=counters.wire_in, octets=counters.wire_in_bytes)
        sent = {"packets": counters.wire_out, "octets": counters.wire_out_bytes}
        answer.transmitted_eth_unicast.set(**sent)

    def query_vport_state(self, request, answer):
        answer.set(admin_state=1, state=self.is_up)

    def query_nic_vport_context(self, request, answer):
        answer.nic_vport_context = bytes(self._context)

    def modify_nic_vport_context(self, request, answer):
        wanted = request.nic_vport_context
        for selector, names in SELECTED.items():
            if getattr(request.field_select, selector):
                self._context.set(**{name: getattr(wanted, name) for name in names})
        self._card.turns_round = not self._context.disable_uc_local_lb

    def query_hca_vport_pkey(self, request, answer):
        answer.pkey[0].pkey = 0xFFFF  # mlx5_ib does not register without it, even on Ethernet
