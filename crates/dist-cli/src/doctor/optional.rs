//! Checks the optional parts: the backends that a job may ask for, and libpmix, which some
//! launchers need.

use dist_env::{Backend, Meeting, Settings};
use distworld::ErrorKind;

use super::Finding;

const WITH_NCCL: &str = "repeat the `cargo install` of dist-cli with `--features nccl`";

pub fn check(meeting: Option<&Meeting>, settings: &Settings) -> impl Iterator<Item = Finding> {
    let backends = [Backend::MlxRing, Backend::Nccl, Backend::Rdma].map(|backend| {
        to_finding(backend, why_unavailable(backend, settings), settings.backend == Some(backend))
    });
    [pmix(meeting)].into_iter().chain(backends)
}

/// Whether `DIST_BACKEND` names a backend that this program was built without.
pub fn wants_missing_feature(settings: &Settings) -> bool {
    settings.backend == Some(Backend::Nccl)
        && why_unavailable(Backend::Nccl, settings).is_some_and(|why| is_missing_feature(&why))
}

/// Whether the reason is that the feature `nccl` is off. This crate's own feature flag cannot tell,
/// since another crate of the same build may turn the library's on.
fn is_missing_feature(why_unavailable: &str) -> bool {
    why_unavailable.contains("the feature `nccl`")
}

fn why_unavailable(backend: Backend, settings: &Settings) -> Option<String> {
    match backend {
        Backend::Rdma if settings.encrypt == Some(true) => {
            Some("DIST_ENCRYPT is on, and cannot protect it".to_owned())
        }
        Backend::Rdma => {
            let ports = settings.rdma_devices.as_deref().unwrap_or_default();
            dist_comm::probe_rdma(ports, settings.rdma_partition_key).err()
        }
        _ => Some(match distworld::check_backend(backend).err()?.kind() {
            ErrorKind::Unsupported(why) => why.replace(&format!("the {backend} backend: "), ""),
            other => other.to_string(),
        }),
    }
}

fn to_finding(backend: Backend, why_unavailable: Option<String>, is_asked_for: bool) -> Finding {
    let topic = backend.name();
    match why_unavailable {
        None => Finding::ok(topic, "available"),
        // This says nothing about the machine: the user's own program may well be built with the
        // feature.
        Some(why) if is_missing_feature(&why) => {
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
        let to_finding = |why: &str| to_finding(Backend::Nccl, Some(why.to_owned()), true);
        let lacking = to_finding("this build lacks the feature `nccl`");
        assert!(lacking.level == Level::Note && lacking.to_string().contains("--features nccl"));
        assert!(to_finding("no driver").level == Level::Problem);
    }
}
