"""Spreads flows over the tiles, and keeps the card's rules equal to the daemon's."""

import ctypes
import hashlib
import logging
import struct
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Final

from tiled.jit.layout import address_of
from tiled.providers.base import Rule
from tiled.providers.mlx5.device import NEEDS_NET_RAW, OpenPort
from tiled.providers.mlx5.flows import Flow, flows_for, parts_in
from tiled.rdma import verbs
from tiled.rdma.verbs import VerbsError

log = logging.getLogger("tiled")

# From infiniband/verbs.h and mlx5dv.h.
HASH_TOEPLITZ: Final = 1
HASH_IPV4: Final = 0x03
HASH_IPV6: Final = 0x0C
HASH_UDP_PORTS: Final = 0xC0
HASH_INNER: Final = 1 << 31
QP_INIT_TABLE_AND_HASH: Final = 0x30
DV_QP_INIT_CREATE_FLAGS: Final = 1
DV_QP_TUNNEL_OFFLOADS: Final = 1
TO_QUEUE_PAIR, TO_KERNEL = 0, 7  # MLX5DV_FLOW_ACTION_DEST_IBV_QP and _DEFAULT_MISS

# The same in every worker, so that a flow stays on its tile across a restart.
HASH_KEY: Final = hashlib.shake_128(b"tiled").digest(40)
TABLE_SIZE: Final = 512  # large enough that any number of tiles get near equal shares


def _parameters(match: bytes) -> "ctypes.Array[ctypes.c_char]":
    """struct mlx5dv_flow_match_parameters"""
    return ctypes.create_string_buffer(struct.pack("=Q", len(match)) + match)


class Steerer:
    def __init__(
        self, stack: ExitStack, port: OpenPort, work_queues: Sequence[int], mac: bytes
    ) -> None:
        self._port, self._mac, self._source = port, mac, port.eswitch_source()
        self._matchers: dict[bytes, int] = {}  # by mask
        self._closing_matchers = stack.enter_context(ExitStack())
        self._installed: dict[Flow, int] = {}
        size = min(TABLE_SIZE, port.capabilities.max_table)
        entries = (ctypes.c_int64 * size)(
            *(work_queues[at % len(work_queues)] for at in range(size))
        )
        attributes = verbs.IbvRwqIndTableInitAttr(
            size.bit_length() - 1, ind_tbl=address_of(entries)
        )
        names = "create_rwq_ind_table", "destroy_rwq_ind_table"
        table = port.make(stack, {}, *names, port.device.context, attributes)
        # One queue pair hashes one kind of header.
        self._targets = {
            (ipv6, inner): self._make_hash_qp(stack, table, ipv6, inner)
            for inner in {False, port.capabilities.gre}
            for ipv6 in (False, True)
        }
        stack.callback(self.apply, ())

    def _make_hash_qp(self, stack: ExitStack, table: int, ipv6: bool, inner: bool) -> int:
        fields = (HASH_IPV6 if ipv6 else HASH_IPV4) | HASH_UDP_PORTS | (HASH_INNER if inner else 0)
        key = ctypes.create_string_buffer(HASH_KEY)
        attributes = verbs.IbvQpInitAttrEx(comp_mask=QP_INIT_TABLE_AND_HASH, rwq_ind_tbl=table)
        attributes.rx_hash_function, attributes.rx_hash_fields_mask = HASH_TOEPLITZ, fields
        attributes.rx_hash_key, attributes.rx_hash_key_len = address_of(key), len(HASH_KEY)
        tunnels = verbs.Mlx5dvQpInitAttr(DV_QP_INIT_CREATE_FLAGS, DV_QP_TUNNEL_OFFLOADS)
        return self._port.make_qp(stack, {}, attributes, tunnels if inner else 0)

    def _add(self, flow: Flow) -> int:
        what = f"add a flow rule to {self._port.port.device}"
        if flow.mask not in self._matchers:
            mask = _parameters(flow.mask)
            wanted = verbs.Mlx5dvFlowMatcherAttr(
                match_criteria_enable=parts_in(flow.mask), match_mask=address_of(mask)
            )
            made = verbs.make(
                what, None, "mlx5dv_create_flow_matcher", self._port.device.context, wanted
            )
            self._closing_matchers.callback(verbs.call, "mlx5dv_destroy_flow_matcher", made)
            self._matchers[flow.mask] = made
        target = self._targets[flow.ipv6, flow.inner]
        action = verbs.Mlx5dvFlowActionAttr(qp=target)
        action.type = TO_KERNEL if flow.to_kernel else TO_QUEUE_PAIR
        rule = self._matchers[flow.mask], _parameters(flow.value), 1, action
        return verbs.make(what, NEEDS_NET_RAW, "mlx5dv_create_flow", *rule)

    def apply(self, rules: Sequence[Rule]) -> list[str]:
        """Add before removing, so that no frame slips between. Return why any were refused.

        What the card does not catch still arrives, through the kernel.
        """
        wanted: set[Flow] = set()
        refusals = []
        for rule in rules:
            if rule.tunnel_local and not self._port.capabilities.gre:
                refusals.append(f"{self._port.port.device} cannot look inside GRE.")
                continue
            try:
                for flow in flows_for(rule, self._mac, self._source):
                    wanted.add(flow)
                    if flow not in self._installed:
                        self._installed[flow] = self._add(flow)
            except VerbsError as error:
                refusals.append(str(error))
        for flow in [flow for flow in reversed(self._installed) if flow not in wanted]:
            verbs.call("destroy_flow", self._installed.pop(flow))  # only a dead card refuses
        if refusals:
            log.warning("%d rules are left to the kernel path: %s", len(refusals), refusals[0])
        return refusals
