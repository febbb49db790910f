//! The examples of the adapters for candle and burn: `finetune` and `classify`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use dist_tests::joining::free_port;
use dist_tests::{Finished, Process, command, run, skip, supervised};
use safetensors::tensor::{Dtype, TensorView};
use serde_json::json;
use tempfile::{TempDir, tempdir};

use crate::launchers::torchrun::torchrun;
use crate::peers::{built_example, launcher, need, peer};

/// An example with the arguments that all its runs share.
struct Example {
    program: PathBuf,
    model: Option<TempDir>,
}

impl Example {
    fn classify() -> Option<Self> {
        Some(Self { program: built_example("INTEROP_CLASSIFY")?, model: None })
    }

    fn small_finetune() -> Option<Self> {
        Some(Self { program: built_example("INTEROP_FINETUNE")?, model: Some(small_gpt2()) })
    }

    fn command(&self, ranks: usize, steps: u64) -> Command {
        let mut command = launcher(&self.program);
        command.args(["-n", &ranks.to_string(), "--steps", &steps.to_string()]);
        if let Some(model) = &self.model {
            command.arg("--model").arg(model.path()).args(["--tokens=8", "--rate=0.01"]);
        }
        command
    }

    /// Every way to reach step 4 gives one hash. Returns the output of the plain run.
    fn check_bits(&self) -> Finished {
        let plain = train(&mut self.command(1, 4));
        let expected = hash(&plain);
        for ranks in 2..=4 {
            assert_eq!(hash(&train(&mut self.command(ranks, 4))), expected, "on {ranks} ranks");
        }
        let killed = train(self.command(3, 4).arg("--kill-at=2"));
        assert_eq!(hash(killed.assert_stdout("2 rank(s) are left")), expected);

        let folder = tempdir().unwrap();
        let resume = |ranks, steps, more: &[&str]| {
            train(self.command(ranks, steps).arg("--checkpoint").arg(folder.path()).args(more))
        };
        assert_ne!(hash(&resume(4, 2, &[])), expected);
        let resumed = resume(3, 4, &["--kill-at=3"]);
        assert_eq!(resumed.stdout.matches("from step 2:").count(), 2, "{}", resumed.stdout);
        assert_eq!(hash(&resumed), expected);
        assert_eq!(hash(resume(1, 4, &[]).assert_stdout("from step 4:")), expected);
        let mut other = self.command(1, 5);
        other.arg("--shards=2").arg("--checkpoint").arg(folder.path());
        Process::spawn(&mut other)
            .finish()
            .assert_failure()
            .assert_stderr("--shards is 4 and not 2");
        plain
    }
}

fn train(command: &mut Command) -> Finished {
    let job = Process::spawn(command).deadline(Duration::from_secs(600)).finish();
    job.assert_success();
    job
}

fn hash(job: &Finished) -> String {
    let hash = job.stdout.lines().last().and_then(|line| line.strip_prefix("weights "));
    hash.unwrap_or_else(|| panic!("it does not end with a hash:\n{}", job.stdout)).to_owned()
}

/// The number after each `word` in the output.
fn numbers_after(word: &str, job: &Finished) -> Vec<f64> {
    let number = |rest: &str| rest.split_whitespace().next()?.trim_end_matches('%').parse().ok();
    job.stdout.split(word).skip(1).filter_map(number).collect()
}

