//! Real handshakes, recorded by a proxy between two ranks and then played to a listener again.

use std::io::{Read, Write};
use std::time::Duration;

use dist_comm::{Op, Options};
use dist_env::{Backend, Key};

use crate::proxy::{Proxy, join_through};
use crate::world::on_threads;

const KEY: &[u8] = b"correct-horse-battery-staple";

/// What the real listener says to `bytes` before it hangs up.
fn play(proxy: &Proxy, bytes: &[u8]) -> Vec<u8> {
    let (mut stream, mut answer) = (proxy.call().unwrap(), Vec::new());
    stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let ended = stream.write_all(bytes).and_then(|()| stream.read_to_end(&mut answer));
    assert!(!ended.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock));
    answer
}

#[test]
fn a_replay_gets_nowhere_in_its_own_job_or_in_another_with_the_same_key() {
    for encrypts in [false, true] {
        let options = Options::default().backend(Backend::Tcp).key(Key::new(KEY));
        let options = options.encrypt(encrypts).op_timeout(Duration::from_secs(60));
        let [ours, theirs] = [(); 2].map(|()| [(); 3].map(|()| Proxy::start(None)));
        let worlds = [&ours, &theirs].map(|proxies| join_through(proxies, options.clone()));
        let mut replays = 0;
        for (ours, theirs) in ours.iter().zip(&theirs) {
            // One that the callee's own call overtook may have ended before its proof.
            for [recording, _] in ours.recordings().iter().filter(|[bytes, _]| bytes.len() > 90) {
                assert!(recording.windows(KEY.len()).all(|bytes| bytes != KEY));
                let answer = play(ours, recording);
                let first_len = match encrypts {
                    false => 4 + u32::from_le_bytes(*answer.first_chunk().unwrap()) as usize,
                    true => 2 + u16::from_be_bytes(*answer.first_chunk().unwrap()) as usize,
                };
                assert_eq!(answer.len(), first_len, "more than a challenge came back");
                assert!(play(theirs, recording).is_empty());
                replays += 1;
            }
        }
        assert!(replays > 0);
        for world in worlds {
            let sums = on_threads(3, move |rank| {
                let mut sum = [rank + 1];
                world[rank].all_reduce(&mut sum, Op::Sum).map(|()| sum[0]).unwrap()
            });
            assert_eq!(sums, [6; 3]);
        }
    }
}
