//! Our declarations of libibverbs, against its C header.

#[path = "../../../../crates/dist-comm/src/transport/rdma/abi.rs"]
mod abi;

use dist_tests::{command, run, skip};

#[test]
fn every_size_offset_and_constant_is_the_headers() {
    if !std::path::Path::new("/usr/include/infiniband/verbs.h").exists() {
        return skip("libibverbs-dev is absent; `cargo xtask interop` installs it");
    }
    let compile = |claims: &[String]| {
        let mut source = "#include <stddef.h>\n#include <infiniband/verbs.h>\n".to_owned();
        source.extend(claims.iter().map(|claim| format!("_Static_assert({claim}, {claim:?});\n")));
        let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
        std::fs::write(&file, source).unwrap();
        run(command("cc").arg("-fsyntax-only").arg(file.path()))
    };
    let claims = abi::claims();
    assert!(claims.iter().any(|claim| claim.contains("(struct ibv_context_ops, post_send)")));
    compile(&claims).assert_success();
    compile(&["sizeof(struct ibv_wc) == 1".to_owned()]).assert_failure();
}
