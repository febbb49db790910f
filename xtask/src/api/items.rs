//! The libraries' public items, read from the pages that `cargo doc` writes.
//!
//! Rustdoc's JSON needs a nightly compiler. The pages' form belongs to the pinned toolchain, so a
//! new one may change the listing.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::html::{between, text};
use super::impls;
use crate::command::{cargo, run, target};

/// The pages of every library.
pub struct Docs {
    libraries: Vec<String>,
    pages: Vec<Page>,
}

/// The page of one item or module.
struct Page {
    /// Such as `dist_comm::device::Gpu`.
    path: String,
    is_module: bool,
    html: String,
}

impl Docs {
    pub fn build(libraries: &[String]) -> Result<Self> {
        let folder = target()?.join("doc");
        // Rustdoc links to another crate's source only if that crate's folder is there, and cargo
        // removes a folder as it starts to write it. So all are made first, and written in turn.
        libraries.iter().try_for_each(|library| fs::create_dir_all(folder.join(library)))?;
        let mut doc = cargo(&["doc", "--workspace", "--all-features", "--no-deps", "--lib"]);
        run(doc.arg("--jobs=1").env("RUSTDOCFLAGS", "-Dwarnings"))?;
        let mut pages = Vec::new();
        for library in libraries {
            read_module(library.clone(), &folder.join(library), &mut pages)?;
        }
        Ok(Self { libraries: libraries.to_vec(), pages })
    }

    /// One line for each declaration of `library`.
    pub fn list(&self, library: &str) -> Result<Vec<String>> {
        let mut lines = Vec::new();
        for page in self.pages.iter().filter(|page| page.library() == library) {
            let found = if page.is_module { page.module() } else { self.item(page)? };
            lines.extend(found.iter().map(|line| format!("{}  {line}", page.path)));
        }
        ensure!(lines.len() > 1, "found no item of {library}");
        Ok(lines)
    }

    fn item(&self, page: &Page) -> Result<Vec<String>> {
        let source = page.source().with_context(|| {
            format!("the page of {} has no link to its source; try `cargo clean --doc`", page.path)
        })?;
        let home = source.split('/').next().unwrap_or(source);
        if !self.libraries.iter().any(|library| library == home) {
            return Ok(vec![format!("re-export from {home}")]);
        }
        // The items that one macro writes may share their source.
        let original = (self.pages.iter())
            .filter(|other| other.library() == home && other.source() == Some(source))
            .min_by_key(|other| (other.path != page.path, other.name() != page.name()));
        match original {
            Some(other) if other.path != page.path => {
                Ok(vec![format!("re-export of {}", other.path)])
            }
            _ => page.declarations(),
        }
    }
}

/// Adds the module in `folder`, and all that is in it.
fn read_module(path: String, folder: &Path, pages: &mut Vec<Page>) -> Result<()> {
    let read = |file: &str| {
        let file = folder.join(file);
        fs::read_to_string(&file).with_context(|| format!("cannot read {}", file.display()))
    };
    let html = read("index.html")?;
    for entry in between(&html, "<dt", "</dt>").filter(|entry| !entry.contains("<code>pub ")) {
        let entry = between(entry, "<a ", "</a>").next().context("rustdoc's index changed")?;
        let file = between(entry, "href=\"", "\"").next().context("rustdoc's links changed")?;
        let name = text(entry.split_once('>').context("rustdoc's links changed")?.1);
        let path = format!("{path}::{name}");
        if file.ends_with("/index.html") {
            read_module(path, &folder.join(name), pages)?;
        } else {
            pages.push(Page { path, is_module: false, html: read(file)? });
        }
    }
    pages.push(Page { path, is_module: true, html });
    Ok(())
}

impl Page {
    fn library(&self) -> &str {
        self.path.split("::").next().unwrap_or_default()
    }

    fn name(&self) -> &str {
        self.path.rsplit("::").next().unwrap_or_default()
    }

    /// Where it is defined, such as `dist_spawn/error.rs.html#11`.
    fn source(&self) -> Option<&str> {
        let heading = between(&self.html, "<span class=\"sub-heading\">", "</span>").next()?;
        let link = between(heading, "<a class=\"src\" href=\"", "\"").next()?;
        // Only a crate's own pages give the last line too.
        link.split_once("/src/")?.1.split('-').next()
    }

    /// The module, and those of its re-exports that have no page: crates, and what is not inlined.
    fn module(&self) -> Vec<String> {
        let tables = between(&self.html, "<dl class=\"item-table reexports\">", "</dl>");
        let uses = tables.flat_map(|table| between(table, "<code>", "</code>")).map(text);
        let kind = if self.path == self.library() { "crate" } else { "module" };
        uses.chain([kind.to_owned()]).collect()
    }

    fn declarations(&self) -> Result<Vec<String>> {
        let item = between(&self.html, "<pre class=\"rust item-decl\">", "</pre>").next();
        let item = item.with_context(|| format!("found no declaration of {}", self.path))?;
        // Variants are in the declaration. What every type gets, or gets from another that it
        // dereferences to, is listed elsewhere.
        let sections = self.html.split("<h2 id=\"").skip(1).filter(|section| {
            let skipped = ["variants", "blanket-implementations", "deref-methods"];
            !skipped.iter().any(|id| section.starts_with(id))
        });
        let members =
            sections.flat_map(|section| between(section, " class=\"code-header\">", "</h"));
        // A trait's methods are in its declaration too.
        let members = members.map(text).filter(|member| !member.starts_with("fn "));
        Ok([vec![text(item)], impls::shorten(self.name(), members.collect())].concat())
    }
}
