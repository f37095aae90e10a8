"""Spreads flows over the tiles, and keeps the card's rules equal to the daemon's."""

import hashlib
import logging
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any, Final

from tiled.providers.base import Rule
from tiled.providers.mlx5.device import NEEDS_NET_RAW, QPT_RAW_PACKET, OpenPort, closing
from tiled.providers.mlx5.flows import Flow, flows_for
from tiled.providers.mlx5.library import VerbsError, attempt, pyverbs

log = logging.getLogger("tiled")

# From infiniband/verbs.h and mlx5dv.h.
HASH_TOEPLITZ: Final = 1
HASH_IPV4: Final = 0x03
HASH_IPV6: Final = 0x0C
HASH_UDP_PORTS: Final = 0xC0
HASH_INNER: Final = 1 << 31
QP_INIT_PD_TABLE_AND_HASH: Final = 0x31
DV_QP_INIT_CREATE_FLAGS: Final = 1
DV_QP_TUNNEL_OFFLOADS: Final = 1

# The same in every worker, so that a flow stays on its tile across a restart.
HASH_KEY: Final = hashlib.shake_128(b"tiled").digest(40)
TABLE_SIZE: Final = 512  # large enough that any number of tiles get near equal shares


class Steerer:
    def __init__(
        self, stack: ExitStack, port: OpenPort, work_queues: Sequence[Any], mac: bytes
    ) -> None:
        self._port, self._mac = port, mac
        self._installed: dict[Flow, Any] = {}
        verbs = pyverbs()
        size = min(TABLE_SIZE, port.capabilities.max_table)
        entries = [work_queues[index % len(work_queues)] for index in range(size)]
        with attempt(f"spread flows over the queues of {port.port.device}", NEEDS_NET_RAW):
            attributes = verbs.wq.RwqIndTableInitAttr(size.bit_length() - 1, entries)
            table = closing(stack, verbs.wq.RwqIndTable(port.context, attributes))
            # One queue pair hashes one kind of header.
            self._targets = {
                (ipv6, inner): closing(stack, self._make_hash_qp(table, ipv6, inner))
                for inner in {False, port.capabilities.gre}
                for ipv6 in (False, True)
            }
        stack.callback(self.apply, ())

    def _make_hash_qp(self, table: Any, ipv6: bool, inner: bool) -> Any:
        verbs = pyverbs()
        fields = (HASH_IPV6 if ipv6 else HASH_IPV4) | HASH_UDP_PORTS | (HASH_INNER if inner else 0)
        hashing = verbs.wq.RxHashConf(HASH_TOEPLITZ, len(HASH_KEY), list(HASH_KEY), fields)
        attributes = verbs.qp.QPInitAttrEx(
            QPT_RAW_PACKET,
            cap=verbs.qp.QPCap(0, 0, 0, 0),
            comp_mask=QP_INIT_PD_TABLE_AND_HASH,
            pd=self._port.domain,
            hash_conf=hashing,
            ind_table=table,
        )
        if not inner:
            return verbs.qp.QP(self._port.context, attributes)
        tunnels = verbs.mlx5dv.Mlx5DVQPInitAttr(DV_QP_INIT_CREATE_FLAGS, DV_QP_TUNNEL_OFFLOADS)
        return verbs.mlx5dv.Mlx5QP(self._port.context, attributes, tunnels)

    def _install(self, flow: Flow) -> None:
        verbs, port = pyverbs(), self._port.port
        attributes = verbs.flow.FlowAttr(num_of_specs=len(flow.specs), port=port.number)
        attributes.specs.extend(flow.specs)
        with attempt(f"add a flow rule to {port.device}", NEEDS_NET_RAW):
            target = self._targets[flow.ipv6, flow.inner]
            self._installed[flow] = verbs.flow.Flow(target, attributes)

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
                        self._install(flow)
            except VerbsError as error:
                refusals.append(str(error))
        for flow in [flow for flow in reversed(self._installed) if flow not in wanted]:
            with suppress(pyverbs().Error):  # only a dead card refuses, and `check` reports that
                self._installed.pop(flow).close()
        if refusals:
            log.warning("%d rules are left to the kernel path: %s", len(refusals), refusals[0])
        return len(refusals)
