//! Scenarios of worlds that spawn others.

use std::process::Command;
use std::time::Duration;

use dist_tests::errors::{self, Failure, kind};
use distworld::{ANY_SOURCE, ANY_TAG, InterComm, Op, Root, Transport, bf16};

use crate::{Outcome, Scenario};

pub const SCENARIOS: &[Scenario] = &[
    ("spawn", parent),
    ("spawn-child", child),
    ("spawn-bad", bad_children),
    ("spawn-commands", several_commands),
    ("spawn-churn", churn),
    ("spawn-guard", guard),
    ("spawn-loss", loss),
    ("spawn-orphan", orphan),
];

fn this_program(args: &[&str]) -> Command {
    let mut command = Command::new(std::env::current_exe().expect("this program has a path"));
    command.args(args);
    command
}

/// `spawn CHILDREN [split|nested]`: spawns from the last rank, and tries everything on the result.
fn parent(args: &[String]) -> Outcome {
    let world = distworld::init()?;
    let how = args.get(1).map_or("", String::as_str);
    let parents = match how {
        "split" => world.split(Some(world.rank() % 2), 0)?.ok_or("no colour")?,
        _ => world.clone(),
    };
    let root = parents.size() - 1;
    let children = parents.spawn(root, this_program(&["spawn-child", how]), args[0].parse()?)?;
    assert_eq!((children.rank(), children.size()), (parents.rank(), parents.size()));
    let transport = children.transport();
    exercise(&children, true)?;
    assert_eq!(children.children().is_some(), parents.rank() == root);
    let statuses = children.children().map(|children| children.wait()).unwrap_or_default();
    assert!(statuses.iter().all(|status| status.success()), "{statuses:?}");
    world.barrier()?;
    println!("parent of {} over {transport}", children.remote_size());
    Ok(())
}

fn child(args: &[String]) -> Outcome {
    let world = distworld::init()?;
    let parents = world.parent().ok_or("no parent")?;
    assert_eq!((parents.rank(), parents.size()), (world.rank(), world.size()));
    assert_eq!(world.transport() == Transport::None, world.size() == 1);
    for name in [
        "RANK",
        "PMI_FD",
        "PMI_RANK",
        "PMIX_RANK",
        "OMPI_COMM_WORLD_RANK",
        "SLURM_PROCID",
        "MLX_RANK",
    ] {
        assert!(std::env::var_os(name).is_none(), "{name} reached a child");
    }
    if args[0] == "nested" {
        exercise(&world.spawn(0, this_program(&["spawn-child", ""]), 2)?, true)?;
    }
    exercise(&parents, false)?;
    assert!(world.parent().is_none());
    Ok(world.barrier()?)
}

