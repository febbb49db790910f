//! Names items as their users do.
//!
//! Rustdoc names an item of another crate by the module that defines it, even a private one.
//! Left so, moving an item inside one library would change the listings of those that use it.

use std::collections::{HashMap, HashSet};

use rustdoc_types::{Crate, Id, ItemEnum};

/// Stands for the modules of an item that users cannot name, such as the trait that seals another.
const PRIVATE: &str = "<private>";

/// Renames every item that one of the `libraries` defines, in all of them, to its public path.
pub fn make_public(libraries: &mut [Crate]) {
    let mut ours = HashSet::new();
    // The kind is in the key because a function and a module may have the same path.
    let mut public_paths = HashMap::new();
    for library in &*libraries {
        ours.insert(library.paths[&library.root].path[0].clone());
        for (id, public_path) in exports(library) {
            if let Some(definition) = library.paths.get(&id) {
                public_paths.insert((definition.path.clone(), definition.kind), public_path);
            }
        }
    }
    for item in libraries.iter_mut().flat_map(|library| library.paths.values_mut()) {
        if let Some(public_path) = public_paths.get(&(item.path.clone(), item.kind)) {
            item.path.clone_from(public_path);
        } else if let [library, .., name] = &item.path[..]
            && ours.contains(library)
        {
            item.path = vec![library.clone(), PRIVATE.to_owned(), name.clone()];
        }
    }
}

/// The path of each public module of `library`, and of each item in one. Of several, the shortest.
///
/// Another crate's item appears under the id of the `pub use` that exports it.
pub fn exports(library: &Crate) -> HashMap<Id, Vec<String>> {
    let mut found = Vec::new();
    visit(library, library.root, library.paths[&library.root].path.clone(), &mut found);
    // Collecting keeps the last path of each id.
    found.sort_by(|(_, left), (_, right)| (right.len(), right).cmp(&(left.len(), left)));
    found.into_iter().collect()
}

fn visit(library: &Crate, id: Id, path: Vec<String>, found: &mut Vec<(Id, Vec<String>)>) {
    visit_children(library, id, &path, found);
    found.push((id, path));
}

fn visit_children(library: &Crate, id: Id, path: &[String], found: &mut Vec<(Id, Vec<String>)>) {
    let ItemEnum::Module(module) = &library.index[&id].inner else { return };
    let child_path = |name: &String| [path, std::slice::from_ref(name)].concat();
    for child in module.items.iter().filter_map(|id| library.index.get(id)) {
        if let ItemEnum::Use(export) = &child.inner {
            match export.id.filter(|id| library.index.get(id).is_some_and(|to| to.crate_id == 0)) {
                Some(local) if export.is_glob => visit_children(library, local, path, found),
                Some(local) => visit(library, local, child_path(&export.name), found),
                None => found.push((child.id, child_path(&export.name))),
            }
        } else if let Some(name) = &child.name {
            visit(library, child.id, child_path(name), found);
        }
    }
}
