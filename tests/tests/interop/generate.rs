//! The tensor-parallel generator of `examples/generate`, on distilgpt2.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use dist_tests::Process;

use crate::launchers::torchrun::torchrun;
use crate::peers::{built_example, launcher, need};

/// Prompts, and the 12 tokens that transformers 5.27 adds to them on one process, with
/// `AutoModelForCausalLM.generate(max_new_tokens=12, do_sample=False)`.
const REFERENCE: [(&str, &str); 2] = [
    ("The capital of France is", " the capital of the French Republic. The capital of France is"),
    ("Naïve café owners say that", " they are not allowed to eat their own food.\n\n"),
];

fn program() -> Option<PathBuf> {
    built_example("INTEROP_GENERATE")
}

/// Gives the prompts one at a time, so that the other ranks wait between them.
fn check(generate: &mut Command, ranks: usize) {
    let mut job = Process::spawn(generate.arg("--tokens=12").stdin(Stdio::piped()));
    let mut input = job.stdin();
    let sharded = job.wait_for_line(&format!("{ranks} rank(s), each with about"));
    let held: usize = sharded.split(' ').nth_back(1).unwrap().parse().unwrap();
    assert!(held < 82_000_000 / ranks + 1_000_000, "the model has 82 million: {sharded}");
    for (prompt, _) in REFERENCE {
        write!(input, "\u{feff}{prompt}\r\n\r\n").unwrap();
        job.wait_for_line(prompt);
    }
    drop(input);
    let expected = REFERENCE.map(|(prompt, rest)| format!("{prompt}{rest}\n")).concat();
    assert_eq!(job.finish().assert_success().stdout, expected);
}

fn self_spawned(ranks: usize) {
    check(launcher(need!(program())).args(["-n", &ranks.to_string()]), ranks);
}

fn under_torchrun(ranks: usize) {
    check(need!(torchrun(ranks, &["--standalone"])).arg(need!(program())), ranks);
}

#[test]
fn self_spawned_ranks_give_the_reference_text() {
    [1, 4].into_iter().for_each(self_spawned);
}

#[test]
fn torchruns_ranks_give_the_reference_text() {
    under_torchrun(2);
}

#[test]
#[ignore = "--full"]
fn other_numbers_of_ranks_give_it_too() {
    [2, 5].into_iter().for_each(self_spawned);
    [1, 4].into_iter().for_each(under_torchrun);
}
