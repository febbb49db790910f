//! Whether what the user calls a backend (`DIST_BACKEND`) can run in this process. Contacts nobody.

use dist_env::Backend;
use socket2::{Domain, Socket, Type};

use crate::sys::Mapping;
use crate::transport::rdma;
use crate::types::{ErrorKind, Result};

/// Whether something can be used, or why not.
type Probe = fn() -> Result<(), String>;

/// NCCL is in a layer above this one, so a build that has it passes its probe.
pub(crate) fn check(backend: Backend, nccl: Option<Probe>) -> Result<()> {
    let checked = match backend {
        Backend::Any => Ok(()),
        Backend::Shm => Mapping::create(1)
            .map_err(|error| format!("no shared memory can be made: {error}"))
            .and_then(|_| can_open(Domain::UNIX)),
        Backend::MlxRing if cfg!(target_endian = "big") => {
            Err("its wire is little-endian, and this machine is not".to_owned())
        }
        Backend::Tcp | Backend::MlxRing => {
            can_open(Domain::IPV4).or_else(|_| can_open(Domain::IPV6))
        }
        Backend::Rdma => rdma::probe(&[], None),
        Backend::Nccl => {
            nccl.map_or(Err("this build lacks the feature `nccl`".into()), |probe| probe())
        }
        _ => Err("this build does not know it".to_owned()),
    };
    checked.map_err(|why| ErrorKind::Unsupported(format!("the {backend} backend: {why}")).into())
}

fn can_open(domain: Domain) -> Result<(), String> {
    let socket = Socket::new(domain, Type::STREAM, None);
    socket.map(drop).map_err(|error| format!("no socket can be opened: {error}"))
}