/// A folder with a GPT-2 of one narrow layer and seeded weights, whose tokens are letters.
fn small_gpt2() -> TempDir {
    let (folder, width) = (tempdir().unwrap(), 16);
    let write = |name, bytes: &[u8]| fs::write(folder.path().join(name), bytes).unwrap();
    let config = json!({
        "n_embd": width, "n_head": 2, "n_layer": 1, "n_positions": 8, "vocab_size": 27,
        "layer_norm_epsilon": 1e-5,
    });
    write("config.json", config.to_string().as_bytes());
    let letters = ('a'..='z').chain([' ']).zip(0..).map(|(letter, id)| (letter.into(), json!(id)));
    let letters = serde_json::Map::from_iter(letters);
    let tokenizer = json!({
        "model": { "type": "BPE", "vocab": letters, "merges": [] },
        // The example must ignore this, or it would find no text long enough.
        "truncation": { "max_length": 4, "stride": 0, "strategy": "LongestFirst" },
    });
    write("tokenizer.json", tokenizer.to_string().as_bytes());

    let mut shapes =
        vec![("wte.weight".into(), vec![27, width]), ("wpe.weight".into(), vec![8, width])];
    for (layer, shape) in [
        ("ln_f", vec![width]),
        ("h.0.ln_1", vec![width]),
        ("h.0.ln_2", vec![width]),
        ("h.0.attn.c_attn", vec![width, 3 * width]),
        ("h.0.attn.c_proj", vec![width, width]),
        ("h.0.mlp.c_fc", vec![width, 4 * width]),
        ("h.0.mlp.c_proj", vec![4 * width, width]),
    ] {
        shapes.push((format!("{layer}.bias"), vec![shape[shape.len() - 1]]));
        shapes.push((format!("{layer}.weight"), shape));
    }
    let mut random = fastrand::Rng::with_seed(1);
    let weights = Vec::from_iter((0..shapes.len() * 4 * width * width).map(|_| random.f32() - 0.5));
    let tensors =
        shapes.into_iter().zip(weights.chunks(4 * width * width)).map(|((name, shape), all)| {
            let bytes = bytemuck::cast_slice(&all[..shape.iter().product()]);
            (name, TensorView::new(Dtype::F32, shape, bytes).unwrap())
        });
    write("model.safetensors", &safetensors::serialize(tensors, None).unwrap());
    folder
}

#[test]
fn the_manuals_diff_changes_at_most_five_lines_and_its_program_learns() {
    let manual = include_str!("../../../docs/training.md");
    let diff = manual.split("```diff\n").nth(1).unwrap().split("```").next().unwrap();
    let after = diff.lines().filter(|line| !line.starts_with('-'));
    let after: String = after.map(|line| format!("{}\n", line.get(1..).unwrap_or(""))).collect();
    assert!(include_str!("../../../crates/dist-candle/examples/regression.rs").ends_with(&after));
    assert!((1..=5).contains(&diff.matches("\n+").count()));

    let program = need!(built_example("INTEROP_FINETUNE")).with_file_name("regression");
    let job = run(supervised("-n 3").arg(program));
    let line = job.assert_success().stdout.lines().next().unwrap_or_default();
    assert_eq!(job.stdout, format!("{line}\n").repeat(3));
    // candle cannot seed its generator on the CPU, so the last digit differs from run to run.
    let [weights]: [[f32; 4]; 1] = serde_json::from_str(line).unwrap();
    assert!(weights.iter().all(|weight| (weight - 1.0).abs() < 0.05), "{job}");
}

#[test]
fn finetune_has_one_hash_on_any_ranks_across_a_kill_and_through_a_checkpoint() {
    need!(Example::small_finetune()).check_bits();
}

#[test]
fn finetune_takes_in_newcomers_and_replays_nothing() {
    let (example, steps) = (need!(Example::small_finetune()), 200);
    let address = format!("127.0.0.1:{}", free_port());
    let start = |ranks, role| {
        let mut job = example.command(ranks, steps);
        let job = job.envs([("DIST_KEY", "a test's key"), (role, &address)]);
        Process::spawn(job).deadline(Duration::from_secs(600))
    };
    let first = start(2, "DIST_LISTEN");
    first.wait_for_line("step 1/");
    start(1, "DIST_JOIN").finish().assert_success();
    let grown = first.finish();
    grown.assert_success().assert_stdout("on 3 rank(s)");
    assert_eq!(grown.stdout.matches("step 1/").count(), 1, "{}", grown.stdout);
    assert_eq!(hash(&grown), hash(&train(&mut example.command(1, steps))));
}

#[test]
fn classify_has_one_hash_on_any_ranks_across_a_kill_and_through_a_checkpoint() {
    need!(Example::classify()).check_bits();
}

