//! Environments that real launchers gave to a process, or would by their documentation or source. Each
//! has its right answer in a comment.

use std::fs;
use std::path::{Path, PathBuf};

use dist_env::{Contract, Detection, Launcher, Meeting, Settings, Vars, is_rank_variable};
use tempfile::NamedTempFile;

/// The launcher that runs inside is not the one that comes first, so these need `DIST_LAUNCHER`.
const REVERSE_NESTINGS: [(&str, &str); 2] =
    [("hydra4-in-torchrun", "hydra"), ("srun-in-openmpi4", "slurm")];

pub struct Capture {
    pub vars: Vars,
    answer: String,
    /// How the description of its meeting begins.
    meets: String,
    _host_file: NamedTempFile,
}

fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/contracts/captures")
}

pub fn names() -> Vec<String> {
    let paths = fs::read_dir(folder()).unwrap().map(|entry| entry.unwrap().path());
    let mut names: Vec<_> =
        paths.map(|path| path.file_stem().unwrap().to_str().unwrap().to_owned()).collect();
    names.sort();
    assert!(names.len() >= 28);
    names
}

pub fn load(name: &str) -> Capture {
    let text = fs::read_to_string(folder().join(name).with_extension("env")).unwrap();
    let comment = |label| text.lines().find_map(|line| line.strip_prefix(label));
    let assignments = text.lines().filter(|line| !line.starts_with('#'));
    let assignments = assignments.filter_map(|line| line.split_once('='));
    let mut vars: Vars =
        assignments.map(|(name, value)| (name, value.replace(r"\n", "\n"))).collect();
    let host_file = NamedTempFile::new().unwrap();
    if let Some(hosts) = comment("# hostfile: ") {
        fs::write(&host_file, hosts).unwrap();
        vars.set("MLX_HOSTFILE", host_file.path());
    }
    let (answer, meets) =
        (comment("# answer: ").unwrap().into(), comment("# meets: ").unwrap_or("").into());
    Capture { vars, answer, meets, _host_file: host_file }
}

fn answer(contract: Option<&Contract>) -> String {
    let Some(contract) = contract else { return "not a rank".into() };
    let Contract { launcher, rank, world, local_rank, local_world, size_source, .. } = contract;
    let known = |number: &Option<usize>| number.map_or("-".into(), |number| number.to_string());
    // Every capture with no size has a world of 3, which only the launcher's service would tell.
    assert_eq!(world.is_none(), size_source.is_some());
    format!(
        "launcher={launcher} rank={rank} world={} local_rank={} local_world={}",
        world.unwrap_or(3),
        known(local_rank),
        known(local_world)
    )
}

#[test]
fn every_capture_gives_its_answer_without_a_warning() {
    for name in names() {
        let mut capture = load(&name);
        if let Some((_, launcher)) = REVERSE_NESTINGS.iter().find(|(nested, _)| *nested == name) {
            capture.vars.set("DIST_LAUNCHER", launcher);
        }
        let contract = Contract::detect(&capture.vars).unwrap();
        assert_eq!(answer(contract.as_ref()), capture.answer, "{name}");
        if let Some(contract) = contract {
            let has_no_size = name.contains("pmi-port") || contract.launcher == Launcher::Pmix;
            assert_eq!(contract.world.is_none(), has_no_size, "{name}");
            assert!(
                contract.meeting.to_string().starts_with(&capture.meets),
                "{name}: {contract:?}"
            );
            assert_eq!(contract.warnings, [], "{name}");
        }
    }
}

#[test]
fn reverse_nestings_warn_until_a_launcher_is_chosen() {
    for (name, inner) in REVERSE_NESTINGS {
        let mut vars = load(name).vars;
        let outer = Contract::detect(&vars).unwrap().unwrap();
        let [warning] = &outer.warnings[..] else { panic!("{name}: {outer:?}") };
        assert!(warning.to_string().contains(&format!("DIST_LAUNCHER={inner} ")), "{warning}");

        let kept =
            Contract::detect(vars.set("DIST_LAUNCHER", outer.launcher.name())).unwrap().unwrap();
        assert_eq!((kept.world, kept.warnings), (Some(1), vec![]));
    }
}

