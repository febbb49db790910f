//! Variables as people set them by hand: incomplete, contradictory, or just untidy.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use dist_env::{
    Backend, Contract, Detection, Error, Key, Launcher, LogLevel, Rendezvous, Settings, Vars,
    device_for, var,
};

use crate::assert_invalid;

const MASTER: &str = "MASTER_ADDR=host MASTER_PORT=29500";
const STEP: &str = "SLURM_JOB_ID=9 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=1 \
    SLURM_LOCALID=1 SLURM_NODEID=0 SLURM_GTIDS=0,1,2,3 SLURM_STEP_TASKS_PER_NODE=4 SLURM_STEP_NODELIST=n0";

/// `NAME=value` words, of which later ones win. `@master` and `@step` stand for whole groups.
fn vars(words: &str) -> Vars {
    let words = words.replace("@master", MASTER).replace("@step", STEP);
    words.split_whitespace().map(|word| word.split_once('=').unwrap()).collect()
}

#[test]
fn an_incomplete_contract_is_an_error_that_names_the_missing_variable() {
    let cases = [
        ("RANK=1", "WORLD_SIZE", Some(("RANK", "1"))),
        ("RANK=0 WORLD_SIZE=", "WORLD_SIZE", None),
        ("WORLD_SIZE=4 @master", "RANK", Some(("WORLD_SIZE", "4"))),
        ("LOCAL_RANK=2", "RANK", Some(("LOCAL_RANK", "2"))),
        ("RANK=1 WORLD_SIZE=2", "MASTER_ADDR", None),
        ("RANK=1 WORLD_SIZE=2 MASTER_ADDR=host", "MASTER_PORT", None),
        ("DIST_WORLD=2", "DIST_RANK", None),
        ("DIST_RANK=0 @step", "DIST_WORLD", None),
        ("DIST_RANK=0 DIST_WORLD=2", "DIST_RENDEZVOUS", None),
        ("OMPI_COMM_WORLD_RANK=0", "OMPI_COMM_WORLD_SIZE", None),
        ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2", "PMIX_NAMESPACE", None),
        ("PMI_RANK=0 PMI_SIZE=2", "PMI_FD", None),
        ("PMI_PORT=host:1", "PMI_ID", None),
        ("PMI_RANK=1 SLURM_PROCID=0 SLURM_JOB_ID=7", "PMI_SIZE", None),
        ("FLUX_TASK_RANK=0 FLUX_JOB_SIZE=2 FLUX_JOB_ID=f1", "PMIX_NAMESPACE", None),
        ("JOB_COMPLETION_INDEX=0 DIST_WORLD=2", "DIST_RENDEZVOUS", Some(("DIST_WORLD", "2"))),
        ("LWS_WORKER_INDEX=0 LWS_GROUP_SIZE=2", "LWS_LEADER_ADDRESS", None),
        ("PET_NODE_RANK=0 PET_NNODES=2:2 PET_MASTER_ADDR=host", "PET_MASTER_PORT", None),
        ("MLX_RANK=0", "MLX_HOSTFILE", None),
        ("SLURM_PROCID=2 SLURM_NTASKS=4", "SLURM_STEP_ID", None),
        ("@step WORLD_SIZE=8", "RANK", Some(("WORLD_SIZE", "8"))),
        ("@step DIST_LAUNCHER=hydra", "PMI_RANK", Some(("DIST_LAUNCHER", "hydra"))),
    ];
    for (words, missing, cause) in cases {
        let error = Contract::detect(&vars(words)).expect_err(words);
        let Error::Missing { name, because, value, .. } = &error else {
            panic!("{words}: {error}")
        };
        assert_eq!(*name, missing, "{words}");
        assert!(cause.is_none_or(|cause| cause == (because, value)), "{words}: {error}");
        let text = error.to_string();
        assert!([*name, because, value].iter().all(|part| text.contains(part)), "{words}: {text}");
    }
}

