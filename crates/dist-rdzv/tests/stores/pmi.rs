//! Joining through `PMI_FD`. A process can do that only once, so this file has the only such test.

use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use dist_env::{Contract, Meeting};
use rustix::io::{FdFlags, fcntl_getfd, fcntl_setfd};

use crate::{assert_one_world, later, rank_vars};

/// The first join marks the descriptor close-on-exec, which must not get the second one refused.
#[test]
fn a_process_can_join_again_after_using_its_descriptor() {
    let (inherited, mut server) = UnixStream::pair().unwrap();
    fcntl_setfd(&inherited, FdFlags::empty()).unwrap();
    let replies = "cmd=response_to_init\ncmd=my_kvsname kvsname=n\ncmd=put_result\n\
                   cmd=barrier_out\ncmd=finalize_ack\n";
    server.write_all(replies.as_bytes()).unwrap();

    let mut contract = Contract::detect(&rank_vars(0, 1, "")).unwrap().unwrap();
    contract.meeting = Meeting::PmiFd(inherited.as_raw_fd());
    for tag in ["first", "second"] {
        let mut exchange = dist_rdzv::join(&contract, None, later(), drop).unwrap();
        assert_one_world(&mut *exchange, tag);
        assert_eq!(fcntl_getfd(&inherited), Ok(FdFlags::CLOEXEC));
    }
}