/// Every call of an intercommunicator, down to disconnecting.
fn exercise(other: &InterComm, is_parent: bool) -> Outcome {
    let (rank, local, remote) = (other.rank(), other.size(), other.remote_size());
    let (ours, theirs) = if is_parent { (100, 200) } else { (200, 100) };
    other.barrier()?;

    (0..remote).try_for_each(|dest| other.send(&[ours + rank, dest], dest, rank as u32))?;
    for _ in 0..remote {
        let source = other.probe(ANY_SOURCE, ANY_TAG)?.source;
        let (message, status) = other.recv_vec::<usize>(source, ANY_TAG)?;
        assert_eq!(
            (message, status.source, status.tag),
            (vec![theirs + source, rank], source, source as u32)
        );
    }
    Failure::of(&other.send(&[0u8], remote, 0).unwrap_err())
        .assert(&kind("InvalidArgument").mentioning(format!("remote rank {remote}")));

    for (do_parents_send, len) in [(true, 3), (false, 600_000), (true, 0)] {
        let sent: Vec<u64> = (0..len).collect();
        if do_parents_send != is_parent {
            let mut data = vec![0; sent.len()];
            other.broadcast(&mut data, Root::Remote(remote - 1))?;
            assert!(data == sent);
        } else {
            let mut data = if rank == local - 1 { sent } else { vec![7] };
            other.broadcast(&mut data, Root::Local(local - 1))?;
            assert!(rank == local - 1 || data == [7]);
        }
    }

    for len in [0, 5, 600_000] {
        let mut data: Vec<_> = (0..len).map(|index| (ours + rank + index) as u32).collect();
        other.all_reduce(&mut data, Op::Sum)?;
        let sum = |index| (0..remote).map(|source| (theirs + source + index) as u32).sum::<u32>();
        assert!(data.into_iter().eq((0..len).map(sum)));
    }
    let mut mean = [bf16::from_f32(rank as f32)];
    other.all_reduce(&mut mean, Op::Mean)?;
    assert_eq!(mean[0].to_f32(), (remote - 1) as f32 / 2.0);

    for (flag, is_first) in [(!is_parent, is_parent), (is_parent, !is_parent), (true, is_parent)] {
        let everyone = other.merge(flag)?;
        let mut all = vec![0; everyone.size()];
        everyone.all_gather(&[ours + rank], &mut all)?;
        let mut sides = [ours..ours + local, theirs..theirs + remote];
        sides.rotate_left(usize::from(!is_first));
        assert!(all.into_iter().eq(sides.into_iter().flatten()));
    }
    Ok(other.disconnect()?)
}

/// `spawn-bad COUNT PROGRAM ARGS`: prints the error of a spawn, and then spawns in good order.
fn bad_children(args: &[String]) -> Outcome {
    let world = distworld::init()?;
    let mut command = Command::new(&args[1]);
    command.args(&args[2..]);
    let error = world.spawn(0, command, args[0].parse()?).unwrap_err();
    errors::report(&error);
    println!("refused: {}", error.kind());
    #[cfg(target_os = "linux")]
    assert_eq!(usage().children, 0);
    exercise(&world.spawn(0, this_program(&["spawn-child", ""]), 1)?, true)
}

/// Children of two commands tell their argument, and exit with it.
fn several_commands(args: &[String]) -> Outcome {
    let world = distworld::init()?;
    if let Some(parents) = world.parent() {
        let code: i32 = args[0].parse()?;
        parents.merge(true)?.gather(&[code], &mut [], 0)?;
        std::process::exit(code);
    }
    let commands =
        [("3", 2), ("0", 1)].map(|(code, count)| (this_program(&["spawn-commands", code]), count));
    let children = world.spawn_multiple(0, commands)?;
    let mut said = [0; 4];
    children.merge(false)?.gather(&[-1], &mut said, 0)?;
    let codes: Vec<_> =
        children.children().ok_or("no root")?.wait().iter().map(|status| status.code()).collect();
    println!("{said:?} {codes:?}");
    Ok(())
}

/// `spawn-orphan MICROS`: parent 1 dies so long after it begins to merge with a child. The other parents
/// drop the merged communicator and shrink their own, whereas the child shrinks the merged one.
fn orphan(args: &[String]) -> Outcome {
    let world = distworld::init()?;
    if let Some(parents) = world.parent() {
        let merged = parents.merge(true)?;
        while merged.barrier().is_ok() {}
        println!("the child goes on in a world of {}", merged.shrink()?.size());
        return Ok(());
    }
    let children = world.spawn(0, this_program(&["spawn-orphan"]), 1)?;
    world.barrier()?;
    if world.rank() == 1 {
        let delay = Duration::from_micros(args[0].parse()?);
        std::thread::spawn(move || {
            std::thread::sleep(delay);
            signal_hook::low_level::raise(libc::SIGKILL)
        });
    }
    let merged = children.merge(false);
    while world.barrier().is_ok() {}
    drop(merged);
    println!("the parents go on in a world of {}", world.shrink()?.size());
    children.children().map(|child| child.wait());
    Ok(())
}

