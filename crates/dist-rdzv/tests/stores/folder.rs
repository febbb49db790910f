//! What a file store does to the file system.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::time::Instant;

use dist_rdzv::{Error, FileStore, Store};

use crate::{
    assert_invalid, assert_missing, assert_one_world, join_error, join_with, later, on_ranks,
    rank_vars, shortly,
};

fn entries(folder: &Path) -> Vec<String> {
    let names = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name());
    names.map(|name| name.into_string().unwrap()).collect()
}

fn open(parent: &Path) -> dist_rdzv::Result<FileStore> {
    FileStore::open(parent, "job")
}

fn url(parent: &Path) -> String {
    format!("file://{}", parent.display())
}

#[test]
fn only_its_user_can_read_it() {
    let parent = tempfile::tempdir().unwrap();
    let mut store = open(parent.path()).unwrap();
    store.set("key", b"value", later()).unwrap();
    let files = entries(store.path()).into_iter().map(|name| store.path().join(name));
    for path in files.chain([store.path().to_owned()]) {
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o077, 0, "{path:?}");
    }
}

/// Kubernetes' `fsGroup` does this to a volume when another pod mounts it.
#[test]
fn a_folder_that_a_volume_has_opened_to_its_group_is_closed_again() {
    let parent = tempfile::tempdir().unwrap();
    let path = open(parent.path()).unwrap().path().to_owned();
    fs::set_permissions(&path, Permissions::from_mode(0o2770)).unwrap();
    open(parent.path()).unwrap();
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o700);
}

#[test]
fn an_interrupted_removal_is_finished_by_the_same_job_only() {
    let parent = tempfile::tempdir().unwrap();
    let [ours, theirs] = ["distworld-job", "distworld-other"].map(|folder| {
        let aside = format!(".distworld-removed-{}-00", blake3::hash(folder.as_bytes()));
        fs::create_dir_all(parent.path().join(&aside).join("values")).unwrap();
        aside
    });
    open(parent.path()).unwrap().remove().unwrap();
    assert_eq!(entries(parent.path()), [theirs], "{ours} should be gone");
}

#[test]
fn a_name_that_is_no_job_id_is_refused() {
    let parent = tempfile::tempdir().unwrap();
    for job in ["", "..", "a/b"] {
        assert_invalid(FileStore::open(&parent, job).unwrap_err(), &format!("{job:?}"));
    }
    assert_eq!(entries(parent.path()), [""; 0]);
}

#[test]
fn a_folder_that_others_can_write_is_refused() {
    let parent = tempfile::tempdir().unwrap();
    let path = open(parent.path()).unwrap().path().to_owned();
    fs::set_permissions(&path, Permissions::from_mode(0o777)).unwrap();
    assert_invalid(open(parent.path()).unwrap_err(), "mode 777");
}

#[test]
fn a_link_in_place_of_the_folder_is_refused() {
    let (parent, elsewhere) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    fs::set_permissions(&elsewhere, Permissions::from_mode(0o700)).unwrap();
    symlink(&elsewhere, parent.path().join("distworld-job")).unwrap();
    assert!(open(parent.path()).unwrap_err().to_string().contains("distworld-job"));
}

#[test]
fn a_reader_never_sees_half_a_value() {
    let parent = tempfile::tempdir().unwrap();
    on_ranks(0..3, |rank| {
        let mut store = open(parent.path()).unwrap();
        for _ in 0..30 {
            store.set("key", &vec![rank as u8; 200_000], later()).unwrap();
            let value = store.get("key", later()).unwrap().unwrap();
            assert!(value == vec![value[0]; 200_000]);
        }
    });
}

#[test]
fn a_deleted_key_is_absent_to_every_call() {
    let parent = tempfile::tempdir().unwrap();
    let mut store = open(parent.path()).unwrap();
    store.set("key", b"5", later()).unwrap();
    store.delete("key", later()).unwrap();
    assert!(matches!(store.wait(&["key".into()], Instant::now()), Err(Error::Timeout(_))));
    assert_eq!(store.compare_set("key", b"5", b"6", later()).unwrap(), b"");
    assert_eq!(store.add("key", 1, later()).unwrap(), 1);
    assert_eq!(store.get("key", later()).unwrap().unwrap(), b"1");
}

#[test]
fn a_wait_ends_when_the_folder_is_removed() {
    let parent = tempfile::tempdir().unwrap();
    let mut waiter = open(parent.path()).unwrap();
    open(parent.path()).unwrap().remove().unwrap();
    assert!(matches!(waiter.wait(&["key".into()], later()), Err(Error::Closed(_))));
}

#[test]
fn joins_remove_the_jobs_folder_and_nothing_else() {
    let parent = tempfile::tempdir().unwrap();
    fs::write(parent.path().join("notes"), "keep").unwrap();
    on_ranks(0..4, |rank| {
        // Back to back, so that a fast rank begins the next while a slow one clears up the last.
        for round in 0..15 {
            let mut exchange =
                join_with(&rank_vars(rank, 4, &url(parent.path())), later()).unwrap();
            assert_one_world(&mut *exchange, &round.to_string());
        }
    });
    assert_eq!(entries(parent.path()), ["notes"]);
}

#[test]
fn a_failed_join_names_the_absent_and_clears_up() {
    let parent = tempfile::tempdir().unwrap();
    let deadline = shortly();
    for error in
        on_ranks([0, 2], |rank| join_error(&rank_vars(rank, 3, &url(parent.path())), deadline))
    {
        assert_missing(&error, &[1], 3);
    }
    assert_eq!(entries(parent.path()), [""; 0]);
}

#[test]
fn a_killed_run_leaves_no_value_that_the_next_one_reads() {
    let parent = tempfile::tempdir().unwrap();
    let join = |rank| join_with(&rank_vars(rank, 3, &url(parent.path())), later()).unwrap();
    on_ranks(0..3, |rank| {
        let mut exchange = join(rank);
        assert_one_world(&mut *exchange, "old");
        std::mem::forget(exchange);
    });
    assert_eq!(entries(parent.path()), ["distworld-job"]);

    on_ranks((0..3).rev(), |rank| assert_one_world(&mut *join(rank), "new"));
    assert_eq!(entries(parent.path()), [""; 0]);
}

/// Takes every lock that the folder has, as processes would that were stopped while they wrote.
fn hold_all_locks(store: &FileStore) -> Vec<fs::File> {
    let names = entries(store.path()).into_iter().filter(|name| name.ends_with(".lock"));
    let files = names.map(|name| fs::File::open(store.path().join(name)).unwrap());
    let held: Vec<_> = files.inspect(|file| file.lock().unwrap()).collect();
    assert!(!held.is_empty());
    held
}

#[test]
fn ranks_that_were_stopped_while_they_wrote_do_not_block_their_replacements() {
    let parent = tempfile::tempdir().unwrap();
    let join = |rank| join_with(&rank_vars(rank, 2, &url(parent.path())), later()).unwrap();
    on_ranks(0..2, |rank| std::mem::forget(join(rank)));
    let _held = hold_all_locks(&open(parent.path()).unwrap());

    on_ranks(0..2, |rank| assert_one_world(&mut *join(rank), "new"));
    assert_eq!(entries(parent.path()), [""; 0]);
}
