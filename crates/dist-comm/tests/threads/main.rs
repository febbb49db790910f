//! The communicator with its ranks as threads: real sockets and shared memory, in one process.

mod buffers;
mod collectives;
mod displacements;
mod dtypes;
mod encryption;
mod errors;
mod faults;
mod groups;
mod lists;
mod matching;
mod meshes;
mod message_modes;
mod messages;
mod model;
mod nonblocking;
mod operators;
mod out_of_place;
mod proxy;
mod requests;
mod shards;
mod shrink;
mod strangers;
mod subgroups;
mod timeouts;
mod world;
