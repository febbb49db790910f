//! Lines of `NAME=value`, to launcher detection.
#![no_main]

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use dist_env::{Contract, MAX_WORLD, Meeting, Vars};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let mut vars = Vars::new();
    for line in data.split(|&byte| byte == b'\n') {
        let mut parts = line.splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
        if let (Some(name), Some(value)) = (parts.next(), parts.next()) {
            vars.set(name, value);
        }
    }
    // These name files to open; their contents have a target of their own.
    vars.remove("MLX_HOSTFILE").remove("MLX_IBV_DEVICES").remove("JACCL_IBV_DEVICES");
    if let Ok(Some(found)) = Contract::detect(&vars) {
        assert!(found.rank < found.world.unwrap_or(MAX_WORLD));
        assert_eq!(found.meeting == Meeting::Alone, found.world == Some(1));
        if let Meeting::At(rendezvous) = found.meeting {
            assert_eq!(rendezvous.to_string().parse(), Ok(rendezvous));
        }
    }
});
