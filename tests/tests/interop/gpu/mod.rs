//! What NVIDIA's real libraries and headers can show on a machine with no GPU.

mod features;
mod header;
mod kernel;

use std::path::{Path, PathBuf};

use dist_tests::errors::Expected;
use dist_tests::gpu::{DRIVER, Job, stand_in_as};

use crate::peers::{need, peer_path};

/// A file of NVIDIA's wheels, by its path under their folder `nvidia`.
fn wheel_file(path: &str) -> Option<PathBuf> {
    peers_wheel_file("nvidia", path)
}

fn peers_wheel_file(peer: &str, path: &str) -> Option<PathBuf> {
    let python = peer_path(peer, "python")?;
    let versions = std::fs::read_dir(python.ancestors().nth(2)?.join("lib")).unwrap();
    let file = versions.flatten().next().unwrap().path().join("site-packages/nvidia").join(path);
    assert!(file.exists(), "the wheels have no {}", file.display());
    Some(file)
}

/// The driver is the stand-in, so NCCL gets as far as making an id, and then finds no CUDA.
#[test]
fn the_wheels_nccl_loads_makes_an_id_and_fails_cleanly() {
    let folder = need!(wheel_file("nccl/lib"));
    let program = Path::new(env!("CARGO_BIN_EXE_gpu"));
    let by_variable = [stand_in_as(&DRIVER), folder.clone().into()];
    let by_search =
        [std::env::join_paths([stand_in_as(&DRIVER), folder.into()]).unwrap(), "".into()];
    for [search_path, named] in [by_variable, by_search] {
        let job = Job::new(program, 1, 2, &["fall-back"]).var("DIST_BACKEND", "any");
        for rank in job.var("LD_LIBRARY_PATH", search_path).var("DIST_NCCL_LIB", named).run().0 {
            let reason = "NCCL 2.28.9 gave error 1, unhandled cuda error";
            rank.assert_code(1).assert_error(&Expected::default().mentioning(reason));
            assert!(rank.errors()[0].culprit().is_some(), "{rank}");
        }
    }
}
