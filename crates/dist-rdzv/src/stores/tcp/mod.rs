//! The TCP store: PyTorch's TCPStore protocol, as a client and as a server.
//!
//! `wire` is the byte format, and `access` the authentication handshake that we add to it. `dial`
//! and `client` are the calling side. On the serving side `database` holds the values, `sessions`
//! runs the protocol without sockets, `reactor` moves its bytes, `pending` bounds the clients that
//! are not yet admitted, and `server` owns the thread.

mod access;
mod client;
mod database;
pub(crate) mod dial;
pub(crate) mod loopback;
mod pending;
mod reactor;
mod server;
pub(crate) mod sessions;
pub(crate) mod wire;

pub use access::Access;
pub use client::{TcpStore, declare_exited};
pub use server::TcpServer;
