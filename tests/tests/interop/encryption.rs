//! `DIST_ENCRYPT` under other launchers, and all that a whole job writes to its TCP sockets.

use std::collections::HashSet;

use dist_tests::joining::{HostFile, assert_sums, free_port};
use dist_tests::{Process, command, distworld_path, finish_all, rank, rank_path, run};

use crate::launchers::mpi::{hydra, open_mpi};
use crate::launchers::torchrun::torchrun;
use crate::peers::{need, peer, system_path};

const KEY: (&str, &str) = ("DIST_KEY", "correct-horse-battery-staple");
const ON: [(&str, &str); 2] = [("DIST_ENCRYPT", "on"), ("DIST_BACKEND", "tcp")];

#[test]
fn supervisors_ranks_and_children_write_nothing_plain_but_the_stores_handshake() {
    let (strace, folder) = (need!(system_path("strace")), tempfile::tempdir().unwrap());
    for setting in ["off", "on"] {
        let store = format!("127.0.0.1:{}", free_port());
        let nodes = ["0", "1"].map(|node| {
            let mut traced = command(&strace);
            traced.args([
                "-ff",
                "-yy",
                "-xx",
                "-s1000000",
                "-etrace=write,writev,sendto,sendmsg",
                "-o",
            ]);
            traced.arg(folder.path().join(format!("{setting}{node}"))).arg(distworld_path());
            traced.args([
                "run",
                "-n",
                "2",
                "--nodes",
                "2",
                "--node-rank",
                node,
                "--store",
                &store,
                "--",
            ]);
            traced.arg(rank_path()).args(["spawn", "2"]);
            Process::spawn(traced.envs([KEY, ON[1], ("DIST_ENCRYPT", setting)]))
        });
        finish_all(nodes).iter().for_each(|node| _ = node.assert_success());

        let traces = std::fs::read_dir(&folder).unwrap().flatten();
        let traces = traces.filter(|file| file.file_name().to_string_lossy().starts_with(setting));
        let traces: String =
            traces.map(|file| std::fs::read_to_string(file.path()).unwrap()).collect();
        // Every plain protocol here has lengths and counts that are mostly zeros, which random bytes are not.
        let (mut sockets, mut plain) = (HashSet::new(), HashSet::new());
        for (socket, rest) in
            traces.lines().filter_map(|line| line.split_once("<TCP")?.1.split_once("]>"))
        {
            sockets.insert(socket);
            let is_access_handshake =
                ["34", "57", "109", "40"].iter().any(|len| rest.ends_with(&format!(" = {len}")));
            if rest.contains(&r"\x00".repeat(if setting == "on" { 5 } else { 3 }))
                && !is_access_handshake
            {
                plain.insert(socket);
            }
        }
        assert!(sockets.len() > 30, "only {} sockets were traced", sockets.len());
        match setting {
            "on" => assert_eq!(plain, HashSet::new()),
            _ => assert!(plain.len() > sockets.len() / 2, "{plain:?} of {sockets:?}"),
        }
    }
}

#[test]
fn another_launchers_ranks_need_a_key_whatever_secret_it_carries() {
    let launchers = || [hydra(5, &[]), open_mpi(5), torchrun(3, &["--standalone"])];
    for (keyed, keyless) in launchers().into_iter().zip(launchers()) {
        let job = run(need!(keyed).arg(rank_path()).arg("join-twice").envs(ON).envs([KEY]));
        assert_sums(&job.assert_success().stdout, 3, 2);
        let job = run(need!(keyless).arg(rank_path()).arg("join-sum").envs(ON));
        job.assert_failure().assert_stderr("no secret that has stayed off the network");
    }
}

#[test]
fn ranks_under_pmi_that_disagree_say_so() {
    let script = r#"[ "$PMI_RANK" = 2 ] && export DIST_ENCRYPT=off; exec "$0" join-sum"#;
    let mut mpiexec = need!(hydra(5, &[]));
    mpiexec
        .args(["sh", "-c", script])
        .arg(rank_path())
        .envs(ON)
        .envs([KEY, ("DIST_INIT_TIMEOUT", "5")]);
    run(&mut mpiexec).assert_failure().assert_stderr("encrypts, but this process does not");
}

#[test]
fn a_ring_refuses_real_mlx_which_gets_no_result() {
    let script = "import mlx.core as mx; mx.distributed.init(strict=True, backend='ring'); \
                  print(mx.distributed.all_sum(mx.ones(1)))";
    let hosts = HostFile::new(2, 1);
    let mlx =
        Process::spawn(need!(peer("mlx", "python")).args(["-uc", script]).envs(hosts.vars(1)));
    let mut ours = rank("join-sum");
    ours.envs(hosts.vars(0)).envs([
        KEY,
        ON[0],
        ("DIST_BACKEND", "mlx-ring"),
        ("DIST_INIT_TIMEOUT", "10"),
    ]);
    run(&mut ours)
        .assert_code(1)
        .assert_stderr("rank 1")
        .assert_stderr("MLX itself cannot prove a key");
    mlx.signal(dist_tests::Signal::KILL);
    let mlx = mlx.finish();
    assert!(mlx.stdout.is_empty() && mlx.stderr.contains("[ring]"), "{mlx}");
}
