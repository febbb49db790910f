//! Rank 0's work on the folder: finding the checkpoint, replacing it, and removing what is left over.
//!
//! The files of one save have a *generation* in their names, which is higher than any in the folder.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use super::fault::Fault;
use super::manifest::{self, Manifest};

/// The name of a manifest until it is renamed is this and its generation.
const DRAFT: &str = ".checkpoint-";

pub(super) fn file_name(kind: &str, generation: u64, rank: usize, size: usize) -> String {
    format!("{kind}-{generation}-{rank:05}-of-{size:05}.safetensors")
}

/// The generation in the name of a file that a save wrote.
fn generation(name: &str) -> Option<u64> {
    if let Some(draft) = name.strip_prefix(DRAFT) {
        return draft.parse().ok();
    }
    match name.strip_suffix(".safetensors")?.split('-').collect::<Vec<_>>()[..] {
        [kind @ ("weights" | "state"), generation, rank, "of", size] => {
            let generation = generation.parse().ok()?;
            let exact = file_name(kind, generation, rank.parse().ok()?, size.parse().ok()?);
            (exact == name).then_some(generation)
        }
        _ => None,
    }
}

/// In order. A folder that does not exist has none.
fn names(folder: &Path) -> Result<Vec<String>, Fault> {
    let name = |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into());
    let mut names = match fs::read_dir(folder.join(".")).and_then(|it| it.map(name).collect()) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            // Its target may be on a disk that is not mounted, and hold a checkpoint.
            match folder.ancestors().find(|path| path.is_symlink() && !path.exists()) {
                Some(link) => return Err(Fault::new(link, "it is a link to nothing")),
                None => Vec::new(),
            }
        }
        names => names.map_err(Fault::cannot("list", folder))?,
    };
    names.sort();
    Ok(names)
}

/// The folder's manifest, or `None` if it is empty.
pub(super) fn current(folder: &Path) -> Result<Option<Manifest>, Fault> {
    let names = names(folder)?;
    if names.iter().any(|name| name == manifest::NAME) {
        return Manifest::read(&folder.join(manifest::NAME)).map(Some);
    }
    // File systems and file managers make these by themselves.
    match names.iter().find(|name| !name.starts_with('.') && *name != "lost+found") {
        None => Ok(None),
        Some(name) => Err(Fault::new(
            folder.join(name),
            format!(
                "its folder has no {}, so that is a damaged checkpoint or none of distworld's. \
                 A new run needs an empty folder",
                manifest::NAME
            ),
        )),
    }
}

/// Checks that the folder has no checkpoint but a `known` one. Returns whether it has a manifest.
fn check_replaceable(folder: &Path, known: &[String]) -> Result<bool, Fault> {
    let current = current(folder)?;
    if let Some(Manifest { blake3, contents: Some(contents), .. }) = &current
        && !known.contains(blake3)
    {
        let reason = format!(
            "it has a checkpoint of step {} that this run has not loaded, and so will not replace",
            contents.step
        );
        return Err(Fault::new(folder.join(manifest::NAME), reason));
    }
    Ok(current.is_some())
}

/// Gets the folder ready for a save, and returns that save's generation.
pub(super) fn prepare(folder: &Path, known: &[String]) -> Result<u64, Fault> {
    let has_manifest = check_replaceable(folder, known)?;
    let last = names(folder)?.iter().filter_map(|name| generation(name)).max().unwrap_or(0);
    let next = last.checked_add(1).ok_or_else(|| Fault::new(folder, "no generation is left"))?;
    if !has_manifest {
        fs::create_dir_all(folder).map_err(Fault::cannot("make", folder))?;
        sync(&folder.join(".."))?;
        commit(folder, next, &Manifest::new(None), known)?;
    }
    // What a killed save left could take the room that this one needs.
    remove_unlisted(folder, last);
    Ok(next)
}

/// Makes `manifest` the folder's, once the files that it lists are on the disk.
pub(super) fn commit(
    folder: &Path,
    generation: u64,
    manifest: &Manifest,
    known: &[String],
) -> Result<(), Fault> {
    let (draft, path) = (folder.join(format!("{DRAFT}{generation}")), folder.join(manifest::NAME));
    let write = || {
        let mut file = File::create(&draft)?;
        file.write_all((serde_json::to_string_pretty(manifest)? + "\n").as_bytes())?;
        file.sync_all()
    };
    write().map_err(Fault::cannot("write", &draft))?;
    sync(folder)?;
    // This process may have been stopped for so long that the others went on, and saved, without it. A
    // later save removes the draft first, so either these checks fail or the rename does.
    check_replaceable(folder, known)?;
    manifest.files().try_for_each(|file| file.open(folder).map(drop))?;
    fs::rename(&draft, &path).map_err(Fault::cannot("replace", &path))?;
    sync(folder)
}

/// Removes the files of saves up to generation `last` that the manifest does not list. The next save
/// tries again for any that stay.
pub(super) fn remove_unlisted(folder: &Path, last: u64) {
    let mut names = names(folder).unwrap_or_default();
    names.retain(|name| generation(name).is_some_and(|generation| generation <= last));
    let remove = |name: &String| _ = fs::remove_file(folder.join(name));
    // Once the drafts are gone, none of these saves can become the checkpoint.
    names.iter().filter(|name| name.starts_with(DRAFT)).for_each(remove);
    if let Ok(Some(manifest)) = current(folder) {
        let listed: std::collections::HashSet<_> =
            manifest.files().map(|file| &file.name).collect();
        names.iter().filter(|name| !listed.contains(name)).for_each(remove);
    }
}

/// Makes the names in a folder outlast a power cut.
fn sync(folder: &Path) -> Result<(), Fault> {
    match File::open(folder).and_then(|folder| folder.sync_all()) {
        // Some network file systems cannot sync a folder, and a parent folder need not be readable.
        Err(error) if UNSYNCABLE.contains(&error.kind()) => Ok(()),
        result => result.map_err(Fault::cannot("sync", folder)),
    }
}

const UNSYNCABLE: [io::ErrorKind; 3] =
    [io::ErrorKind::InvalidInput, io::ErrorKind::Unsupported, io::ErrorKind::PermissionDenied];
