//! Writes a module for each page of the manual, so that a new page cannot be forgotten, and copies
//! out the tutorial's finished program.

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
    fs::write(out.join("pages.rs"), pages.iter().filter_map(module).collect::<String>())?;

    let tutorial = fs::read_to_string(root.join("docs/tutorial.md"))?;
    let program = last_rust_block(&tutorial).expect("docs/tutorial.md has a block of Rust");
    fs::write(out.join("tutorial.rs"), program)
}

fn last_rust_block(page: &str) -> Option<&str> {
    let (_, rest) = page.rsplit_once("```rust")?;
    Some(rest.split_once('\n')?.1.split_once("```")?.0)
}