#[test]
#[ignore = "--full"]
fn distilgpt2_learns_and_has_one_hash_too() {
    let example =
        Example { program: need!(built_example("INTEROP_FINETUNE_RELEASE")), model: None };
    let losses = numbers_after("loss", &example.check_bits());
    assert!(losses.len() == 4 && losses[0] < 6.0 && losses[3] < losses[0], "{losses:?}");
}

#[test]
fn classify_learns_under_torchrun() {
    let mut torchrun = need!(torchrun(2, &["--standalone"]));
    let job = train(torchrun.arg(need!(Example::classify()).program).arg("--steps=150"));
    assert!(
        numbers_after("accuracy", job.assert_stdout("on 2 rank(s)"))[0] > 90.0,
        "{}",
        job.stdout
    );
}

#[test]
fn a_text_gives_one_hash_however_it_was_saved_and_refuses_anothers_checkpoint() {
    let (example, folder) = (need!(Example::small_finetune()), tempdir().unwrap());
    let finetune = |text: &[u8], checkpoint| {
        let file = folder.path().join("my $text.txt");
        fs::write(&file, text).unwrap();
        run(example.command(2, 1).arg(file).arg("--checkpoint").arg(folder.path().join(checkpoint)))
    };
    let text = "the quick brown fox\njumps over the lazy dog\n";
    let clean = hash(&finetune(text.as_bytes(), "first"));
    assert_eq!(
        hash(&finetune(format!("\u{feff}{}", text.replace('\n', "\r\n")).as_bytes(), "second")),
        clean
    );
    finetune(&text.as_bytes()[4..], "first").assert_failure().assert_stderr("of another run");
    finetune(b"\xff\xfet\0", "third").assert_failure().assert_stderr("as UTF-8");
    finetune(b"", "third").assert_failure().assert_stderr("the text has 0 tokens");
}

#[test]
fn pythons_safetensors_opens_the_weights() {
    let (example, folder) = (need!(Example::small_finetune()), tempdir().unwrap());
    let saved = train(example.command(3, 1).arg("--checkpoint").arg(folder.path()));
    let hash_of_all = "import blake3, pathlib, sys, safetensors.numpy
files = map(safetensors.numpy.load_file, pathlib.Path(sys.argv[1]).glob('weights-*'))
tensors = {name: tensor for file in files for name, tensor in file.items()}
print(tensors['transformer.wte.weight'].shape, tensors['transformer.wte.weight'].dtype)
print('weights', blake3.blake3(b''.join(tensors[name].tobytes() for name in sorted(tensors))).hexdigest())";
    let opened =
        run(need!(peer("safetensors", "python")).args(["-c", hash_of_all]).arg(folder.path()));
    assert_eq!(hash(opened.assert_success().assert_stdout("(27, 16) float32")), hash(&saved));
}

#[test]
fn a_full_disk_leaves_the_last_checkpoint() {
    let (example, folder) = (need!(Example::classify()), tempdir().unwrap());
    let on_small_disk = |script: &str, disk: &Path| {
        let script = format!(r#"mount -t tmpfs -o size=1M none "$1" && cd "$1" && {script}"#);
        let mut unshare = command("unshare");
        unshare.args(["--mount", "sh", "-c", &script]).arg(&example.program).arg(disk);
        run(&mut unshare)
    };
    if !on_small_disk("true", folder.path()).status.success() {
        return skip("mounting a small disk needs root");
    }
    let script = r#""$0" -n 4 --checkpoint saved --steps 2 && ! cat /dev/zero >filler 2>&- &&
        ! "$0" -n 3 --checkpoint saved --steps 3 && rm filler &&
        "$0" -n 2 --checkpoint saved --steps 4"#;
    let job = on_small_disk(script, folder.path());
    job.assert_success().assert_stderr("safetensors: cannot write it: No space left");
    assert_eq!(job.stdout.matches("from step 2:").count(), 2, "{}", job.stdout);
    assert_eq!(hash(&job), hash(&train(&mut example.command(1, 4))));
}
