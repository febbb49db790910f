//! The communicator with its ranks as threads: real sockets and shared memory, in one process.

mod collectives;
mod faults;
mod groups;
mod messages;
mod nonblocking;
mod strangers;
mod world;