#[test]
fn each_launcher_meets_in_its_own_way() {
    let cases = [
        ("torchrun-static", "torchrun's store at 127.0.0.1:42010"),
        ("torchrun-no-agent-store", "tcp://localhost:57057, served by rank 0"),
        ("mlx-ring", "tcp://127.0.0.1:42020, served by rank 0"),
        ("mlx-nccl", "tcp://127.0.0.1:42030, served by rank 0"),
        ("hydra5", "PMI on descriptor 11"),
        ("hydra4-pmi-port-in-srun-pmi2", "PMI at node0:39021"),
        ("openmpi4", "PMIx"),
        ("srun-pmi2", "PMI on descriptor 12"),
        ("srun-pmix", "PMIx"),
        (
            "srun-three-nodes-uneven",
            "a store on node0, at the first free port of [42601, 42602, 42603, 42604]",
        ),
    ];
    for (name, meeting) in cases {
        let capture = load(name);
        assert_eq!(Contract::detect(&capture.vars).unwrap().unwrap().meeting.to_string(), meeting);
    }

    let Meeting::Pmix { library_dirs, .. } =
        Contract::detect(&load("openmpi5").vars).unwrap().unwrap().meeting
    else {
        panic!("Open MPI 5 offers PMIx");
    };
    assert_eq!(library_dirs[0], Path::new("/tmp/job/ompi5/lib/openmpi"));
}

#[test]
fn a_steps_tasks_agree_on_ports_and_on_one_server() {
    let meeting = |step: &str, task: &str| {
        let mut vars = load("srun-none").vars;
        vars.set("SLURM_STEP_ID", step).set("SLURM_PROCID", task).set("SLURM_LOCALID", task);
        match Contract::detect(&vars).unwrap().unwrap().meeting {
            Meeting::Derived { host, ports, serve, .. } => (host, ports, serve),
            other => panic!("{other}"),
        }
    };
    let (host, ports, serve) = meeting("0", "0");
    assert_eq!((host.as_str(), ports.len(), serve), ("localhost", 8, true));
    assert_eq!(meeting("0", "2"), (host, ports.clone(), false));
    assert_ne!(meeting("1", "0").1[0], ports[0]);
}

#[test]
fn pmi_is_not_used_once_it_is_off_or_there_is_a_rendezvous() {
    for name in ["srun-pmi2", "srun-pmix", "openmpi4", "hydra4"] {
        let mut vars = load(name).vars;
        match Contract::detect(vars.set("DIST_PMI", "off")) {
            Err(error) => assert_eq!((name, error.variable()), ("hydra4", "DIST_RENDEZVOUS")),
            Ok(contract) => assert!(matches!(contract.unwrap().meeting, Meeting::Derived { .. })),
        }
        let contract = Contract::detect(vars.set("DIST_RENDEZVOUS", "/shared")).unwrap().unwrap();
        assert_eq!(contract.meeting.to_string(), "file:///shared");
    }
}

#[test]
fn our_own_variables_win_over_every_launcher() {
    for name in names() {
        let mut capture = load(&name);
        capture
            .vars
            .set("DIST_RANK", "6")
            .set("DIST_WORLD", "7")
            .set("DIST_RENDEZVOUS", "store://host:1");
        let contract = Contract::detect(&capture.vars).unwrap().unwrap();
        assert_eq!((contract.launcher, contract.rank), (Launcher::Distworld, 6), "{name}");
        assert_eq!(Contract::detect(capture.vars.set("DIST_LAUNCHER", "None")), Ok(None));
    }
}

#[test]
fn removing_the_rank_variables_leaves_no_rank() {
    for name in names() {
        let capture = load(&name);
        let launcher = Contract::detect(&capture.vars).unwrap().map(|contract| contract.launcher);
        let kept: Vars = capture.vars.iter().filter(|(name, _)| !is_rank_variable(name)).collect();
        if !launcher.is_some_and(Launcher::starts_nodes) {
            assert_eq!(Contract::detect(&kept), Ok(None), "{name}");
        }
    }
    assert!(
        !["DIST_KEY", "SLURM_JOB_ID", "CUDA_VISIBLE_DEVICES", "SM_HOST_COUNT", ""]
            .iter()
            .any(is_rank_variable)
    );
}

#[test]
fn losing_any_one_variable_never_makes_a_silent_world_of_one() {
    for name in names() {
        let capture = load(&name);
        let whole = Contract::detect(&capture.vars).unwrap();
        if whole.is_none_or(|contract| contract.world == Some(1)) {
            continue;
        }
        for (lost, _) in capture.vars.iter() {
            let mut vars = capture.vars.clone();
            let outcome = Detection::run(vars.remove(lost.to_str().unwrap()), &Settings::default());
            let alone = outcome.is_ok_and(|found| {
                found.sign.is_none() && found.contract.is_none_or(|found| found.world == Some(1))
            });
            assert!(!alone, "{name} without {lost:?}");
        }
    }
}
