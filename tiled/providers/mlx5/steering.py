"""Spreads flows over the tiles, and keeps the card's rules equal to the daemon's."""

import ctypes
import hashlib
import logging
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Final

from tiled.jit.layout import address_of
from tiled.providers.base import Rule
from tiled.providers.mlx5.device import OpenPort
from tiled.providers.mlx5.flows import Flow, flows_for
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

# The same in every worker, so that a flow stays on its tile across a restart.
HASH_KEY: Final = hashlib.shake_128(b"tiled").digest(40)
TABLE_SIZE: Final = 512  # large enough that any number of tiles get near equal shares


class Steerer:
    def __init__(
        self, stack: ExitStack, port: OpenPort, work_queues: Sequence[int], mac: bytes
    ) -> None:
        self._port, self._mac = port, mac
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

    def apply(self, rules: Sequence[Rule]) -> int:
        """Add before removing, so that no frame slips between. Return how many were refused.

        What the card does not catch still arrives, through the kernel.
        """
        wanted: set[Flow] = set()
        refusals = []
        for rule in rules:
            if rule.tunnel_local and not self._port.capabilities.gre:
                refusals.append(f"{self._port.port.device} cannot look inside GRE.")
                continue
            try:
                for flow in flows_for(rule, self._mac):
                    wanted.add(flow)
                    if flow not in self._installed:
                        target = self._targets[flow.ipv6, flow.inner]
                        self._installed[flow] = self._port.add_flow(target, flow.specs)
            except VerbsError as error:
                refusals.append(str(error))
        for flow in [flow for flow in reversed(self._installed) if flow not in wanted]:
            verbs.call("destroy_flow", self._installed.pop(flow))  # only a dead card refuses
        if refusals:
            log.warning("%d rules are left to the kernel path: %s", len(refusals), refusals[0])
        return len(refusals)
