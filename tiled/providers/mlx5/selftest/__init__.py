"""Checks on a real card what the provider assumes, with libmlx5's own calls as the witness.

What tiled assumes of a card follows. Sources are in rdma-core 44, or under "Linux" in mlx5_ib and
mlx5e. Beyond our own reading, each is vouched for by:

    kernel        the real drivers decide it, and did so in the lab, on Linux 6.1, 6.12 and 6.18
    drivers       mlx5e, libmlx5 or DPDK relies on the same, and works on the same model
    only a card   the check, where there is one, tells for yours

- The layouts of libibverbs' and libmlx5's structs.
      Source: verbs.h, mlx5dv.h. Check: all, pyverbs. Vouched for by: kernel.
- Our rules come before mlx5e's, and a miss reaches the host.
      Source: Linux fs_core.c. Check: steering. Vouched for by: kernel.
- A rule with no multicast MAC is tried before multicast rules.
      Source: Linux fs.c, raw_fs_is_multicast. Check: no. Vouched for by: kernel.
- One hash queue pair for each IP version; inner hashing needs tunnel offloads.
      Source: Linux qp.c, create_rss_raw_qp_tir. Check: spreading, gre. Vouched for by: kernel.
- Frames turn round between two contexts of one port.
      Source: Linux main.c, mlx5_ib_enable_lb. Check: loopback. Vouched for by: kernel, which
      switches it on.
- A send ring that is mapped read-only can be pinned.
      Source: Linux umem.c. Check: send-ring. Vouched for by: kernel. For 6.1, tiled makes it
      writable for a moment.
- A dead worker's objects all leave the card; a reset or an unbinding ends its context.
      Source: Linux rdma_core.c. Check: no. Vouched for by: kernel.
- rx_errors has frames above the MTU, and out_of_buffer those that find no chunk.
      Source: Linux en_main.c, counters.c. Check: no. Vouched for by: kernel (6.1 and 6.18), for
      where the card's counts go.
- A send request's layout, inline or by address, with or without the 18-byte header.
      Source: qp.c. Check: requests. Vouched for by: drivers: libmlx5 writes the same bytes.
- libmlx5 writes the inline header's length before it refuses too long a request.
      Source: qp.c. Check: requests. Vouched for by: drivers: libmlx5 44 and 59.
- A doorbell is the record, then the last request's first 8 bytes. BlueFlame takes a whole request,
  by rising address.
      Source: qp.c, post_send_db. Check: send, blueflame. Vouched for by: drivers.
- A receive request is one data segment, and 16 bits of the record count.
      Source: qp.c, mlx5_post_wq_recv. Check: receive. Vouched for by: drivers.
- A completion's fields, owner bit and 24-bit index. Receives complete in order, and one send
  completion covers all before it.
      Source: cq.c. Check: receive, send. Vouched for by: drivers.
- Arming: a two-bit sequence number and the index.
      Source: cq.c, mlx5_arm_cq. Check: wake-up. Vouched for by: drivers.
- A compressed session, a striding request and its fillers, an enhanced multi-packet request.
      Source: DPDK's mlx5_rx.c, mlx5_tx.h. Check: compression, strides, multi-packet. Vouched for
      by: drivers: mlx5e for the last two, and testpmd. Its vector decoder cannot take a session
      that wraps, and its scalar one keeps 16 bits of its index.
- The places of a rule's fields, and that "no customer tag" means no tag at all.
      Source: Linux mlx5_ifc.h, en_fs.c. Check: steering, vlans. Vouched for by: drivers: mlx5e's
      own rules use most of them.
- The card matches on "not a fragment", a second tag, and GRE's flags and key.
      Source: Linux mlx5_ifc.h. Check: fragments, gre. Vouched for by: only a card.
- A completion queue as long as its receive queue cannot overrun.
      Source: none found. Check: receive, in part. Vouched for by: only a card.
- L3_OK and L4_OK together mean good checksums, for IPv6 too.
      Source: cq.c, which reports them for IPv4 alone. Check: checksums. Vouched for by: only a
      card.
- Timestamps count the free-running clock.
      Source: Linux qp.c, get_ts_format. Check: timestamps. Vouched for by: only a card.
- A frame too long for its buffer need not break the queue. Queues outlive a lost link.
      Source: none found. Check: no. Vouched for by: only a card.
- The barriers, on x86-64 and AArch64.
      Source: util/udma_barrier.h. Check: no. Vouched for by: only a card. A test reads the emitted
      assembly.
- A card that has taken over a bond picks an active port itself.
      Source: Linux qp.c, get_tx_affinity. Check: no. Vouched for by: only a card.
- In switchdev mode, a rule must name its port's metadata.
      Source: Linux fs.c, mlx5_ib_set_rule_source_port. Check: no. Vouched for by: only a card.
"""
