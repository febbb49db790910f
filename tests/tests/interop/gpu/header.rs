//! Has a C compiler hold our declarations against `nccl.h`.

#[path = "../../../../crates/dist-comm/src/device/nccl/abi.rs"]
#[allow(dead_code)]
mod abi;

use std::fmt::Write;
use std::mem::offset_of;

use dist_tests::{command, run};

use super::wheel_file;
use crate::peers::need;

const PRELUDE: &str = "#include <stddef.h>\n#include <nccl.h>\n\
    typedef int c_int; typedef unsigned c_uint; typedef char c_char; typedef void c_void; \
    typedef size_t usize;\n";

fn c_type(rust: &str) -> String {
    match rust.strip_prefix('*').map(str::trim).and_then(|rest| rest.split_once(' ')) {
        Some(("const", pointee)) => format!("{pointee} const *"),
        Some((_, pointee)) => format!("{pointee} *"),
        None => rust.to_owned(),
    }
}

/// Expressions that must be true.
fn claims() -> Vec<String> {
    use abi::*;
    let mut claims = Vec::new();
    for (name, parameters, result) in SIGNATURES {
        let parameters: Vec<_> = parameters.iter().map(|rust| c_type(rust)).collect();
        let parameters = if parameters.is_empty() { "void".into() } else { parameters.join(", ") };
        let pointer = format!("{} (*)({parameters})", c_type(result));
        claims.push(format!("__builtin_types_compatible_p(__typeof__(&{name}), {pointer})"));
    }
    claims.extend(CONSTANTS.iter().map(|(name, value)| format!("{name} == {value}")));
    macro_rules! layouts {
        ($($type:ident)*) => {$(
            let (name, size, align) = (stringify!($type), size_of::<$type>(), align_of::<$type>());
            claims.push(format!("sizeof({name}) == {size} && _Alignof({name}) == {align}"));
        )*};
    }
    layouts!(ncclResult_t ncclDataType_t ncclRedOp_t ncclComm_t cudaStream_t ncclUniqueId);
    macro_rules! config_fields {
        ($($field:ident)*) => {$(
            let (name, size) = (stringify!($field), size_of_val(&NONBLOCKING.$field));
            claims.push(format!("offsetof(ncclConfig_t, {name}) == {}", offset_of!(ncclConfig_t, $field)));
            claims.push(format!("sizeof(((ncclConfig_t *)0)->{name}) == {size}"));
        )*};
    }
    config_fields!(size magic version blocking cgaClusterSize minCTAs maxCTAs netName);
    // NCCL copies `size` bytes, which must end where the first field that we lack begins.
    claims.push(format!("offsetof(ncclConfig_t, splitShare) == {}", NONBLOCKING.size));
    claims.push(format!("NCCL_VERSION(2, 17, 0) == {}", NONBLOCKING.version));
    claims
}

#[test]
fn every_signature_constant_and_layout_matches() {
    let (include, folder) = (need!(wheel_file("nccl/include")), tempfile::tempdir().unwrap());
    // All that the header needs of CUDA's.
    let runtime = "typedef struct CUstream_st *cudaStream_t; typedef void *cudaEvent_t;\n";
    std::fs::write(folder.path().join("cuda_runtime.h"), runtime).unwrap();
    std::fs::write(folder.path().join("cuda_fp16.h"), "").unwrap();
    let mut source = PRELUDE.to_owned();
    for claim in claims() {
        writeln!(source, "_Static_assert({claim}, \"{claim}\");").unwrap();
    }
    source += "int main(void) { ncclConfig_t usual = NCCL_CONFIG_INITIALIZER;\n";
    writeln!(source, "return usual.magic != {}u; }}", abi::NONBLOCKING.magic).unwrap();
    std::fs::write(folder.path().join("check.c"), source).unwrap();
    let mut cc = command("cc");
    cc.current_dir(&folder).args(["-I.", "-o", "check", "check.c", "-I"]).arg(include);
    run(&mut cc).assert_success();
    run(&mut command(folder.path().join("check"))).assert_success();
}
