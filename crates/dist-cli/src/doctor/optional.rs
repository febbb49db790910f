//! What is optional: the backends that a job may ask for, and the launchers' library.

use dist_env::{Backend, Meeting, Settings};
use distworld::ErrorKind;

use super::Finding;

const WITH_NCCL: &str = "repeat the `cargo install` of dist-cli with `--features nccl`";

pub fn check(meeting: Option<&Meeting>, settings: &Settings) -> impl Iterator<Item = Finding> {
    let backends = [Backend::MlxRing, Backend::Nccl, Backend::Rdma].map(|backend| {
        judge(backend, obstacle(backend, settings), settings.backend == Some(backend))
    });
    [pmix(meeting)].into_iter().chain(backends)
}

/// Whether `DIST_BACKEND` names a backend that this program was built without.
pub fn asks_for_more_than_is_built(settings: &Settings) -> bool {
    settings.backend == Some(Backend::Nccl)
        && obstacle(Backend::Nccl, settings).is_some_and(|why| is_not_built(&why))
}

/// Our own feature cannot tell, since another crate of the same build may turn the library's on.
fn is_not_built(obstacle: &str) -> bool {
    obstacle.contains("the feature `nccl`")
}

fn obstacle(backend: Backend, settings: &Settings) -> Option<String> {
    match backend {
        Backend::Rdma => {
            dist_comm::probe_rdma(settings.rdma_devices.as_deref().unwrap_or_default()).err()
        }
        Backend::MlxRing if settings.key.is_some() => {
            Some("its wire cannot check the key in DIST_KEY".to_owned())
        }
        _ => Some(match distworld::check_backend(backend).err()?.kind() {
            ErrorKind::Unsupported(why) => why.replace(&format!("the {backend} backend: "), ""),
            other => other.to_string(),
        }),
    }
}

fn judge(backend: Backend, obstacle: Option<String>, is_asked_for: bool) -> Finding {
    let topic = backend.name();
    match obstacle {
        None => Finding::ok(topic, "available"),
        // No fault of the machine, whose job may well be built with it.
        Some(why) if is_not_built(&why) => {
            Finding::note(topic, "not checked: this program was built without it", WITH_NCCL)
        }
        Some(why) if is_asked_for => {
            let fix = "remove that obstacle, or unset DIST_BACKEND";
            Finding::problem(topic, format!("not available: {why}"), fix)
        }
        Some(why) => Finding::ok(topic, format!("not available: {why}")),
    }
}

fn pmix(meeting: Option<&Meeting>) -> Finding {
    match dist_rdzv::probe_pmix(meeting) {
        Ok(()) => Finding::ok("pmix", "libpmix loads"),
        Err(error) => Finding::ok(
            "pmix",
            format!("only for Open MPI and `srun --mpi=pmix`, which may bring their own: {error}"),
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::doctor::Level;

    #[test]
    fn a_feature_that_this_program_lacks_is_no_fault_of_the_machine() {
        let judge = |why: &str| judge(Backend::Nccl, Some(why.to_owned()), true);
        let lacking = judge("this build lacks the feature `nccl`");
        assert!(lacking.level == Level::Note && lacking.to_string().contains("--features nccl"));
        assert!(judge("no driver").level == Level::Problem);
    }
}
