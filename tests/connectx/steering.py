"""The commands that make the receive flow tables, and the hashes at their ends."""

from tests.card import layout
from tests.card.layout import Match, Target
from tests.card.tables import ENABLE_BITS, Entry, FlowTable, addresses, enabled_part, is_within
from tests.connectx.objects import BAD_PARAMETER, BAD_STATE, LIMIT_EXCEEDED, Refused, Thing
from tiled.jit.layout import address_of

NIC_RECEIVE = 0
DROP, FORWARD = 2, 4
TO_TABLE, TO_TIR = 1, 2
GO_TO_TABLE = 1
TOEPLITZ = 2
OWN_UNICAST, OWN_MULTICAST = 1, 2  # mlx5_ib sets these bits of self_lb_block to *allow* them


def _destinations(context):
    """Kinds and numbers. They are 8 bytes apart, though the header's union has 16."""
    listed = context.tail()
    places = range(0, 8 * context.destination_list_size, 8)
    return [(listed[at], int.from_bytes(listed[at + 1 : at + 4])) for at in places]


def _hash_fields(selector):
    addresses, ports = selector.selected_fields & 3, selector.selected_fields >> 2 & 3
    return addresses << 2 * selector.l3_prot_type | ports << 4 + 2 * selector.l4_prot_type


def _set_hash(target, context):
    inner = _hash_fields(context.rx_hash_field_selector_inner)
    fields = (
        inner | layout.HASH_INNER if inner else _hash_fields(context.rx_hash_field_selector_outer)
    )
    target.fields = fields if context.rx_hash_fn == TOEPLITZ else 0
    target.key[:] = b"".join(word.to_bytes(4) for word in context.rx_hash_toeplitz_key)


def _set_loopback(target, context):
    target.own_unicast = context.self_lb_block & OWN_UNICAST
    target.own_multicast = context.self_lb_block & OWN_MULTICAST


class SteeringCommands:
    def __init__(self, device):
        self._device, self._objects, self._find = device, device.objects, device.objects.find
        self._changed = set()

    def tell_engine(self):
        while self._changed:
            table = self._changed.pop()
            table.laid_out.fill([table.entries[index].entry for index in sorted(table.entries)])

    def _set_members(self, table, context):
        members = list(context.rq_num)[: context.rqt_actual_size]
        table.uses = [self._find("rq", each.rq_num) for each in members]
        table.queues = addresses(each.queue for each in table.uses)

    def create_rqt(self, request, answer):
        self._set_members(table := Thing(), request.rqt_context)
        return table

    def modify_rqt(self, request, answer):
        self._set_members(table := self._find("rqt", request.rqtn), request.ctx)
        for tir in (each for each in self._objects.all("tir") if table in each.uses):
            tir.target.queues, tir.target.count = address_of(table.queues), len(table.uses)

    def create_tir(self, request, answer):
        context = request.ctx
        tir = Thing(self._find("transport_domain", context.transport_domain))
        tir.target = Target(context=context.transport_domain, tunnels=context.tunneled_offload_en)
        if context.disp_type:
            tir.uses.append(table := self._find("rqt", context.indirect_table))
            tir.target.queues, tir.target.count = address_of(table.queues), len(table.uses)
        else:
            tir.uses.append(self._find("rq", context.inline_rqn))
            tir.queues = addresses([tir.uses[-1].queue])
            tir.target.queues, tir.target.count = address_of(tir.queues), 1
        _set_hash(tir.target, context)
        _set_loopback(tir.target, context)
        return tir

    def modify_tir(self, request, answer):
        target = self._find("tir", request.tirn).target
        if request.bitmask.self_lb_en:
            _set_loopback(target, request.ctx)
        if request.bitmask.hash:
            _set_hash(target, request.ctx)

    def _later_table(self, table, number):
        later = self._find("flow_table", number)
        if later.level <= table.level:
            raise Refused(BAD_PARAMETER, f"level {table.level} cannot lead to level {later.level}")
        return later

    def _set_miss(self, table, context):
        goes_on = context.table_miss_action == GO_TO_TABLE
        table.uses = [self._later_table(table, context.table_miss_id)] if goes_on else []
        table.laid_out.record.miss = address_of(table.uses[0].laid_out.record) if goes_on else 0

    def create_flow_table(self, request, answer):
        context = request.flow_table_context
        if request.table_type != NIC_RECEIVE:
            raise Refused(BAD_PARAMETER, f"tables of type {request.table_type} are not modelled")
        table = Thing(level=context.level, size=1 << context.log_size, entries={})
        table.laid_out = FlowTable()
        self._set_miss(table, context)
        return table

    def modify_flow_table(self, request, answer):
        self._set_miss(self._find("flow_table", request.table_id), request.flow_table_context)

    def set_flow_table_root(self, request, answer):
        root = None if request.op_mod else self._find("flow_table", request.table_id)
        self._device.card.root = address_of(root.laid_out.record) if root else 0

    def destroy_flow_table(self, request, answer):
        table = self._objects.remove("flow_table", request.table_id)
        if self._device.card.root == address_of(table.laid_out.record):
            self._device.card.root = 0

    def create_flow_group(self, request, answer):
        table = self._find("flow_table", request.table_id)
        places = range(request.start_flow_index, request.end_flow_index + 1)
        others = (each.places for each in self._objects.all("flow_group") if table in each.uses)
        if places.stop > table.size or any(places[0] in o or o[0] in places for o in others):
            raise Refused(BAD_PARAMETER, "the group overlaps another, or its table's end")
        if request.match_criteria_enable >> ENABLE_BITS:
            raise Refused(BAD_PARAMETER, "the group matches on fields that are not modelled")
        mask = enabled_part(bytes(request.match_criteria), request.match_criteria_enable)
        return Thing(table, places=places, mask=mask)

    def destroy_flow_group(self, request, answer):
        self._objects.remove("flow_group", request.group_id)

    def set_fte(self, request, answer):
        table, context = self._find("flow_table", request.table_id), request.flow_context
        group, index = self._find("flow_group", context.group_id), request.flow_index
        value = bytes(context.match_value)
        if table not in group.uses or index not in group.places or not is_within(value, group.mask):
            raise Refused(BAD_PARAMETER, "the entry, or its value, lies outside its group")
        if (index in table.entries) != bool(request.op_mod):
            raise Refused(BAD_STATE, "a new entry is there already, or one to change is not")
        if context.action not in (DROP, FORWARD):
            raise Refused(BAD_PARAMETER, f"the action {context.action:#x} is not modelled")
        if not request.op_mod and len(self._objects.all("flow_entry")) >= self._device.flow_room:
            raise Refused(LIMIT_EXCEEDED, None)
        listed = _destinations(context)
        tirs = [self._find("tir", number) for kind, number in listed if kind == TO_TIR]
        tables = [self._later_table(table, number) for kind, number in listed if kind == TO_TABLE]
        if index not in table.entries:
            self._objects.add("flow_entry", table.entries.setdefault(index, Thing()))
        table.entries[index].uses = [group, *tirs, *tables]
        table.entries[index].entry = Entry(
            value[: Match.SIZE],
            group.mask,
            targets=tuple(address_of(tir.target) for tir in tirs),
            table=address_of(tables[0].laid_out.record) if tables else 0,
            drops=context.action == DROP,
            tag=context.flow_tag,
        )
        self._changed.add(table)

    def delete_fte(self, request, answer):
        table = self._find("flow_table", request.table_id)
        if request.flow_index not in table.entries:
            raise Refused(BAD_STATE, "there is no such entry")
        self._objects.remove("flow_entry", table.entries.pop(request.flow_index).number)
        self._changed.add(table)
