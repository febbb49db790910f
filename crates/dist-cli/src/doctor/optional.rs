//! What is optional: the backends that a job may ask for, and the launchers' library.

use dist_env::{Backend, Settings};
use distworld::ErrorKind;

use super::Finding;

pub fn check(settings: &Settings) -> impl Iterator<Item = Finding> {
    let backends = [Backend::MlxRing, Backend::Nccl, Backend::Rdma];
    [pmix()].into_iter().chain(backends.map(|which| backend(which, settings)))
}

fn backend(backend: Backend, settings: &Settings) -> Finding {
    let why = match distworld::check_backend(backend) {
        Ok(()) if backend == Backend::MlxRing && settings.key.is_some() => {
            "its wire cannot check the key in DIST_KEY".to_owned()
        }
        Ok(()) => return Finding::ok(backend.name(), "available"),
        Err(error) => match error.kind() {
            ErrorKind::Unsupported(why) => why.replace(&format!("the {backend} backend: "), ""),
            other => other.to_string(),
        },
    };
    let text = format!("not available: {why}");
    if settings.backend == Some(backend) {
        Finding::problem(backend.name(), text, "remove that obstacle, or unset DIST_BACKEND")
    } else {
        Finding::ok(backend.name(), text)
    }
}

fn pmix() -> Finding {
    const FILE: &str = "libpmix.so.2";
    // SAFETY: the initialisers of this system library have no preconditions.
    match unsafe { libloading::Library::new(FILE) } {
        Ok(library) => {
            // Unloading could pull the code from under a thread that it started.
            std::mem::forget(library);
            Finding::ok("pmix", format!("{FILE} loads"))
        }
        Err(_) => Finding::ok(
            "pmix",
            format!(
                "no {FILE}, which is only for Open MPI and `srun --mpi=pmix`, unless they bring their own"
            ),
        ),
    }
}