#[test]
fn a_faulty_contract_is_an_error_that_names_the_variable_and_its_value() {
    let cases = [
        ("RANK=2 WORLD_SIZE=2 @master", r#"RANK="2": a rank must be below WORLD_SIZE=2"#),
        ("RANK=-1 WORLD_SIZE=2 @master", r#"RANK="-1": expected a whole number"#),
        ("RANK=0 WORLD_SIZE=0 @master", r#"WORLD_SIZE="0""#),
        ("RANK=0 WORLD_SIZE=99999999999999999999999", "too large"),
        ("RANK=0 WORLD_SIZE=2 @master MASTER_PORT=65536", r#"MASTER_PORT="65536""#),
        ("RANK=0 WORLD_SIZE=2 @master MASTER_ADDR=tcp://host", r#"MASTER_ADDR="tcp://host""#),
        ("RANK=0 WORLD_SIZE=4 @master LOCAL_RANK=2 LOCAL_WORLD_SIZE=2", r#"LOCAL_RANK="2""#),
        ("RANK=0 WORLD_SIZE=2 @master LOCAL_WORLD_SIZE=3", r#"LOCAL_WORLD_SIZE="3""#),
        ("RANK=0 WORLD_SIZE=2 @master LOCAL_RANK=2", r#"LOCAL_RANK="2": a local rank must be"#),
        ("PMI_PORT=host:1 PMI_ID=0 MPI_LOCALRANKID=1048576", r#"MPI_LOCALRANKID="1048576""#),
        ("@step SLURM_GTIDS= SLURM_STEP_TASKS_PER_NODE= SLURM_LOCALID=4", r#"SLURM_LOCALID="4""#),
        ("PMI_PORT=host:1 PMI_ID=0 DIST_PMI=off", "without it"),
        ("MLX_RANK=0 MLX_HOSTFILE=/no/such/file", r#"MLX_HOSTFILE="/no/such/file": cannot read"#),
        ("MLX_RANK=0 MLX_HOSTFILE=/dev/zero", "over 16 MiB"),
        ("@step SLURM_GTIDS=0,1", r#"SLURM_GTIDS="0,1""#),
        ("@step SLURM_NODEID=1", r#"SLURM_NODEID="1""#),
        ("@step SLURM_STEP_NODELIST=n[0-999999999]", "expands to more than"),
        ("PMIX_RANK=0 PMIX_NAMESPACE=job DIST_PMI=off", "only PMIx knows the world's size"),
        ("PMIX_RANK=x PMIX_NAMESPACE=job", r#"PMIX_RANK="x""#),
        ("PET_NODE_RANK=0 PET_NNODES=two", r#"PET_NNODES="two""#),
        ("PET_NODE_RANK=0 PET_NNODES=1:x", "LEAST:MOST"),
        ("PET_NNODES=two", r#"PET_NNODES="two""#),
        ("SM_CURRENT_HOST_RANK=2 SM_HOST_COUNT=2", "must be below SM_HOST_COUNT=2"),
        ("JOB_COMPLETION_INDEX=3 DIST_WORLD=1", "must be below DIST_WORLD=1"),
        ("SKYPILOT_NODE_RANK=0 SKYPILOT_NODE_IPS=a,b", r#"SKYPILOT_NODE_IPS="a,b""#),
        ("DIST_LAUNCHER=pbs", r#"DIST_LAUNCHER="pbs": expected one of distworld, torchrun"#),
        ("DIST_BACKEND=gloo", r#"DIST_BACKEND="gloo": expected any, shm"#),
        ("DIST_INIT_TIMEOUT=0", "above zero"),
        ("DIST_PEER_TIMEOUT=-5", "above zero"),
        ("DIST_OP_TIMEOUT=inf", "at most a year"),
        ("DIST_INIT_TIMEOUT=1,5", "expected seconds"),
        ("DIST_INIT_TIMEOUT=1m30", "expected seconds"),
        ("DIST_INIT_TIMEOUT=18446744073709551615s1000000000ns", "at most a year"),
        ("DIST_INIT_TIMEOUT=30500568904943w25215s500ms500ms", "at most a year"),
        ("DIST_LOG=loud", r#"DIST_LOG="loud": expected off, error"#),
        ("DIST_SEED=abc", r#"DIST_SEED="abc""#),
        ("DIST_KEY=", "empty"),
        ("DIST_JOB_ID=", "empty"),
        ("DIST_JOB_ID=.", r#"DIST_JOB_ID=".""#),
        ("DIST_JOB_ID=..", r#"DIST_JOB_ID="..""#),
        ("DIST_JOB_ID=../home", "separator"),
        ("DIST_JOB_ID=a\\b", "separator"),
        ("DIST_RENDEZVOUS=file://relative", "absolute"),
        ("DIST_RENDEZVOUS=tcp://host", "HOST:PORT"),
        ("DIST_RENDEZVOUS=tcp://::1:80", "in brackets"),
        ("DIST_RENDEZVOUS=etcd://host:1", "expected tcp://"),
    ];
    for (words, message) in cases {
        assert_invalid(&Contract::detect(&vars(words)).expect_err(words), message);
    }
    let binary = Vars::from_iter([("RANK", OsStr::from_bytes(b"\xff"))]);
    assert_invalid(&Contract::detect(&binary).unwrap_err(), "UTF-8");
}

#[test]
fn what_job_scripts_export_does_not_confuse_detection() {
    let cases = [
        ("", None),
        ("@master", None),
        ("RANK= WORLD_SIZE= LOCAL_RANK=-1", None),
        ("RANK=0 WORLD_SIZE=1", Some(Launcher::Torchrun)),
        ("RANK=0 WORLD_SIZE=1 LOCAL_RANK=3", Some(Launcher::Torchrun)),
        ("RANK=0 WORLD_SIZE=2 DIST_RENDEZVOUS=/shared", Some(Launcher::Torchrun)),
        ("@step @master WORLD_SIZE=4 LOCAL_RANK=1", Some(Launcher::Slurm)),
        ("@step @master WORLD_SIZE=4 RANK=1", Some(Launcher::Torchrun)),
        ("@step RANK=1 DIST_LAUNCHER=SLURM", Some(Launcher::Slurm)),
        ("RANK=0 WORLD_SIZE=2 @master SLURM_PROCID=junk", Some(Launcher::Torchrun)),
        // Cray's plugin for Slurm sets these, and offers no PMI-1.
        ("@step PMI_RANK=1 PMI_SIZE=4 PALS_RANKID=1", Some(Launcher::Slurm)),
        ("@step PMI_RANK=3 PMI_SIZE=4 PMI_FD=9", Some(Launcher::Hydra)),
        ("@step PMI_RANK=1 PMI_SIZE=4 PMI_FD=9 FLUX_TASK_RANK=1", Some(Launcher::Hydra)),
        // prterun's daemons are tasks of a step.
        ("@step PMIX_RANK=1 PMIX_NAMESPACE=prterun-n0-1@1", Some(Launcher::Pmix)),
        ("PMI_RANK=1 PMIX_RANK=1 PMIX_NAMESPACE=pals", Some(Launcher::Pmix)),
        (
            "MV2_COMM_WORLD_RANK=1 MV2_COMM_WORLD_SIZE=2 DIST_RENDEZVOUS=/shared",
            Some(Launcher::Mvapich),
        ),
        ("RANK=0 WORLD_SIZE=4 @master PET_NODE_RANK=0 PET_NNODES=1", Some(Launcher::Torchrun)),
        ("RANK=1 WORLD_SIZE=2 @master PET_NODE_RANK=1 PET_NNODES=2", Some(Launcher::Torchrun)),
        (
            "RANK=0 LOCAL_RANK=0 WORLD_SIZE=4 @master PET_NODE_RANK=0 PET_NNODES=1:2",
            Some(Launcher::Torchrun),
        ),
    ];
    for (words, launcher) in cases {
        let contract = Contract::detect(&vars(words)).expect(words);
        assert_eq!(contract.map(|found| found.launcher), launcher, "{words}");
    }
}

#[test]
fn a_process_that_seems_to_have_peers_is_never_alone_in_silence() {
    let (error, warning, nothing) = (Some(true), Some(false), None);
    for (words, is_certain) in [
        ("PET_NNODES=2", error),
        ("PET_NNODES=1:4 PET_NODE_RANK=0", error),
        ("LWS_WORKER_INDEX=1", error),
        ("FLUX_JOB_SIZE=4", error),
        ("PALS_RANKID=1", error),
        (r#"SM_HOSTS=["algo-1","algo-2"]"#, error),
        ("JOB_COMPLETION_INDEX=0", warning),
        ("JOB_COMPLETION_INDEX=1 @master", warning),
        ("LSF_PM_TASKID=2", warning),
        ("PBS_NODENUM=1", warning),
        ("WORLD_SIZE=4 RANK=0 @master PET_NNODES=1 PET_NODE_RANK=0 PET_NPROC_PER_NODE=4", warning),
        ("DIST_RENDEZVOUS=host:1", warning),
        ("PET_NNODES=2 DIST_LAUNCHER=none", nothing),
        ("PET_NNODES=1 PET_NODE_RANK=0 JOB_COMPLETION_INDEX=0", nothing),
        ("JOB_COMPLETION_INDEX=0 DIST_WORLD=1 DIST_RENDEZVOUS=host:1", nothing),
        ("SKYPILOT_NODE_RANK=0 SKYPILOT_NODE_IPS=10.0.0.1", nothing),
        (r#"SM_HOSTS=["algo-1"]"#, nothing),
        ("PBS_NODENUM=0 SLURM_JOB_ID=1 SLURM_PROCID=0 SLURM_NTASKS=8", nothing),
    ] {
        let vars = vars(words);
        let Detection { contract, sign, .. } = Detection::run(&vars, &Settings::default()).unwrap();
        assert_eq!(
            (contract, sign.as_ref().map(|sign| sign.is_certain)),
            (None, is_certain),
            "{words}"
        );
        assert_eq!(Contract::detect(&vars).is_err(), is_certain == error, "{words}");
        for part in
            [words.split('=').next().unwrap(), "DIST_RANK", "DIST_WORLD", "DIST_LAUNCHER=none"]
        {
            sign.iter().for_each(|sign| assert_invalid(&sign.error, part));
        }
    }
    let error = Contract::detect(&vars("PMI_RANK=1 PMI_SIZE=2")).unwrap_err();
    assert!(error.to_string().contains("DIST_RENDEZVOUS"), "{error}");
}

#[test]
fn spaces_and_line_ends_around_values_change_nothing() {
    let clean =
        vars("RANK=1 WORLD_SIZE=2 @master DIST_KEY=k DIST_JOB_ID=j DIST_SEED=7 DIST_BACKEND=shm");
    let pad =
        |(name, value): (&OsStr, &OsStr)| (name.to_owned(), format!(" {}\r\n", value.display()));
    let padded: Vars = clean.iter().map(pad).collect();
    assert_eq!(Contract::detect(&padded).unwrap(), Contract::detect(&clean).unwrap());
    assert_eq!(Settings::from_vars(&padded).unwrap(), Settings::from_vars(&clean).unwrap());
}

#[test]
fn settings_parse_and_override_the_configuration() {
    for (text, millis) in [
        ("30", 30_000),
        ("0.5", 500),
        ("500ms", 500),
        ("2M", 120_000),
        ("1m 30s", 90_000),
        ("1 min 0.5 s", 60_500),
    ] {
        assert_eq!(dist_env::parse_timeout(text), Ok(Duration::from_millis(millis)), "{text}");
    }
    for (text, backend) in
        [("RING", Backend::Tcp), ("jaccl", Backend::Rdma), ("mlx-ring", Backend::MlxRing)]
    {
        assert_eq!(text.parse(), Ok(backend));
    }
    assert_eq!(" Warning".parse::<LogLevel>().unwrap().to_string(), "warn");
    for (text, canonical) in [
        ("TCP://[::1]:80/", "tcp://[::1]:80"),
        ("host:80", "tcp://host:80"),
        ("store://10.0.0.1:80", "store://10.0.0.1:80"),
        ("/my jobs", "file:///my jobs"),
    ] {
        assert_eq!(text.parse::<Rendezvous>().unwrap().to_string(), canonical);
    }

    let configured = Settings::from_vars(&vars("DIST_SEED=1 DIST_JOB_ID=configured")).unwrap();
    let environment = vars("@step DIST_SEED=2");
    let merged = Settings::from_vars(&environment).unwrap().or(configured);
    let contract = Contract::detect_with(&environment, &merged).unwrap().unwrap();
    assert_eq!((contract.seed, contract.job_id.unwrap().as_str()), (Some(2), "configured"));
}

#[test]
fn only_the_timeout_of_an_operation_may_be_none() {
    let op_timeout = |words| Settings::from_vars(&vars(words)).unwrap().op_timeout;
    assert_eq!(op_timeout("DIST_OP_TIMEOUT=None"), None);
    assert_eq!(op_timeout("DIST_OP_TIMEOUT=5"), Some(Duration::from_secs(5)));
    assert!(Settings::from_vars(&vars("DIST_PEER_TIMEOUT=none")).is_err());
}

#[test]
fn a_key_from_a_file_equals_the_same_one_in_the_variable() {
    let settings = Settings::from_vars(&Vars::from_iter([(var::KEY, "two words\r\n")])).unwrap();
    assert_eq!(settings.key, Some(Key::new("two words\r\n")));
    assert_eq!(settings.key.unwrap().as_bytes(), b"two words");
}

#[test]
fn a_launchers_job_name_is_made_safe() {
    let contract = Contract::detect(&vars("RANK=0 WORLD_SIZE=1 TORCHELASTIC_RUN_ID=../x")).unwrap();
    assert_eq!(contract.unwrap().job_id.unwrap().as_str(), ".._x");
}

#[test]
fn the_key_is_never_shown() {
    let vars = vars("DIST_KEY=hunter2");
    let settings = Settings::from_vars(&vars).unwrap();
    assert_eq!(settings.key.as_ref().unwrap().as_bytes(), b"hunter2");
    assert!(!format!("{vars:?} {settings:?} {}", vars.display_value(var::KEY)).contains("hunter2"));
    // A derived `Debug` would show it as numbers.
    assert!(format!("{settings:?}").contains("Key(<hidden>)"));
}

#[test]
fn the_device_follows_the_local_rank_and_what_is_visible() {
    let cases = [
        ("", Some(5), Some(5)),
        ("", None, None),
        ("CUDA_VISIBLE_DEVICES=5", Some(5), Some(0)),
        ("CUDA_VISIBLE_DEVICES=GPU-8f6c", None, Some(0)),
        ("CUDA_VISIBLE_DEVICES=4,5,6,7", Some(2), Some(2)),
        ("CUDA_VISIBLE_DEVICES=4,5", Some(3), Some(1)),
        ("CUDA_VISIBLE_DEVICES=0,1,-1,2", Some(2), Some(0)),
        ("CUDA_VISIBLE_DEVICES=", Some(0), None),
        ("CUDA_VISIBLE_DEVICES=NoDevFiles", Some(0), None),
        ("CUDA_VISIBLE_DEVICES=0,1,2,3 DIST_DEVICE=3", Some(0), Some(3)),
        ("CUDA_VISIBLE_DEVICES=3 DIST_DEVICE=3 DIST_SUPERVISOR_FD=5:1", Some(3), Some(0)),
    ];
    for (words, local_rank, device) in cases {
        assert_eq!(device_for(local_rank, &vars(words)), Ok(device), "{words}");
    }
    let device = |words| Contract::detect(&vars(words)).unwrap().unwrap().device;
    assert_eq!(device("RANK=9 WORLD_SIZE=16 LOCAL_RANK=1 @master"), Some(1));
    assert_eq!(device("RANK=9 WORLD_SIZE=16 @master"), None);
    assert_eq!(device("@step CUDA_VISIBLE_DEVICES=1"), Some(0));
}

#[test]
fn the_addresses_for_growing_are_read_as_scripts_write_them() {
    let read = |name, text| Settings::from_vars(&Vars::from_iter([(name, text)]));
    for (text, address) in [
        (" 29600\r\n", "0.0.0.0:29600"),
        (":29600", "0.0.0.0:29600"),
        ("node0:29600", "node0:29600"),
        ("[::1]:29600", "[::1]:29600"),
    ] {
        assert_eq!(read(var::LISTEN, text).unwrap().listen.unwrap().to_string(), address);
    }
    for text in ["a:1,[::1]:2", " a:1 , [::1]:2, ", "a:1\r\n[::1]:2\r\n"] {
        let listeners = read(var::JOIN, text).unwrap().join.unwrap();
        assert_eq!(Vec::from_iter(listeners.iter().map(ToString::to_string)), ["a:1", "[::1]:2"]);
    }
    for text in ["node0", "0", "65536", "a:1,b:2"] {
        assert_eq!(read(var::LISTEN, text).unwrap_err().variable(), var::LISTEN, "{text}");
    }
    for text in ["node0", "29600", ",", "a:1 b:2"] {
        assert_eq!(read(var::JOIN, text).unwrap_err().variable(), var::JOIN, "{text}");
    }
}
