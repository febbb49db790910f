//! Checkpoints: other numbers of ranks, damage, kills and full disks.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use dist_comm::{Communicator, Dtype};
use dist_train::checkpoint::{Checkpoint, Piece, Saved, State};
use dist_train::{HostModel, Model, Parameter, Progress, Result, weights_hash};
use distworld::testing::{World, threads};

use crate::toy::{assert_says, model, optimizer, train};

/// Goes on from the folder's checkpoint to step `until`, and saves. Returns the step that it loaded.
fn resume(
    world: &Communicator,
    folder: &Path,
    is_large: bool,
    until: u64,
) -> Result<(u64, HostModel)> {
    let mut model = model(is_large, 0);
    let mut optimizer = optimizer(world, &model);
    let mut checkpoint = Checkpoint::new(folder).label("data", "toy");
    let mut progress = checkpoint.load(world, &mut model, &mut optimizer)?.unwrap_or_default();
    let loaded = progress.step;
    assert_eq!(progress.position, 8 * loaded);
    train(&mut optimizer, &mut model, &mut progress, until);
    checkpoint.save(world, &mut model, &optimizer, progress)?;
    Ok((loaded, model))
}

fn run(ranks: usize, folder: &Path, is_large: bool, until: u64) -> (u64, HostModel) {
    threads(ranks, |world| resume(&world, folder, is_large, until).unwrap()).remove(ranks - 1)
}

fn uninterrupted(is_large: bool, until: u64) -> HostModel {
    run(1, tempfile::tempdir().unwrap().path(), is_large, until).1
}

fn files(folder: &Path) -> BTreeMap<String, Vec<u8>> {
    let file =
        |path: PathBuf| (path.file_name().unwrap().display().to_string(), fs::read(path).unwrap());
    fs::read_dir(folder).unwrap().map(|entry| file(entry.unwrap().path())).collect()
}

fn folder_of(files: &BTreeMap<String, Vec<u8>>) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, bytes)| fs::write(folder.path().join(name), bytes).unwrap());
    folder
}

