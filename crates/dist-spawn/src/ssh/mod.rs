//! Starts a job on several hosts through ssh.
//!
//! The *launcher* is the user's process. On each host it starts a *node*: a supervisor whose standard
//! streams are frames on the ssh connection. Everything that a user chose travels in those frames, so no
//! shell interprets it and no command line shows it. The nodes also find each other through the launcher,
//! and so need no port or name that all can reach.

mod connection;
mod frames;
mod launcher;
mod node;

pub use frames::Request;
pub use launcher::launch;
pub use node::{Job, serve};

/// The subcommand that makes the `distworld` program a node.
pub const SUBCOMMAND: &str = "ssh-node";
