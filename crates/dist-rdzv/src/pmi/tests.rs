//! Tests the client against a mock server that has the limits and quirks of all the real ones at
//! once. The interoperation tests use the real ones.

use std::collections::HashMap;
use std::io::{BufReader, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::{Barrier, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use rustix::fs::fcntl_getfl;
use rustix::io::{FdFlags, fcntl_getfd, fcntl_setfd};

use super::{Pmi, PmiMessage};
use crate::error::Error;
use crate::service::Service;

fn later() -> Instant {
    Instant::now() + Duration::from_secs(60)
}

/// A rank's end and the server's. The rank's is not close-on-exec, as if it had been inherited.
fn inherited_pair() -> (UnixStream, UnixStream) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    fcntl_setfd(&ours, FdFlags::empty()).unwrap();
    (ours, theirs)
}

/// Serves one rank, and says whether it finalized.
fn serve(
    mut stream: &UnixStream,
    values: &Mutex<HashMap<String, String>>,
    fence: &Barrier,
) -> bool {
    let (mut reader, mut unfenced) = (BufReader::new(stream), Vec::new());
    while let Ok(request) = PmiMessage::read(&mut reader) {
        assert!(request.text().len() < 1024, "Slurm loses a longer request");
        let field = |name| request.field(name).unwrap().to_owned();
        let reply = match request.field("cmd").unwrap() {
            "init" => "rc=0 cmd=response_to_init pmi_version=1 pmi_subversion=2".into(),
            "get_my_kvsname" => format!("cmd=my_kvsname kvsname={}", "n".repeat(255)),
            "put" => {
                assert!(field("key").len() < 64 && !field("value").is_empty());
                unfenced.push((field("key"), field("value")));
                "cmd=put_result rc=0 msg=success".into()
            }
            "barrier_in" => {
                values.lock().unwrap().extend(unfenced.drain(..));
                fence.wait();
                "cmd=barrier_out".into()
            }
            "get" => {
                format!("cmd=get_result value={} rc=0 ", values.lock().unwrap()[&field("key")])
            }
            "finalize" => return writeln!(stream, "cmd=finalize_ack").is_ok(),
            other => panic!("{other} is no request"),
        };
        writeln!(stream, "{reply}").unwrap();
    }
    false
}

#[test]
fn a_value_of_several_chunks_arrives_and_each_rank_finalizes() {
    let (values, fence) = (Mutex::default(), Barrier::new(3));
    thread::scope(|scope| {
        for rank in 0..3 {
            let (ours, theirs) = inherited_pair();
            let (values, fence) = (&values, &fence);
            scope.spawn(move || assert!(serve(&theirs, values, fence)));
            scope.spawn(move || {
                let mut pmi = Pmi::inherit(ours.as_raw_fd(), rank, 3, later()).unwrap();
                let value = |rank| Vec::from_iter((rank..1000).map(|it| it as u8));
                assert_eq!(pmi.broadcast(&value(rank), later()).unwrap(), value(0));
            });
        }
    });
}

#[test]
fn failures_are_explained() {
    const OPENING: &str = "cmd=response_to_init\ncmd=my_kvsname kvsname=n\n";
    let cases = [
        ("", "PMI cannot tell which one is missing"),
        ("cmd=barrier_out\ncmd=get_result rc=-1 value=unknown\n", "in place of get_result"),
        ("cmd=barrier_out\ncmd=get_result value=z123\n", "garbled the value of rank 0"),
    ];
    for (replies, message) in cases {
        let (ours, mut theirs) = inherited_pair();
        write!(theirs, "{OPENING}{replies}").unwrap();
        let mut pmi = Pmi::inherit(ours.as_raw_fd(), 1, 2, later()).unwrap();
        let deadline =
            if replies.is_empty() { Instant::now() + Duration::from_secs(1) } else { later() };
        let error: Error = pmi.broadcast(b"", deadline).unwrap_err();
        assert!(error.to_string().contains(message), "{error}");
        drop(theirs);
    }
}

/// As in a rank's child, which inherits `PMI_FD` and may open a socket of its own at that number.
#[test]
fn a_descriptor_that_was_not_inherited_is_refused_and_left_alone() {
    let (ours, theirs) = UnixStream::pair().unwrap();
    ours.set_nonblocking(true).unwrap();
    let flags = || (fcntl_getfd(&ours).unwrap(), fcntl_getfl(&ours).unwrap());
    let before = flags();

    let deadline = Instant::now() + Duration::from_secs(1);
    let error = Pmi::inherit(ours.as_raw_fd(), 0, 2, deadline).err().unwrap();
    assert_eq!(flags(), before);
    drop(ours);
    assert_eq!(std::io::read_to_string(theirs).unwrap(), "");
    assert!(error.to_string().contains("is close-on-exec"), "{error}");
}
