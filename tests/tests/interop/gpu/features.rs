//! A user's crate has our features beside the ones that a framework asks of cudarc.

use std::path::Path;
use std::time::Duration;

use dist_tests::{Process, command};

/// What candle-core 0.11 asks for, with its feature `nccl`.
const CANDLE: &str = "std cublas cublaslt curand driver nvrtc f16 f8 nccl \
    cuda-version-from-build-system dynamic-linking";
/// What cubecl-cuda 0.12, which is burn's, asks for.
const BURN: &str = "std driver nvrtc nccl fallback-dynamic-loading cuda-version-from-build-system \
    fallback-latest";

/// Compiles only if the user's cudarc and ours are the same crate.
const USER: &str = "
    pub fn step(world: &distworld::Comm, grads: &mut cudarc::driver::CudaSlice<distworld::bf16>)
        -> distworld::Result<()> {
        let stream = grads.stream().clone();
        world.device_comm()?.all_reduce(grads, distworld::Op::Mean, &stream)
    }";

fn check(cudarc_features: &str) {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    // With the workspace's target folder and profile, it reuses the dependencies checked there.
    let user = Path::new(env!("CARGO_TARGET_TMPDIR")).join("cudarc-user");
    std::fs::create_dir_all(user.join("src")).unwrap();
    let lock = std::fs::File::create(user.join(".lock")).unwrap();
    lock.lock().unwrap();
    let (ours, theirs) =
        (root.join("crates/distworld"), Vec::from_iter(cudarc_features.split(' ')));
    let manifest = format!(
        "[package]\nname = \"user\"\nedition = \"2024\"\n[workspace]\n\
         [profile.dev]\ndebug = \"line-tables-only\"\n[dependencies]\n\
         distworld = {{ path = {ours:?}, features = [\"nccl\"] }}\n\
         cudarc = {{ version = \"0.19\", default-features = false, features = {theirs:?} }}\n"
    );
    std::fs::write(user.join("Cargo.toml"), manifest).unwrap();
    std::fs::write(user.join("src/lib.rs"), USER).unwrap();
    std::fs::copy(root.join("Cargo.lock"), user.join("Cargo.lock")).unwrap();
    let mut cargo = command(env!("CARGO"));
    cargo.current_dir(&user).args(["check", "--quiet", "--target-dir", "../.."]);
    Process::spawn(&mut cargo).deadline(Duration::from_secs(900)).finish().assert_success();
}

#[test]
fn beside_candles_and_burns() {
    check(CANDLE);
    check(BURN);
}

#[test]
#[ignore = "--full"]
fn beside_a_named_cuda_version() {
    check("cuda-12000 dynamic-loading nccl-02028");
}
