//! Writes a module for each page of the manual, so that a new page cannot be forgotten.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").canonicalize()?;
    println!("cargo::rerun-if-changed=../../docs");
    let mut pages = Vec::new();
    for entry in fs::read_dir(&root)?.chain(fs::read_dir(root.join("docs"))?) {
        pages.push(entry?.path());
    }
    let module = |page: &PathBuf| {
        let name = page.file_name()?.to_str()?.strip_suffix(".md")?.replace('-', "_");
        Some(format!("#[doc = include_str!({page:?})] mod {}_md {{}}\n", name.to_lowercase()))
    };
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
    fs::write(out.join("pages.rs"), pages.iter().filter_map(module).collect::<String>())
}