/// Saved by 3 ranks after 2 steps, in version 1 of the format. It must never be changed.
fn fixture() -> BTreeMap<String, Vec<u8>> {
    files(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/checkpoint-v1"))
}

#[test]
fn a_run_has_the_same_bits_whichever_numbers_of_ranks_save_and_load_it() {
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("new folder/$(run) é");
    for (step, ranks) in (0..).zip([4, 3, 1, 12, 2]) {
        let (loaded, model) = run(ranks, &folder, true, step + 1);
        assert!(loaded == step && model == uninterrupted(true, step + 1), "{ranks} ranks");
    }
    let names = ["state-5-00000", "state-5-00001", "weights-5-00000", "weights-5-00001"];
    let names = names.map(|name| format!("{name}-of-00002.safetensors"));
    assert_eq!(Vec::from_iter(files(&folder).into_keys())[1..], names);
}

#[test]
fn the_first_version_of_the_format_still_opens_whole() {
    let folder = folder_of(&fixture());
    let (loaded, mut model) = run(2, folder.path(), false, 4);
    assert!(loaded == 2 && model == uninterrupted(false, 4));
    let hash = weights_hash(&Communicator::alone(), &mut model).unwrap();
    assert_eq!(&hash[..16], "fb91d681ed856ff0");
}

#[test]
fn the_safetensors_crate_opens_every_weight_whole() {
    let (folder, mut found) = (tempfile::tempdir().unwrap(), BTreeMap::new());
    let model = run(3, folder.path(), false, 1).1;
    for (_, bytes) in files(folder.path()).iter().filter(|it| it.0.starts_with("weights")) {
        for (name, view) in safetensors::SafeTensors::deserialize(bytes).unwrap().tensors() {
            found.insert(name, (view.shape().to_vec(), view.data().to_vec()));
        }
    }
    let all = model.parameters().iter().zip(model.weights());
    let all = all.map(|(it, bytes)| (it.name.clone(), (it.shape.clone(), bytes.to_vec())));
    assert_eq!(found, all.collect());
}

/// Neither a load nor a save accepts these files, or changes them.
fn assert_refused(damaged: &BTreeMap<String, Vec<u8>>, parts: &[&str]) {
    let folder = folder_of(damaged);
    threads(2, |world| {
        let (mut model, mut checkpoint) = (model(false, 0), Checkpoint::new(&folder));
        let mut optimizer = optimizer(&world, &model);
        assert_says(checkpoint.load(&world, &mut model, &mut optimizer), parts);
        assert!(model == crate::toy::model(false, 0));
        checkpoint.save(&world, &mut model, &optimizer, Progress::default()).unwrap_err();
    });
    assert!(files(folder.path()) == *damaged);
}

#[test]
fn any_file_that_is_truncated_altered_or_missing_is_refused_by_name_and_kept() {
    let whole = fixture();
    for (name, bytes) in &whole {
        let flipped = |at: usize| [&bytes[..at], &[bytes[at] ^ 1], &bytes[at + 1..]].concat();
        let (len, longer) = (bytes.len(), [&bytes[..], b"x"].concat());
        for damaged in [vec![], bytes[..len - 2].to_vec(), longer, flipped(0), flipped(len - 9)] {
            let mut files = whole.clone();
            files.insert(name.clone(), damaged);
            assert_refused(&files, &[name]);
        }
        let mut files = whole.clone();
        files.remove(name);
        assert_refused(&files, &[name]);
    }
}

#[test]
fn a_manifest_may_be_reformatted_but_not_edited() {
    let edited = |from: &str, to: &str| {
        let mut files = fixture();
        let text = String::from_utf8(files.remove("checkpoint.json").unwrap()).unwrap();
        files
            .insert("checkpoint.json".into(), format!("\u{feff}{}", text.replace(from, to)).into());
        files
    };
    assert_eq!(run(1, folder_of(&edited("\n", " \r\n")).path(), false, 2).0, 2);
    assert_refused(&edited("\"step\": 2", "\"step\": 3"), &["checkpoint.json", "altered"]);
    assert_refused(&edited("\"version\": 1", "\"version\": 2"), &["version 2", "reads only 1"]);
}

#[test]
fn what_is_foreign_is_refused_by_name_and_kept() {
    let one = |name: &str| BTreeMap::from([(name.to_owned(), br#"{"step": 1}"#.to_vec())]);
    assert_refused(&one("model.safetensors"), &["model.safetensors", "no checkpoint.json"]);
    assert_refused(&one("checkpoint.json"), &["checkpoint.json", "no manifest of a distworld"]);
    assert_eq!(run(1, folder_of(&one(".DS_Store")).path(), false, 1).0, 0);

    let (world, folder) = (&Communicator::alone(), folder_of(&fixture()));
    let mut checkpoint = Checkpoint::new(&folder);
    assert_says(
        resume(world, folder.path(), true, 3),
        &["weights-1-", "another model", "[11000, "],
    );
    assert_says(checkpoint.load(world, &mut model(false, 0), &mut ()), &["another optimizer"]);
    let save = checkpoint.save(world, &mut model(false, 0), &(), Progress::default());
    assert_says(save, &["checkpoint.json", "step 2 that this run has not loaded"]);
    let load = checkpoint.label("data", "real").load(world, &mut model(false, 0), &mut ());
    assert_says(load, &["checkpoint.json", "data is toy and not real"]);
    assert_says(resume(world, &folder.path().join("checkpoint.json"), false, 1), &["cannot list"]);
    assert!(files(folder.path()) == fixture());

    let link = folder.path().join("disk");
    std::os::unix::fs::symlink("unmounted", &link).unwrap();
    let load = Checkpoint::new(link.join("run")).load(world, &mut model(false, 0), &mut ());
    assert_says(load, &["disk: it is a link to nothing"]);
}

#[test]
fn what_could_not_be_loaded_is_not_saved() {
    struct Gap;
    impl State for Gap {
        fn pieces(&self) -> Vec<Piece<'_>> {
            vec![Piece::new(Parameter::new("gap", Dtype::U8, [2]), 1, &[0])]
        }
        fn restore(&mut self, _: &Saved) -> Result<()> {
            Ok(())
        }
    }
    let (folder, other) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    threads(2, |world| {
        let save = |folder: &tempfile::TempDir, state: &dyn State| {
            Checkpoint::new(folder).save(&world, &mut model(false, 0), state, Progress::default())
        };
        assert_says(save(&folder, &Gap), &["`gap` do not cover it"]);
        let own = [&folder, &other][world.rank()];
        assert_says(save(own, &()), &["00001-of-00002", "every rank can reach"]);
    });
    assert_eq!(run(1, folder.path(), false, 1).0, 0);
}

#[test]
fn a_rank_that_is_killed_at_any_call_of_a_save_leaves_a_whole_checkpoint() {
    let (expected, mut found) = (uninterrupted(false, 4), Vec::new());
    for (first, victim) in [(0, 0), (0, 1), (2, 0), (2, 1)] {
        // Until the call is one that comes after the save.
        for call in 0.. {
            let folder = folder_of(&if first == 0 { BTreeMap::new() } else { fixture() });
            let plans = (0..).map(|seed| World::new(2).seed(seed).kill(1, call..call + 1));
            let plan = plans.into_iter().find(|plan| plan.victims() == [victim]).unwrap();
            let outcomes = plan.threads(|world| {
                // Each rank prepares alone, so that the calls that count are those of the save.
                let (alone, mut model) = (&Communicator::alone(), model(false, 0));
                let mut checkpoint = Checkpoint::new(&folder).label("data", "toy");
                let mut optimizer = optimizer(alone, &model);
                let loaded = checkpoint.load(alone, &mut model, &mut optimizer).unwrap();
                let mut progress = loaded.unwrap_or_default();
                train(&mut optimizer, &mut model, &mut progress, 3);
                let state: &dyn State = if world.rank() == 1 { &optimizer } else { &() };
                checkpoint.save(&world, &mut model, state, progress).is_ok()
            });
            let (loaded, model) = run(1, folder.path(), false, 4);
            assert!([first, 3].contains(&loaded) && model == expected, "at call {call}");
            assert_eq!(files(folder.path()).len(), 3, "nothing is left over");
            found.push(loaded);
            if outcomes == [Some(true); 2] {
                assert_eq!(loaded, 3);
                break;
            }
        }
    }
    assert!([0, 2, 3].iter().all(|step| found.contains(step)), "{found:?}");
}

/// Runs the test that calls this again, in a process whose `FOLDER` is set, after the shell's `prelude`.
fn this_test_in(folder: &Path, prelude: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", &format!(r#"{prelude} exec "$0" --exact --nocapture "$1""#)]);
    command.arg(std::env::current_exe().unwrap()).arg(std::thread::current().name().unwrap());
    command.env(FOLDER, folder);
    command
}

const FOLDER: &str = "CHECKPOINT_TEST_FOLDER";

#[test]
fn a_job_that_is_killed_in_the_midst_of_writing_leaves_a_whole_checkpoint() {
    if let Some(folder) = std::env::var_os(FOLDER) {
        threads(2, |world| {
            let (mut model, mut checkpoint) = (model(true, 0), Checkpoint::new(&folder));
            let mut progress =
                checkpoint.load(&world, &mut model, &mut ()).unwrap().unwrap_or_default();
            println!("saving");
            // Far more saves than fit before the kill, but an end if that never comes.
            for _ in 0..2000 {
                progress.step += 1;
                model
                    .access(0, &mut |bytes| {
                        bytes.fill(progress.step as u8);
                        Ok(())
                    })
                    .unwrap();
                checkpoint.save(&world, &mut model, &(), progress).unwrap();
            }
        });
        return;
    }
    let (folder, mut steps, mut torn) = (tempfile::tempdir().unwrap(), vec![0], 0);
    for round in 0.. {
        let mut job = this_test_in(folder.path(), "").stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(job.stdout.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().contains("saving")));
        std::thread::sleep(Duration::from_micros(1300 * round));
        job.kill().unwrap();
        job.wait().unwrap();

        torn += usize::from(![0, 3].contains(&files(folder.path()).len()));
        let mut model = model(true, 0);
        let loaded = Checkpoint::new(&folder).load(&Communicator::alone(), &mut model, &mut ());
        let step = loaded.unwrap().map_or(0, |progress| progress.step);
        assert!(step == 0 || model.weights().next().unwrap().iter().all(|it| *it == step as u8));
        steps.push(step);
        if round >= 20 && torn >= 5 && step >= 3 {
            break;
        }
        assert!(round < 300, "{torn} kills came during a save, and the steps were {steps:?}");
    }
    assert!(steps.is_sorted(), "{steps:?}");
}

#[test]
fn a_save_that_finds_no_room_fails_on_all_ranks_and_leaves_the_last_checkpoint() {
    if let Some(folder) = std::env::var_os(FOLDER) {
        World::new(2).backend(distworld::Backend::Tcp).threads(|world| {
            let result = resume(&world, folder.as_ref(), true, 2);
            assert_says(result, &["weights-2-00000", "cannot write it", "rank 0"]);
        });
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    run(3, folder.path(), true, 1);
    let before = files(folder.path());
    // Past this limit a write fails, as it does on a full disk.
    let job = this_test_in(folder.path(), "trap '' XFSZ; ulimit -f 100;").output().unwrap();
    assert!(String::from_utf8_lossy(&job.stdout).contains("1 passed"), "{job:?}");
    assert!(files(folder.path()) == before);
}