#[derive(Debug)]
struct Usage {
    descriptors: usize,
    threads: usize,
    /// Zombies too.
    children: usize,
    mappings: usize,
}

fn usage() -> Usage {
    let entries = |folder| std::fs::read_dir(folder).into_iter().flatten().flatten();
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let parent = std::process::id().to_string();
    let is_child = |stat: String| {
        stat.rsplit_once(')').is_some_and(|(_, rest)| rest.split(' ').nth(2) == Some(&parent))
    };
    Usage {
        descriptors: entries("/proc/self/fd").count(),
        threads: entries("/proc/self/task").count(),
        children: entries("/proc")
            .filter(|entry| is_child(read(entry.path().join("stat"))))
            .count(),
        mappings: read("/proc/self/maps".into()).matches("memfd:").count(),
    }
}

/// `spawn-churn TIMES`: spawns a child and disconnects, again and again, and never waits for one.
fn churn(args: &[String]) -> Outcome {
    let world = distworld::init()?;
    if let Some(parents) = world.parent() {
        parents.send(&[1u8], 0, 0)?;
        return Ok(parents.disconnect()?);
    }
    world.barrier()?;
    let before = usage();
    for _ in 0..args[0].parse()? {
        let child = world.spawn(0, this_program(&["spawn-churn"]), 1)?;
        if world.rank() == 0 {
            child.recv(&mut [0u8], 0, 0)?;
        }
        child.disconnect()?;
    }
    let is_back = |now: Usage| {
        now.descriptors <= before.descriptors
            && (now.threads, now.children) == (before.threads, 0)
            && now.mappings <= before.mappings
    };
    let mut pauses = (0..1000).map(|_| std::thread::sleep(Duration::from_millis(20)));
    assert!(pauses.any(|()| is_back(usage())), "{before:?} grew to {:?}", usage());
    Ok(world.barrier()?)
}

/// `spawn-guard attached|detached [exit]`: spawns two children that idle, and idles too, or exits.
fn guard(args: &[String]) -> Outcome {
    let world = distworld::init()?;
    if world.parent().is_none() {
        // A watchdog that kept its copy of this would double it.
        let mut ballast = vec![1u8; 256 << 20];
        let mut command = this_program(&["spawn-guard"]);
        command.stdout(std::process::Stdio::null()).stderr(std::process::Stdio::null());
        let children = world.spawn(0, command, 2)?;
        let processes = children.children().ok_or("no root")?;
        if args[0] == "detached" {
            processes.detach();
        }
        std::hint::black_box(&mut ballast);
        println!("children {} {}", processes.pids()[0], processes.pids()[1]);
        if args.len() > 1 {
            return Ok(());
        }
    }
    std::thread::sleep(Duration::from_secs(60));
    Ok(())
}

/// `spawn-loss crash|exit|abort`: the second child ends so. The parents say what they saw, and go on.
fn loss(args: &[String]) -> Outcome {
    let world = distworld::init()?;
    if let Some(parents) = world.parent() {
        parents.barrier()?;
        match (&*args[0], world.rank()) {
            ("crash", 1) => std::process::abort(),
            ("abort", 1) => parents.disconnect().map(|()| world.abort(9))?,
            ("abort", _) => {
                parents.disconnect().map(|()| std::thread::sleep(Duration::from_secs(60)))?
            }
            _ => {}
        }
        return Ok(());
    }
    let children = world.spawn(0, this_program(&["spawn-loss", &args[0]]), 2)?;
    // A crash may interrupt it.
    let _ = children.barrier();
    if args[0] == "abort" {
        children.disconnect()?;
        children.children().iter().for_each(|children| println!("{:?}", children.wait()[0].code()));
    } else {
        errors::report(&children.recv(&mut [0u8], ANY_SOURCE, 0).unwrap_err());
    }
    Ok(world.barrier()?)
}
