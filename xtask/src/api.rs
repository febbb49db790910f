//! The listing of each library's public API, `crates/*/public-api.txt`.
//!
//! It is read from the pages that `cargo doc` writes, since rustdoc's JSON needs a nightly
//! compiler. Their form belongs to the pinned toolchain, so a new one may change the listing.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::command::{cargo, root, run, target};

const LIBRARIES: [&str; 5] = ["dist-env", "dist-rdzv", "dist-comm", "dist-spawn", "distworld"];

pub fn write() -> Result<()> {
    for (path, listing) in listings()? {
        fs::write(&path, listing).with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}

pub fn check() -> Result<()> {
    let mut changes = String::new();
    for (path, listing) in listings()? {
        let listed = fs::read_to_string(&path).unwrap_or_default();
        let [old, new] = [&listed, &listing].map(|text| text.lines().collect::<BTreeSet<_>>());
        changes.extend(old.difference(&new).map(|line| format!("- {line}\n")));
        changes.extend(new.difference(&old).map(|line| format!("+ {line}\n")));
    }
    ensure!(
        changes.is_empty(),
        "the public API changed:\n{changes}If that is meant, run `cargo xtask api`."
    );
    Ok(())
}

fn listings() -> Result<Vec<(PathBuf, String)>> {
    let mut doc = cargo(&["doc", "--workspace", "--all-features", "--no-deps", "--lib"]);
    run(doc.env("RUSTDOCFLAGS", "-Dwarnings"))?;
    let listing = |name: &str| {
        let path = root().join("crates").join(name).join("public-api.txt");
        let name = name.replace('-', "_");
        Ok((path, list_crate(&name, &target()?.join("doc").join(&name))?))
    };
    LIBRARIES.into_iter().map(listing).collect()
}

/// One line for each declaration, which starts with its item's path.
fn list_crate(name: &str, folder: &Path) -> Result<String> {
    let index = fs::read_to_string(folder.join("all.html"))?;
    let index = index.split_once("id=\"main-content\"").context("rustdoc's index changed")?.1;
    let mut lines = Vec::new();
    for link in between(index, "<li><a href=\"", "</a>") {
        let (file, item) = link.split_once("\">").context("rustdoc's links changed")?;
        let page = fs::read_to_string(folder.join(file))?;
        let declarations = declarations(name, &page);
        ensure!(!declarations.is_empty(), "found no declaration in {file}");
        lines.extend(declarations.iter().map(|line| format!("{name}::{item}  {line}\n")));
    }
    ensure!(!lines.is_empty(), "found no item of {name}");
    lines.sort_unstable();
    lines.dedup();
    Ok(lines.concat())
}

fn declarations(name: &str, page: &str) -> Vec<String> {
    let source = between(page, "<a class=\"src\" href=\"", "\"").next().unwrap_or_default();
    if !source.contains(&format!("../src/{name}/")) {
        return vec!["re-export".to_owned()];
    }
    // What every type gets, or gets from another that it dereferences to, is listed elsewhere.
    let mut sections = page.split("<h2 id=\"").filter(|section| {
        !["blanket-implementations", "deref-methods"].iter().any(|id| section.starts_with(id))
    });
    let head = sections.next().unwrap_or_default();
    let item = between(head, "<pre class=\"rust item-decl\">", "</pre>").map(text);
    let members = sections.flat_map(|section| between(section, " class=\"code-header\">", "</h"));
    // A trait's methods are in its declaration, and these two traits are unstable.
    let is_noise = |line: &str| {
        line.starts_with("fn ") || line.contains("Freeze for") || line.contains("UnsafeUnpin for")
    };
    item.chain(members.map(text).filter(|line| !is_noise(line))).collect()
}

fn between<'a>(html: &'a str, open: &'a str, close: &'a str) -> impl Iterator<Item = &'a str> {
    html.split(open).skip(1).filter_map(move |rest| Some(rest.split_once(close)?.0))
}

/// The text of some HTML, on one line.
fn text(html: &str) -> String {
    let html = html.replace("<div", " <div").replace("</div>", " ");
    // A long item's "Show 20 methods" is no part of it.
    let html = between(&html, "<summary", "</summary>")
        .fold(html.clone(), |html, button| html.replace(button, ">"));
    let bare: String =
        html.split('<').map(|run| run.split_once('>').map_or(run, |(_, text)| text)).collect();
    let entities =
        [("&lt;", "<"), ("&gt;", ">"), ("&quot;", "\""), ("&#39;", "'"), ("ⓘ", ""), ("&amp;", "&")];
    let plain = entities.iter().fold(bare, |text, (entity, plain)| text.replace(entity, plain));
    plain.split_whitespace().collect::<Vec<_>>().join(" ").replace("( ", "(").replace(", )", ")")
}
