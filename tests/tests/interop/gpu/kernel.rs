//! Compiles the reduction kernels with NVRTC, and assembles them with ptxas.

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};

use dist_tests::{command, run};
use libloading::Library;

use super::{peers_wheel_file, wheel_file};
use crate::peers::need;

type Program = *mut c_void;

fn kernel_file(extension: &str) -> PathBuf {
    let file = format!("../crates/dist-comm/src/device/kernel/fold.{extension}");
    Path::new(env!("CARGO_MANIFEST_DIR")).join(file)
}

/// Returns the `PTX` or the `CUBIN` for `architecture`, and the compiler's log.
fn compile(architecture: &str, product: &str) -> Option<(Vec<u8>, String)> {
    let folder = wheel_file("cuda_nvrtc/lib")?;
    let source = CString::new(std::fs::read(kernel_file("cu")).unwrap()).unwrap();
    let architecture = CString::new(format!("--gpu-architecture={architecture}")).unwrap();
    let options =
        [&architecture, c"--std=c++17", c"--fmad=false", c"--ftz=false", c"--ptxas-options=-v"];
    let options = options.map(|option| option.as_ptr());
    // SAFETY: these are the signatures in `nvrtc.h`, and each buffer has the size that NVRTC gave.
    unsafe {
        // NVRTC looks for its builtins by name, and so finds them only if they are loaded.
        let [_, nvrtc] = ["libnvrtc-builtins.so.12.0", "libnvrtc.so.12"]
            .map(|file| &*Box::leak(Box::new(Library::new(folder.join(file)).unwrap())));
        type Text = *const c_char;
        type Create = unsafe extern "C" fn(
            &mut Program,
            Text,
            Text,
            c_int,
            *const Text,
            *const Text,
        ) -> c_int;
        type Compile = unsafe extern "C" fn(Program, c_int, *const Text) -> c_int;
        type Get<T> = unsafe extern "C" fn(Program, *mut T) -> c_int;
        let mut program = null_mut();
        let create = nvrtc.get::<Create>(b"nvrtcCreateProgram").unwrap();
        assert_eq!(
            create(&mut program, source.as_ptr(), c"fold.cu".as_ptr(), 0, null(), null()),
            0
        );
        let compile = nvrtc.get::<Compile>(b"nvrtcCompileProgram").unwrap();
        let status = compile(program, options.len() as c_int, options.as_ptr());
        let fetch = |what: &str| {
            let (name, mut size) = (format!("nvrtcGet{what}"), 0);
            nvrtc.get::<Get<usize>>(format!("{name}Size").as_bytes()).unwrap()(program, &mut size);
            let mut bytes = vec![0; size];
            nvrtc.get::<Get<u8>>(name.as_bytes()).unwrap()(program, bytes.as_mut_ptr());
            bytes
        };
        let log = String::from_utf8_lossy(&fetch("ProgramLog")).into_owned();
        assert!(status == 0 && !log.contains("warning"), "{log}");
        Some((fetch(product), log))
    }
}

#[test]
fn the_shipped_ptx_is_what_the_source_gives() {
    let (mut ptx, _) = need!(compile("compute_60", "PTX"));
    assert_eq!(ptx.pop(), Some(0));
    if std::env::var_os("INTEROP_WRITE_PTX").is_some() {
        std::fs::write(kernel_file("ptx"), &ptx).unwrap();
    }
    assert!(
        std::fs::read(kernel_file("ptx")).unwrap() == ptx,
        "run `cargo xtask gpu-test --write-ptx`"
    );
}

/// Only the assembler checks inline instructions.
#[test]
fn the_kernels_assemble_and_spill_no_register() {
    let (cubin, log) = need!(compile("sm_90", "CUBIN"));
    assert!(cubin.starts_with(b"\x7fELF"));
    assert_no_spills(&log);
}

/// The driver assembles the shipped PTX as ptxas does. Each release of it knows only some architectures.
#[test]
#[ignore = "--full"]
fn ptxas_assembles_the_shipped_ptx_for_every_architecture_in_the_manual() {
    let ptxas = |path| peers_wheel_file("ptxas", path);
    let assemblers = [need!(ptxas("cuda_nvcc/bin/ptxas")), need!(ptxas("cu13/bin/ptxas"))];
    let manual = include_str!("../../../../docs/gpu.md");
    let named: Vec<_> = manual.split('`').filter(|code| code.starts_with("sm_")).collect();
    assert!(named.contains(&"sm_60") && named.contains(&"sm_90"), "{named:?}");
    let cubin = tempfile::NamedTempFile::new().unwrap();
    for architecture in named {
        let knows = |ptxas: &&PathBuf| {
            run(command(ptxas).arg("--help")).stdout.contains(&format!("'{architecture}'"))
        };
        let able: Vec<_> = assemblers.iter().filter(knows).collect();
        assert!(!able.is_empty(), "no ptxas knows {architecture}");
        for ptxas in able {
            let mut assemble = command(ptxas);
            assemble.args(["--verbose", "--warning-as-error", "--gpu-name", architecture, "-o"]);
            let assembled = run(assemble.arg(cubin.path()).arg(kernel_file("ptx")));
            assert_no_spills(&assembled.assert_success().stderr);
        }
    }
}

#[track_caller]
fn assert_no_spills(log: &str) {
    let kernels = std::fs::read_to_string(kernel_file("ptx")).unwrap().matches(".entry ").count();
    assert_eq!(log.matches(", 0 bytes spill stores").count(), kernels, "{log}");
}
