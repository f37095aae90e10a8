"""What QUERY_HCA_CAP answers. Whatever is not named here is zero, so its commands never come."""

# ruff: noqa: C408

from tests.card.layout import MAX_SESSION

GENERAL, ETHERNET, ROCE, FLOW_TABLES = 0, 1, 4, 7
INLINE_BY_VPORT, NO_INLINE_HEADER = 1, 2
FIELDS = """dmac smac ether_type ip_version first_prio first_cfi first_vid sip dip frag ip_protocol
    ip_ecn ip_dscp udp_sport udp_dport tcp_sport tcp_dport"""


def _ones(names):
    return dict.fromkeys(names.split(), 1)


def _general(profile):
    is_physical = int(not profile.is_virtual_function)
    return _ones("""
        port_type num_ports eth_net_offloads nic_flow_table vport_counters cqe_version cq_moderation
        uar_4k bf roce rc ud xrc striding_rq umr_ptr_rlky umr_extended_translation_offset null_mkey
        relaxed_ordering_write relaxed_ordering_read relaxed_ordering_write_umr
        relaxed_ordering_read_umr modify_rq_counter_set_id out_of_seq_cnt end_pad pad_tx_eth_packet
        num_vhca_ports native_port_num max_tc cqe_compression fixed_buffer_size
    """) | dict(
        eswitch_manager=is_physical, vport_group_manager=is_physical,
        disable_local_lb_uc=profile.spares_loopback, disable_local_lb_mc=profile.spares_loopback,
        # What came with the ConnectX-5.
        ext_stride_num_range=profile.multi_packet, mini_cqe_resp_stride_index=profile.multi_packet,
        log_max_qp=14, log_max_qp_sz=15, log_max_srq=14, log_max_srq_sz=15, log_max_cq=16,
        log_max_cq_sz=22, log_max_eq=6, log_max_eq_sz=22, max_num_eqs=64, log_max_mkey=14,
        log_max_mrw_sz=64, log_max_klm_list_size=16, log_max_pd=16, log_max_xrcd=16,
        log_max_transport_domain=16, log_max_msg=30, log_max_mcg=14, max_qp_mcg=240, log_max_rq=14,
        log_max_sq=14, log_max_tir=14, log_max_tis=14, log_max_rmp=14, log_max_rqt=14,
        log_max_rqt_size=11, log_max_wq_sz=15, max_wqe_sz_sq=1024, max_wqe_sz_rq=512,
        max_qp_cnt=255, log_max_ra_req_qp=4, log_max_ra_res_qp=4, log_min_stride_sz_rq=6,
        log_max_stride_sz_rq=13, log_max_current_uc_list=7, log_max_current_mc_list=10,
        log_max_vlan_list=12, log_max_l2_table=10, uar_sz=5, log_pg_sz=12, log_bf_reg_size=9,
        num_of_uars_per_page=1, cqe_compression_max_num=MAX_SESSION, cqe_compression_timeout=8,
        device_frequency_khz=profile.clock_khz, device_frequency_mhz=profile.clock_khz // 1000,
    )  # fmt: skip


def _ethernet(profile):
    return _ones("""
        csum_cap vlan_cap self_lb_en_modifiable reg_umr_sq cqe_checksum_full tunnel_stateless_gre
    """) | {
        "max_lso_cap": 18,
        "rss_ind_tbl_cap": 11,
        "enhanced_multi_pkt_send_wqe": profile.multi_packet,
        "wqe_inline_mode": INLINE_BY_VPORT if profile.inline_header else NO_INLINE_HEADER,
    }


def _flow_tables():
    fields = _ones("outer_gre_protocol outer_gre_key")
    fields |= {f"{layer}_{name}": 1 for layer in ("outer", "inner") for name in FIELDS.split()}
    receive = _ones("""
        ft_support flow_modify_en modify_root identified_miss_table_mode flow_table_modify
    """) | dict(
        log_max_ft_size=22, max_ft_level=255, log_max_ft_num=16, log_max_destination=6,
        log_max_flow=22, ft_field_support=fields, ft_field_bitmask_support=fields,
    )  # fmt: skip
    return {"nic_rx_multi_path_tirs": 1, "flow_table_properties_nic_receive": receive}


def encode(headers, profile, changes):
    """Each of `changes` goes to the first kind of capability that has a field of its name."""
    roce = {"l3_type": 6, "roce_version": 5, "roce_address_table_size": 16}
    roce |= {"r_roce_dest_udp_port": 4791, "r_roce_min_src_udp_port": 0xC000}
    views = {
        GENERAL: headers.new("cmd_hca_cap", **_general(profile)),
        ETHERNET: headers.new("per_protocol_networking_offload_caps", **_ethernet(profile)),
        ROCE: headers.new("roce_cap", r_roce_max_src_udp_port=0xFFFF, **roce),
        FLOW_TABLES: headers.new("flow_table_nic_cap", **_flow_tables()),
    }
    for name, value in changes.items():
        next(view for view in views.values() if name in view).set(**{name: value})
    return {kind: bytes(view) for kind, view in views.items()}
