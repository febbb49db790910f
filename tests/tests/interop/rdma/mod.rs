//! The RDMA backend against the real libibverbs.

mod soft_roce;
mod verbs_header;
