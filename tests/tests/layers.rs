//! The dependency rule of docs/architecture.md, checked on the core crates' sources, tests included.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use proc_macro2::{TokenStream, TokenTree};

/// A module of dist-comm may import only from those before it.
const LAYERS: &str = "util sys reduce types progress transport link control backend runtime api \
                      device availability fuzz tests";

/// For each top-level module, the names in the crate's root that it uses.
type Graph = BTreeMap<String, BTreeSet<String>>;

#[test]
fn dist_comm_imports_only_from_earlier_layers() {
    let (graph, layers) = (graph("dist-comm"), Vec::from_iter(LAYERS.split(' ')));
    assert_eq!(
        BTreeSet::from_iter(graph.keys().map(|it| &**it)),
        BTreeSet::from_iter(layers.clone())
    );
    for (index, &layer) in layers.iter().enumerate() {
        let later =
            Vec::from_iter(graph[layer].iter().filter(|it| !layers[..=index].contains(&&***it)));
        assert!(later.is_empty(), "`{layer}` imports {later:?}, which are no earlier layers");
    }
}

#[test]
fn no_core_crate_has_a_cycle_or_imports_through_its_root() {
    for name in ["dist-env", "dist-rdzv", "dist-comm", "dist-train", "dist-spawn", "distworld"] {
        let mut graph = graph(name);
        for (module, used) in &graph {
            // A re-export in the root would hide which module the item comes from.
            let items = Vec::from_iter(used.iter().filter(|it| !graph.contains_key(*it)));
            assert!(items.is_empty(), "{name}'s `{module}` imports {items:?} through the root");
        }
        let is_leaf = |graph: &Graph, module: &String| {
            graph[module].iter().all(|it| it == module || !graph.contains_key(it))
        };
        while let Some(leaf) = graph.keys().find(|module| is_leaf(&graph, module)).cloned() {
            graph.remove(&leaf);
        }
        assert!(graph.is_empty(), "{name} has a cycle among {graph:#?}");
    }
}

#[test]
fn every_way_to_name_the_root_is_seen() {
    let source = r#"
        use crate::{a::X, b};
        use super::{super::c::Y, sibling};
        /// [`crate::doc`]
        pub(crate) fn f() { m!(crate::d::g(), "crate::text"); super::super::e::h(); }
        mod inner { use super::super::sibling; use super::super::super::*; }"#;
    let mut used = BTreeSet::new();
    scan(source.parse().unwrap(), 2, None, &mut used);
    assert_eq!(Vec::from_iter(used), ["*", "a", "b", "c", "d", "e"]);
}

fn graph(name: &str) -> Graph {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../crates/{name}/src"));
    let mut graph = Graph::new();
    for path in fs::read_dir(source).unwrap().map(|entry| entry.unwrap().path()) {
        let module = path.file_stem().unwrap().to_str().unwrap();
        if module != "lib" {
            visit(&path, 1, graph.entry(module.to_owned()).or_default());
        }
    }
    graph
}

/// `depth` counts the modules from the crate's root down to `path`.
fn visit(path: &Path, depth: usize, used: &mut BTreeSet<String>) {
    if path.is_dir() {
        for path in fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()) {
            visit(&path, depth + usize::from(!path.ends_with("mod.rs")), used);
        }
    } else if path.extension().is_some_and(|extension| extension == "rs") {
        scan(fs::read_to_string(path).unwrap().parse().unwrap(), depth, None, used);
    }
}

/// `prefix` is set inside the braces of a path such as `super::{..}`: the depth that it leads to.
fn scan(tokens: TokenStream, depth: usize, prefix: Option<usize>, used: &mut BTreeSet<String>) {
    // The depth that the path so far leads to, while it has only `crate` and `super`.
    let (mut at, mut last_words) = (prefix, [String::new(), String::new()]);
    for token in tokens {
        let word = if let TokenTree::Group(_) = token { String::new() } else { token.to_string() };
        at = match (token, word.as_str()) {
            (TokenTree::Group(group), _) => {
                scan(group.stream(), depth + usize::from(last_words[0] == "mod"), at, used);
                None
            }
            (_, ":") => at,
            (_, ",") => prefix,
            (_, "crate") => Some(0),
            (_, "super") => Some(at.unwrap_or(depth) - 1),
            _ => {
                used.extend((at == Some(0)).then(|| word.clone()));
                None
            }
        };
        last_words = [std::mem::take(&mut last_words[1]), word];
    }
}
