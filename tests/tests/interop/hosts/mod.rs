//! Worlds that span several hosts, which are network namespaces on one bridge.

mod network;
