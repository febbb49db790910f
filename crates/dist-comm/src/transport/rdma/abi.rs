//! The parts of `<infiniband/verbs.h>` that we use, under their C names.
//!
//! Depends on nothing, so that a test can include this file and have a C compiler check every size,
//! offset and constant against the header. A field whose name starts with `_` stands for C fields
//! that we never touch. A structure marked `whole` has the header's size. One marked `start`
//! declares only the leading fields, which is enough where the library allocates it or fills only
//! those.

#![allow(non_camel_case_types, dead_code, reason = "mirrors a C header")]

use std::ffi::{c_char, c_int, c_uint, c_void};

macro_rules! declare {
    (
        constants { $($constant:ident: $kind:ty = $value:expr;)* }
        $($extent:ident $name:ident { $($field:ident: $type:ty,)* })*
    ) => {
        $(pub const $constant: $kind = $value;)*
        $(
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub struct $name { $(pub $field: $type,)* }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: every field is a number, a raw pointer or an optional function.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        /// C expressions that are true if these declarations are right.
        #[cfg(test)]
        pub fn assertions() -> Vec<String> {
            let mut assertions = vec![$(format!("{} == {}", stringify!($constant), $constant)),*];
            $(
                let name = concat!("struct ", stringify!($name));
                let relation = if stringify!($extent) == "whole" { "==" } else { ">=" };
                assertions.push(format!("sizeof({name}) {relation} {}", size_of::<$name>()));
                $(if let field = stringify!($field) && !field.starts_with('_') {
                    let (offset, size) = (std::mem::offset_of!($name, $field), size_of::<$type>());
                    assertions.push(format!("offsetof({name}, {field}) == {offset}"));
                    assertions.push(format!("sizeof((({name} *)0)->{field}) == {size}"));
                })*
            )*
            assertions
        }
    };
}

type Post<Request> = unsafe extern "C" fn(*mut ibv_qp, *mut Request, *mut *mut Request) -> c_int;

/// A union in C, aligned like its halves.
#[repr(C, align(8))]
#[derive(Clone, Copy)]
pub struct ibv_gid(pub [u8; 16]);

declare! {
    constants {
        IBV_TRANSPORT_IB: c_int = 0;
        IBV_PORT_ACTIVE: c_uint = 4;
        IBV_LINK_LAYER_ETHERNET: u8 = 2;
        IBV_QPF_GRH_REQUIRED: u8 = 1;
        IBV_GID_TYPE_ROCE_V2: u32 = 2;
        IBV_MTU_256: c_uint = 1;
        IBV_MTU_4096: c_uint = 5;
        IBV_ACCESS_LOCAL_WRITE: c_int = 1;
        IBV_QPT_RC: c_uint = 2;
        IBV_QPS_INIT: c_uint = 1;
        IBV_QPS_RTR: c_uint = 2;
        IBV_QPS_RTS: c_uint = 3;
        IBV_QP_STATE: c_int = 1 << 0;
        IBV_QP_ACCESS_FLAGS: c_int = 1 << 3;
        IBV_QP_PKEY_INDEX: c_int = 1 << 4;
        IBV_QP_PORT: c_int = 1 << 5;
        IBV_QP_AV: c_int = 1 << 7;
        IBV_QP_PATH_MTU: c_int = 1 << 8;
        IBV_QP_TIMEOUT: c_int = 1 << 9;
        IBV_QP_RETRY_CNT: c_int = 1 << 10;
        IBV_QP_RNR_RETRY: c_int = 1 << 11;
        IBV_QP_RQ_PSN: c_int = 1 << 12;
        IBV_QP_MAX_QP_RD_ATOMIC: c_int = 1 << 13;
        IBV_QP_MIN_RNR_TIMER: c_int = 1 << 15;
        IBV_QP_SQ_PSN: c_int = 1 << 16;
        IBV_QP_MAX_DEST_RD_ATOMIC: c_int = 1 << 17;
        IBV_QP_DEST_QPN: c_int = 1 << 20;
        IBV_WR_SEND_WITH_IMM: c_uint = 3;
        IBV_SEND_SIGNALED: c_uint = 1 << 1;
        IBV_SEND_INLINE: c_uint = 1 << 3;
        IBV_WC_SUCCESS: c_uint = 0;
        IBV_WC_WITH_IMM: c_uint = 1 << 1;
    }

    start ibv_device {
        _ops: [usize; 2],
        node_type: c_int,
        transport_type: c_int,
        name: [c_char; 64],
    }
    // The header's inline functions call through this table; the library does not export them.
    start ibv_context_ops {
        _before_poll: [usize; 11],
        poll_cq: Option<unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int>,
        req_notify_cq: Option<unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int>,
        _before_post: [usize; 12],
        post_send: Option<Post<ibv_send_wr>>,
        post_recv: Option<Post<ibv_recv_wr>>,
        _rest: [usize; 5],
    }
    start ibv_context {
        device: *mut ibv_device,
        ops: ibv_context_ops,
    }
    start ibv_pd {
        context: *mut ibv_context,
    }
    start ibv_mr {
        _before: [usize; 4],
        handle: u32,
        lkey: u32,
    }
    start ibv_comp_channel {
        context: *mut ibv_context,
        fd: c_int,
    }
    start ibv_cq {
        context: *mut ibv_context,
    }
    start ibv_qp {
        _before: [usize; 6],
        handle: u32,
        qp_num: u32,
    }
    // The exported `ibv_query_port` fills only the fields that its first version had.
    start ibv_port_attr {
        state: c_uint,
        max_mtu: c_uint,
        active_mtu: c_uint,
        gid_tbl_len: c_int,
        _counters: [u32; 4],
        pkey_tbl_len: u16,
        lid: u16,
        _subnet: [u8; 7],
        active_width: u8,
        active_speed: u8,
        phys_state: u8,
        link_layer: u8,
        flags: u8,
        port_cap_flags2: u16,
    }
    whole ibv_gid_entry {
        gid: ibv_gid,
        gid_index: u32,
        port_num: u32,
        gid_type: u32,
        ndev_ifindex: u32,
    }
    whole ibv_qp_cap {
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
    }
    whole ibv_qp_init_attr {
        qp_context: *mut c_void,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        srq: *mut c_void,
        cap: ibv_qp_cap,
        qp_type: c_uint,
        sq_sig_all: c_int,
    }
    whole ibv_global_route {
        dgid: ibv_gid,
        flow_label: u32,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
    }
    whole ibv_ah_attr {
        grh: ibv_global_route,
        dlid: u16,
        sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        is_global: u8,
        port_num: u8,
    }
    whole ibv_qp_attr {
        qp_state: c_uint,
        cur_qp_state: c_uint,
        path_mtu: c_uint,
        path_mig_state: c_uint,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: c_uint,
        cap: ibv_qp_cap,
        ah_attr: ibv_ah_attr,
        alt_ah_attr: ibv_ah_attr,
        pkey_index: u16,
        _alternate: [u8; 4],
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        _alternate_path: [u8; 2],
        rate_limit: u32,
    }
    whole ibv_sge {
        addr: u64,
        length: u32,
        lkey: u32,
    }
    whole ibv_send_wr {
        wr_id: u64,
        next: *mut ibv_send_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
        opcode: c_uint,
        send_flags: c_uint,
        imm_data: u32,
        _other_opcodes: [u64; 11],
    }
    whole ibv_recv_wr {
        wr_id: u64,
        next: *mut ibv_recv_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
    }
    whole ibv_wc {
        wr_id: u64,
        status: c_uint,
        opcode: c_uint,
        vendor_err: u32,
        byte_len: u32,
        imm_data: u32,
        qp_num: u32,
        src_qp: u32,
        wc_flags: c_uint,
        _origin: [u16; 4],
    }
}
