"""The commands that make keys and queues. Each fills in a record for the compiled half."""

import ctypes

from tests.card import layout
from tests.card.layout import CompletionQueue, Region, WorkQueue
from tests.connectx.events import EventQueue
from tests.connectx.objects import BAD_PARAMETER, BAD_STATE, LIMIT_EXCEEDED, Refused, Thing
from tiled.jit.layout import address_of, round_up

RESET, READY, FAILED = 0, 1, 3
STATES = {RESET: layout.OFF, READY: layout.READY, FAILED: layout.BROKEN}
MOVES = {
    (RESET, RESET),
    (RESET, READY),
    (READY, READY),
    (READY, FAILED),
    (READY, RESET),
    (FAILED, RESET),
}
LINKED, CYCLIC, LINKED_STRIDES, CYCLIC_STRIDES = range(4)
MINI_FORMATS = {0: layout.MINI_HASH, 1: layout.MINI_SUM, 3: layout.MINI_STRIDE_INDEX}
SETS_STRIPPING, SETS_COUNTERS = 1 << 1, 1 << 3
BLOCK, SEGMENT, REGISTER = 64, 16, 512


def _pages_of(wq):
    return [page.pa_h << 32 | page.pa_l << 12 for page in wq.pas]


def _enter(queue, state):
    queue.state = STATES[state]
    if state == RESET:
        queue.consumed = queue.head = queue.rung = queue.strides_used = 0


