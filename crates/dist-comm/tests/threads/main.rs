//! The communicator with its ranks as threads: real sockets and shared memory, in one process.

mod buffers;
mod collectives;
mod errors;
mod faults;
mod groups;
mod meshes;
mod messages;
mod model;
mod nonblocking;
mod shards;
mod shrink;
mod strangers;
mod subgroups;
mod world;
