//! The files that mlx.launch names.
#![no_main]

use dist_env::{Contract, Vars};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, data).unwrap();
    for variable in ["MLX_HOSTFILE", "MLX_IBV_DEVICES"] {
        let mut vars = Vars::from_iter([("MLX_RANK", "1"), ("MLX_JACCL_COORDINATOR", "host:1")]);
        if let Ok(found) = Contract::detect(vars.set(variable, file.path())) {
            let found = found.expect("MLX_RANK makes this a rank");
            assert!(found.world > Some(1));
            assert!(found.local_rank.unwrap_or(0) < found.local_world.unwrap_or(1));
        }
    }
});
