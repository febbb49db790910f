//! Whether a backend can run in this process, and why not. Contacts nobody.

use dist_env::Backend;
use socket2::{Domain, Socket, Type};

use crate::sys;
use crate::types::{ErrorKind, Result};

/// Whether `backend` can run in this build on this machine, whatever started the process.
///
/// [`check_backend`] says why not.
pub fn is_available(backend: Backend) -> bool {
    check_backend(backend).is_ok()
}

/// [`is_available`], with the reason.
///
/// # Errors
/// [`ErrorKind::Unsupported`], which says what is missing.
pub fn check_backend(backend: Backend) -> Result<()> {
    let checked = match backend {
        Backend::Any => Ok(()),
        Backend::Shm => sys::Mapping::create(1)
            .map_err(|error| format!("no shared memory can be made: {error}"))
            .and_then(|_| can_open(Domain::UNIX)),
        Backend::MlxRing if cfg!(target_endian = "big") => {
            Err("its wire is little-endian, and this machine is not".to_owned())
        }
        Backend::Tcp | Backend::MlxRing => {
            can_open(Domain::IPV4).or_else(|_| can_open(Domain::IPV6))
        }
        Backend::Rdma => crate::transport::rdma::probe(&[]),
        Backend::Nccl => crate::device::probe(),
        _ => Err("this build does not know it".to_owned()),
    };
    checked.map_err(|why| ErrorKind::Unsupported(format!("the {backend} backend: {why}")).into())
}

/// Refuses a backend that ranks which have met at a store cannot go on with.
pub(crate) fn admit(backend: Backend) -> Result<()> {
    match backend {
        // Joining tries these, and can name the rank that lacks one.
        Backend::Any | Backend::Shm | Backend::Tcp | Backend::Rdma => Ok(()),
        // So does forming the device communicator, over the host's best links.
        Backend::Nccl if cfg!(feature = "nccl") => Ok(()),
        Backend::MlxRing => Err(ErrorKind::Unsupported(
            "the mlx-ring backend without a list of addresses; start the ranks with `mlx.launch \
             --backend ring`, or set MLX_RANK and MLX_HOSTFILE"
                .to_owned(),
        )
        .into()),
        other => check_backend(other),
    }
}

fn can_open(domain: Domain) -> Result<(), String> {
    let socket = Socket::new(domain, Type::STREAM, None);
    socket.map(drop).map_err(|error| format!("no socket can be opened: {error}"))
}
