//! Connections to a running rank that are not from its job.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::os::unix::process::CommandExt;
use std::time::Duration;

use dist_tests::Process;
use dist_tests::layout::Layout;
use dist_tests::sockets::{door, tcp_listeners};
use dist_tests::unsupervised::{ScriptedJob, commands};
use rustix::process::{Resource, Rlimit, setrlimit};

/// Where a rank that serves no store takes calls.
fn listeners(rank: &Process) -> ((Ipv4Addr, u16), SocketAddr) {
    let port = tcp_listeners(rank)[0].port();
    ((Ipv4Addr::LOCALHOST, port), SocketAddr::from_abstract_name(door(rank)).unwrap())
}

/// A job whose ranks may open 128 files each.
fn start_frugal(layout: Layout, scripts: &[&str]) -> ScriptedJob {
    let mut commands = commands("faults", layout, scripts.len());
    for command in &mut commands {
        let limit =
            || Ok(setrlimit(Resource::Nofile, Rlimit { current: Some(128), maximum: Some(128) })?);
        // SAFETY: `setrlimit` is one system call, which is allowed between fork and exec.
        unsafe { command.pre_exec(limit) };
    }
    ScriptedJob::of(commands, &[], scripts)
}

#[test]
fn silent_callers_take_no_descriptor_that_a_rank_needs() {
    for layout in Layout::FOR_FAULTS {
        // Links open when first used, so this one is dialled with the strangers in place.
        let scripts =
            ["cue sum", "cue send:4 sum", "cue sum", "cue sum", "cue recv:1 sum", "cue sum"];
        let job = start_frugal(layout, &scripts);
        let (port, door) = listeners(&job.ranks[1]);
        let call =
            |_| (TcpStream::connect(port).unwrap(), UnixStream::connect_addr(&door).unwrap());
        let silent: Vec<_> = (0..100).map(call).collect();
        silent[0].0.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        assert_eq!((&silent[0].0).read(&mut [0]).unwrap(), 0, "the oldest is pushed out");
        let open = std::fs::read_dir(format!("/proc/{}/fd", job.ranks[1].pid())).unwrap().count();
        assert!(open < 80, "{open} descriptors are in use");
        job.finish().iter().for_each(|rank| _ = rank.assert_success());
    }
}

#[test]
fn a_program_that_uses_all_its_descriptors_for_a_while_keeps_its_job() {
    Layout::each(|layout| {
        let job = start_frugal(
            layout,
            &["sum barrier sum", "sum hoard-files say cue free-files barrier sum"],
        );
        job.ranks[1].wait_for_line("reached");
        std::thread::sleep(Duration::from_millis(500));
        job.finish().iter().for_each(|rank| _ = rank.assert_success());
    });
}

#[test]
fn garbled_callers_are_hung_up_on_and_learn_nothing() {
    fn answer(mut stream: impl Read + Write, bytes: &[u8]) -> Vec<u8> {
        let mut answer = Vec::new();
        // Hanging up on unread bytes is a reset.
        let ended = stream.write_all(bytes).and_then(|()| stream.read_to_end(&mut answer));
        assert!(!ended.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock));
        answer
    }
    let noise: Vec<u8> =
        (0..100_000u32).map(|index| (index.wrapping_mul(index) >> 3) as u8).collect();
    let framed = |body: &[u8]| [&(body.len() as u32).to_le_bytes(), body].concat();
    let mut garbles =
        vec![b"GET / HTTP/1.1\r\n\r\n".to_vec(), vec![0xff; 8], vec![0; 8], framed(&noise)];
    garbles.extend((1..8).map(|kind| framed(&[&[kind], &noise[..100]].concat())));

    Layout::each(|layout| {
        let job = ScriptedJob::start(layout, &[], &["sum", "sum", "cue sum"]);
        let ((port, door), limit) = (listeners(&job.ranks[1]), Some(Duration::from_secs(60)));
        let over_tcp = |bytes: &[u8]| {
            let stream = TcpStream::connect(port).unwrap();
            answer(stream.set_read_timeout(limit).map(|()| stream).unwrap(), bytes)
        };
        let locally = |bytes: &[u8]| {
            let stream = UnixStream::connect_addr(&door).unwrap();
            answer(stream.set_read_timeout(limit).map(|()| stream).unwrap(), bytes)
        };
        for garble in &garbles {
            assert_eq!((over_tcp(garble).len(), locally(garble).len()), (0, 0));
        }
        // The question of `distworld where` needs no key, so only the same user on this host may ask.
        let question = framed(&[0]);
        assert!(over_tcp(&question).is_empty() && !locally(&question).is_empty());
        job.finish().iter().for_each(|rank| _ = rank.assert_success());
    });
}