class QueueCommands:
    def __init__(self, device):
        self._device, self._memory, self._find = device, device.memory, device.objects.find

    def create_eq(self, request, answer):
        return EventQueue(self._device, request)

    def create_mkey(self, request, answer):
        context, listed = request.memory_key_mkey_entry, bytes(request.tail())
        mode = context.access_mode_4_2 << 2 | context.access_mode_1_0
        size = round_up(SEGMENT * context.translations_octword_size, BLOCK)
        if (
            mode > layout.FIXED_KEY_LIST
            or SEGMENT * request.translations_octword_actual_size > size
        ):
            raise Refused(BAD_PARAMETER, f"a key of mode {mode}, or a list that is too long")
        domains = [] if context.free else [self._find("pd", context.pd)]
        key = Thing(*domains, list=ctypes.create_string_buffer(listed[:size], size))
        number = self._device.objects.add("mkey", key)
        if number >= layout.MAX_REGIONS:
            self._device.objects.remove("mkey", number)
            raise Refused(LIMIT_EXCEEDED, "no key is left")
        self._device.card.regions[number] = Region(
            key=number << 8 | context.mkey_7_0,
            is_free=context.free,
            domain=context.pd,
            start=context.start_addr,
            length=-1 if context.length64 else context.len,
            writable=context.lw,
            remote_rights=context.rr | context.rw << 1 | context.a << 2,
            may_change=context.umr_en,
            mode=mode,
            page_shift=context.log_page_size,
            local=address_of(key.list),
            list_size=size,
        )
        key.region, answer.mkey_index = self._device.card.regions[number], number

    def destroy_mkey(self, request, answer):
        self._device.objects.remove("mkey", request.mkey_index).region.key = 0

    def create_cq(self, request, answer):
        context = request.cq_context
        count, size = 1 << context.log_cq_size, 128 if context.cqe_sz else 64
        shape = context.log_page_size, context.page_offset, count * size
        thing = Thing(
            events := self._find("eq", context.c_eqn_or_apu_element),
            self._find("uar", context.uar_page),
            events=events,
            page=context.uar_page,
            ring=self._memory.in_a_row(list(request.pas), *shape),
            staged=ctypes.create_string_buffer(2 * 64 * count),
            doorbell=ctypes.create_string_buffer(8),
        )
        answer.cqn = self._device.objects.add("cq", thing)
        thing.queue = CompletionQueue(
            number=thing.number,
            user_handle=thing.number,
            channel=self._device.completion_channel,
            entries=thing.ring.start,
            count=count,
            entry_size=size,
            record=self._memory.local(context.dbr_addr, 8),
            arm_register=address_of(thing.doorbell),
            staged=address_of(thing.staged),
            mini_format=context.cqe_comp_en and MINI_FORMATS[context.mini_cqe_res_format],
        )

    def _work_queue(self, cq, ring, count, stride, record, user_index):
        completions = self._find("cq", cq)
        queue = WorkQueue(
            user_index=user_index,
            completions=address_of(completions.queue),
            ring=ring.start,
            count=count,
            stride=stride,
            record=self._memory.local(record, 4),
        )
        return Thing(completions, queue=queue, ring=ring, state=RESET)

    def _in_domain(self, thing, number):
        if number:  # mlx5e's queue for what it drops has none, and so can reach no memory
            thing.uses.append(self._find("pd", number))
        thing.queue.domain = number

    def _of_context(self, context, record):
        wq = context.wq
        count, stride = 1 << wq.log_wq_sz, 1 << wq.log_wq_stride
        ring = self._memory.in_a_row(_pages_of(wq), wq.log_wq_pg_sz, wq.page_offset, count * stride)
        thing = self._work_queue(context.cqn, ring, count, stride, record, context.user_index)
        self._in_domain(thing, wq.pd)
        return thing

    def _add_sender(self, kind, thing, page):
        thing.uses.append(self._find("uar", page))
        thing.page, thing.doorbell = page, ctypes.create_string_buffer(REGISTER)
        thing.queue.register = address_of(thing.doorbell)
        thing.queue.number = self._device.objects.add(kind, thing)
        return thing.number

    def create_tis(self, request, answer):
        domain = request.ctx.transport_domain
        return Thing(self._find("transport_domain", domain), domain=domain)

    def create_sq(self, request, answer):
        context = request.ctx
        thing = self._of_context(context, context.wq.dbr_addr + 4)  # the first word is for receives
        if context.tis_lst_sz:
            thing.uses.append(self._find("tis", context.tis_num_0))
            thing.queue.context = thing.uses[-1].domain
        answer.sqn = self._add_sender("sq", thing, context.wq.uar_page)

    def create_rq(self, request, answer):
        context, wq = request.ctx, request.ctx.wq
        thing = self._of_context(context, wq.dbr_addr)
        queue, thing.counter_set = thing.queue, context.counter_set_id
        queue.is_linked, queue.strips_tags = wq.wq_type in (LINKED, LINKED_STRIDES), not context.vsd
        if wq.wq_type in (LINKED_STRIDES, CYCLIC_STRIDES):
            queue.strides = 1 << 9 + (wq.log_wqe_num_of_strides ^ 8) - 8  # the field is signed
            queue.stride_size, queue.shift = 64 << wq.log_wqe_stride_size, 2 * wq.two_byte_shift_en
        answer.rqn = queue.number = self._device.objects.add("rq", thing)

    def _move(self, thing, believed, wanted):
        state = FAILED if thing.queue.state == layout.BROKEN else thing.state
        if state != believed or (state, wanted) not in MOVES:
            raise Refused(
                BAD_STATE, f"a queue in state {state} cannot go from {believed} to {wanted}"
            )
        thing.state = wanted
        _enter(thing.queue, wanted)

    def modify_sq(self, request, answer):
        self._move(self._find("sq", request.sqn), request.sq_state, request.ctx.state)

    def modify_rq(self, request, answer):
        thing = self._find("rq", request.rqn)
        self._move(thing, request.rq_state, request.ctx.state)
        if request.modify_bitmask & SETS_STRIPPING:
            thing.queue.strips_tags = not request.ctx.vsd
        if request.modify_bitmask & SETS_COUNTERS:
            thing.counter_set = request.ctx.counter_set_id

    def _state_of(self, kind, number):
        thing = self._find(kind, number)
        return FAILED if thing.queue.state == layout.BROKEN else thing.state

    def query_sq(self, request, answer):
        answer.sq_context.state = self._state_of("sq", request.sqn)

    def query_rq(self, request, answer):
        answer.rq_context.state = self._state_of("rq", request.rqn)

    def destroy_rq(self, request, answer):
        thing = self._device.objects.remove("rq", request.rqn)
        if counters := self._device.objects.get("q_counter", thing.counter_set):
            counters.out_of_buffer += thing.queue.out_of_buffer

    def alloc_q_counter(self, request, answer):
        return Thing(out_of_buffer=0)

    def query_q_counter(self, request, answer):
        number = request.counter_set_id
        live = [each.queue for each in self._device.objects.all("rq") if each.counter_set == number]
        total = self._find("q_counter", number).out_of_buffer
        answer.out_of_buffer = total + sum(each.out_of_buffer for each in live) & 0xFFFFFFFF

    # Queue pairs only register memory. No RDMA crosses the cable.

    def create_qp(self, request, answer):
        context = request.qpc
        receives = 0 if context.rq_type else SEGMENT << context.log_rq_stride + context.log_rq_size
        count = 0 if context.no_sq else 1 << context.log_sq_size
        shape = context.log_page_size, context.page_offset, receives + BLOCK * count
        ring = self._memory.in_a_row(list(request.pas), *shape)
        ring.start += receives
        place = ring, count, BLOCK, context.dbr_addr + 4
        thing = self._work_queue(context.cqn_snd, *place, context.user_index)
        thing.queue.is_pair = True
        answer.qpn = self._add_sender("qp", thing, context.uar_page)

    def rst2init_qp(self, request, answer):
        self._in_domain(self._find("qp", request.qpn), request.qpc.pd)  # it may be made with none

    def rtr2rts_qp(self, request, answer):
        _enter(self._find("qp", request.qpn).queue, READY)

    def qp_2err(self, request, answer):
        _enter(self._find("qp", request.qpn).queue, FAILED)

    def qp_2rst(self, request, answer):
        _enter(self._find("qp", request.qpn).queue, RESET)
