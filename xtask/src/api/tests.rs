//! Edits two tiny libraries, one of which uses the other, and looks at how their listings change.

use std::fs;
use std::sync::LazyLock;

use super::{changes, items, rustdoc};

const INNER: &str = "
    mod errors {
        #[derive(Debug)] pub struct Error;
        pub type Result<T, E = Error> = std::result::Result<T, E>;
    }
    mod links {
        mod sealing { pub trait Sealed {} }
        pub trait Wire: sealing::Sealed { fn flush(&self) {} }
        #[derive(Clone)] pub struct Link(std::sync::Arc<u8>);
        impl Link { pub fn open(port: u16) -> crate::Result<Self> { todo!() } /* split */ pub fn close(self) {} }
    }
    pub use errors::{Error, Result};
    pub use links::{Link, Wire};
";

const OUTER: &str = "
    mod failure {
        pub struct Error;
        pub type Result<T, E = Error> = std::result::Result<T, E>;
    }
    pub use failure::{Error, Result};
    pub use inner::Error as Cause;
    pub fn bare(link: inner::Link) -> inner::Error { todo!() }
    pub fn aliased() -> inner::Result<u8> { todo!() }
";

static ORIGINAL: LazyLock<String> = LazyLock::new(|| listing(&[]));

/// Both libraries' lines, after each `(old, new)` has been replaced in their source.
fn listing(edits: &[(&str, &str)]) -> String {
    let workspace = tempfile::tempdir().unwrap();
    let folder = workspace.path();
    let members = "[workspace]\nresolver = '3'\nmembers = ['inner', 'outer']";
    fs::write(folder.join("Cargo.toml"), members).unwrap();
    for (name, source, needs) in [("inner", INNER, ""), ("outer", OUTER, "inner.path = '../inner'")]
    {
        let source =
            edits.iter().fold(source.to_owned(), |text, (old, new)| text.replace(old, new));
        let manifest =
            format!("[package]\nname = '{name}'\nedition = '2024'\n[dependencies]\n{needs}");
        fs::create_dir_all(folder.join(name).join("src")).unwrap();
        fs::write(folder.join(name).join("Cargo.toml"), manifest).unwrap();
        fs::write(folder.join(name).join("src/lib.rs"), format!("#![allow(unused)]{source}"))
            .unwrap();
    }
    let libraries =
        rustdoc::describe(folder, &["inner", "outer"], &[], &folder.join("target")).unwrap();
    items::list(libraries).unwrap().concat().join("\n")
}

/// Makes all the edits at once, and expects the line beside each among the changes.
fn check(cases: &[(&str, &str, &str)]) {
    let edits: Vec<_> = cases.iter().map(|&(old, new, _)| (old, new)).collect();
    let changes = changes(&ORIGINAL, &listing(&edits));
    for (.., expected) in cases {
        assert!(changes.lines().any(|line| line == *expected), "no `{expected}` in:\n{changes}");
    }
}

#[test]
fn another_error_of_the_same_name_is_a_change() {
    check(&[
        ("-> inner::Error", "-> Error", "+ pub fn outer::bare(inner::Link) -> outer::Error"),
        ("-> inner::Result", "-> Result", "+ pub fn outer::aliased() -> outer::Result<u8>"),
        ("inner::Error as", "std::io::Error as", "- pub use outer::Cause = inner::Error"),
        (
            "E = Error",
            "E = std::io::Error",
            "- pub type inner::Result<T, E> where E = inner::Error = core::result::Result<T, E>",
        ),
    ]);
}

#[test]
fn losing_a_trait_or_a_provided_method_is_a_change() {
    check(&[
        ("std::sync::Arc", "std::rc::Rc", "- impl core::marker::Send for inner::Link"),
        ("#[derive(Clone)]", "", "- impl core::clone::Clone for inner::Link"),
        ("flush(&self) {}", "flush(&self);", "+ pub fn inner::Wire::flush(&self)"),
    ]);
}

#[test]
fn private_names_and_layout_are_no_change() {
    let edits = [
        ("errors", "faults"),
        ("links", "connections"),
        ("sealing", "private"),
        ("failure", "error"),
        ("Link(std::sync::Arc<u8>);", "Link { shared: std::sync::Arc<u8> }"),
        ("port: u16", "number: u16"),
        ("/* split */", "} impl Link { #[doc(alias = \"hang_up\")]"),
        ("#[derive(Debug)] pub struct Error;", "pub use crate::moved::deeper::*;"),
        (
            "pub use faults::",
            "mod moved { pub mod deeper { #[derive(Debug)] pub struct Error; } } pub use faults::",
        ),
    ];
    assert_eq!(listing(&edits), *ORIGINAL);
}
