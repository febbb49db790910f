//! Our declarations of libibverbs, against its C header.

#[path = "../../../../crates/dist-comm/src/transport/rdma/abi.rs"]
mod abi;

use dist_tests::{command, run, skip};

#[test]
fn every_size_offset_and_constant_is_the_headers() {
    if !std::path::Path::new("/usr/include/infiniband/verbs.h").exists() {
        return skip("libibverbs-dev is absent; `cargo xtask interop` installs it");
    }
    let compile = |assertions: &[String]| {
        let mut source = "#include <stddef.h>\n#include <infiniband/verbs.h>\n".to_owned();
        source.extend(assertions.iter().map(|text| format!("_Static_assert({text}, {text:?});\n")));
        let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
        std::fs::write(&file, source).unwrap();
        run(command("cc").arg("-fsyntax-only").arg(file.path()))
    };
    let assertions = abi::assertions();
    assert!(assertions.iter().any(|text| text.contains("(struct ibv_context_ops, post_send)")));
    compile(&assertions).assert_success();
    compile(&["sizeof(struct ibv_wc) == 1".to_owned()]).assert_failure();
}
