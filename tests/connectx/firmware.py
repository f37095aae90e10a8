"""Carries out commands. A method named after a command's layout does; any other is refused."""

import struct
import traceback

from tests.connectx import capabilities, pci
from tests.connectx.memory import AccessError
from tests.connectx.objects import BAD_OPCODE, BAD_PARAMETER, INTERNAL_ERROR, Refused, Thing
from tests.connectx.port import PortCommands
from tests.connectx.queues import QueueCommands
from tests.connectx.steering import SteeringCommands

GIVE_PAGES, TAKE_PAGES, PAGES_WANTED = 1, 2, 8
PLAIN = "uar", "pd", "transport_domain", "xrcd", "rmp", "xrc_srq"  # a number, and no behaviour
IGNORED = (  # these succeed, change nothing, and answer zeros
    *("nop", "enable_hca", "disable_hca", "set_issi", "init_hca", "set_roce_address"),
    *("modify_cq", "modify_tis", "modify_rmp", "set_l2_table_entry", "delete_l2_table_entry"),
    *("query_vnic_env", "query_cong_statistics", "modify_vport_state"),
    *("init2init_qp", "init2rtr_qp", "rts2rts_qp"),
)
# The header's names for a few layouts differ from its names for their opcodes.
RENAMED = {"set_flow_table_entry": "set_fte", "delete_flow_table_entry": "delete_fte"}
RENAMED |= {"2err_qp": "qp_2err", "2rst_qp": "qp_2rst"}
LAYOUTS = {"access_reg": "access_register"}


class Firmware:
    def __init__(self, device):
        self._device, self._headers = device, device.headers
        opcodes = self._headers.names("MLX5_CMD_OP_").items()
        self._names = {code: RENAMED.get(name.lower(), name.lower()) for code, name in opcodes}
        self.port, self.steering = PortCommands(device), SteeringCommands(device)
        self._parts = self, self.port, self.steering, QueueCommands(device)
        self._pages, self._maximum, self._current = [], {}, {}

    def execute(self, request, length):
        (opcode,) = struct.unpack_from(">H", request)
        name, answer = self._names.get(opcode, hex(opcode)), bytearray(length)
        views = [
            self._headers.view(layout if layout in self._headers else f"mbox_{way}", data)
            for way, data in (("in", bytearray(request)), ("out", answer))
            for layout in [f"{LAYOUTS.get(name, name)}_{way}"]
        ]
        try:
            self._device.maybe_refuse(name)
            self._dispatch(name, *views)
        except Refused as refusal:
            answer[0], why = refusal.args
            if why:  # else a test asked for it
                self._device.object_to(f"{name} is refused: {why}")
        except AccessError as error:
            answer[0] = BAD_PARAMETER
            self._device.object_to(f"{name} is refused: {error}")
        except Exception:  # the guest lives on, so that its test can fail
            answer[0] = INTERNAL_ERROR
            self._device.object_to(f"{name} failed: {traceback.format_exc()}")
        return answer

    def _dispatch(self, name, request, answer):
        """Every CREATE and ALLOC has the new number in one place, as has every DESTROY."""
        verb, _, kind = name.partition("_")
        made = None
        if part := next((part for part in self._parts if hasattr(part, name)), None):
            made = getattr(part, name)(request, answer)
        elif verb in ("alloc", "create") and kind in PLAIN:
            made = Thing()
        elif verb in ("dealloc", "destroy"):
            self._device.objects.remove(
                kind, self._headers.view("dealloc_pd_in", request.buffer).pd
            )
        elif name not in IGNORED:
            raise Refused(BAD_OPCODE, "it is not modelled")
        if made:
            number = self._device.objects.add(kind, made)
            self._headers.view("alloc_pd_out", answer.buffer).pd = number

    def query_issi(self, request, answer):
        answer.supported_issi_dw0 = 1 << 1
        changes = self._device.changed_capabilities  # a driver is starting
        self._maximum = capabilities.encode(self._headers, self._device.profile, changes)
        self._current = dict(self._maximum)

    def query_pages(self, request, answer):
        answer.num_pages = PAGES_WANTED

    def manage_pages(self, request, answer):
        if request.op_mod == GIVE_PAGES:
            self._pages += list(request.pas)[: request.input_num_entries]
        elif request.op_mod == TAKE_PAGES:
            answer.output_num_entries = min(request.input_num_entries, len(self._pages))
            for at in range(answer.output_num_entries):
                answer.pas[at] = self._pages.pop()

    def query_hca_cap(self, request, answer):
        kind, is_current = divmod(request.op_mod, 2)
        answer.capability = (self._current if is_current else self._maximum).get(kind, b"")

    def set_hca_cap(self, request, answer):
        self._current[request.op_mod >> 1] = bytes(request.capability)

    def query_adapter(self, request, answer):
        answer.query_adapter_struct.set(vsd_vendor_id=pci.VENDOR, ieee_vendor_id=0x0002C9)
        for at, letter in enumerate(b"MODEL"):
            answer.query_adapter_struct.vsd_contd_psid[at] = letter

    def query_special_contexts(self, request, answer):
        answer.set(resd_lkey=0xFFFF00, null_mkey=0xFFFE00)

    def teardown_hca(self, request, answer):
        if left := self._device.objects.census():
            self._device.object_to(f"the driver left these in the card: {dict(left)}")
