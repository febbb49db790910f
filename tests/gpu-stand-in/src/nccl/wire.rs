//! Carries bytes between ranks, be they threads or processes. A message is a file in the folder that
//! the unique id names, and is sent when its receiver has removed it.

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::cuda::{context, physical_gpu};
use crate::{require, say};

pub struct Wire {
    pub rank: usize,
    pub size: usize,
    pub is_aborted: AtomicBool,
    folder: PathBuf,
    /// How many messages this rank has sent to each peer, and received from each.
    counts: Mutex<HashMap<(usize, bool), u64>>,
}

impl Wire {
    pub fn join(folder: PathBuf, rank: usize, size: usize) -> Self {
        // A link is made together with its text, so a peer never reads half of it.
        let host = std::env::var("NCCL_HOSTID").unwrap_or_default();
        let seat = format!("host {host}/gpu {}", physical_gpu(context() - 1));
        let is_new = std::os::unix::fs::symlink(seat, folder.join(format!("rank-{rank}"))).is_ok();
        require!(is_new, "rank {rank} used an id twice, or one that was never made");
        Self { rank, size, is_aborted: false.into(), folder, counts: Mutex::default() }
    }

    pub fn has_everyone(&self) -> bool {
        (0..self.size).all(|rank| self.seat(rank).is_some())
    }

    /// The host and GPU of each other rank of this rank's host, and then of this rank.
    pub fn seats_of_host(&self) -> (Vec<PathBuf>, PathBuf) {
        let own = self.seat(self.rank).unwrap_or_default();
        let others = (0..self.size).filter(|&rank| rank != self.rank);
        let seats = others.filter_map(|rank| self.seat(rank));
        (seats.filter(|seat| seat.parent() == own.parent()).collect(), own)
    }

    fn seat(&self, rank: usize) -> Option<PathBuf> {
        fs::read_link(self.folder.join(format!("rank-{rank}"))).ok()
    }

    /// From now on, this rank's peers find all that they send taken, and all that they await there.
    pub fn abandon(&self) {
        // The test may be over, and its folder gone.
        let _ = fs::File::create(self.folder.join(format!("abandoned-{}", self.rank)));
    }

    fn has_abandoned(&self, rank: usize) -> bool {
        self.folder.join(format!("abandoned-{rank}")).exists()
    }

    /// `None` once aborted.
    pub fn wait(&self, mut is_over: impl FnMut() -> bool) -> Option<()> {
        let mut nap = Duration::from_micros(50);
        while !is_over() {
            if self.is_aborted.load(Ordering::SeqCst) {
                return None;
            }
            std::thread::sleep(nap);
            nap = Duration::from_millis(2).min(nap * 5 / 4);
        }
        Some(())
    }

    /// Does all `sends` and `receives` at once; a receive is a peer and a length. If the two ends of a
    /// message differ in `label` or length, the receiver gets wrong data and no error.
    pub fn exchange(
        &self,
        label: &str,
        sends: Vec<(usize, Vec<u8>)>,
        receives: &[(usize, usize)],
    ) -> Option<Vec<Vec<u8>>> {
        let post = |(peer, bytes): (usize, Vec<u8>)| {
            let path = self.next_path(peer, true);
            let draft = path.with_extension("draft");
            fs::write(&draft, [label.as_bytes(), &bytes].concat()).unwrap();
            fs::rename(draft, &path).unwrap();
            (peer, path)
        };
        let sent: Vec<_> = sends.into_iter().map(post).collect();
        let take = |&(peer, len): &(usize, usize)| {
            let path = self.next_path(peer, false);
            self.wait(|| path.exists() || self.has_abandoned(peer))?;
            if !path.exists() {
                say(format_args!("stale: {label} of {len} bytes from rank {peer}"));
                return Some(vec![0xdd; len]);
            }
            let message = fs::read(&path).unwrap();
            fs::remove_file(path).unwrap();
            let bytes = message.strip_prefix(label.as_bytes()).filter(|bytes| bytes.len() == len);
            Some(bytes.map(<[u8]>::to_vec).unwrap_or_else(|| {
                say(format_args!("unmatched: {label} of {len} bytes from rank {peer}"));
                vec![0xee; len]
            }))
        };
        let received = receives.iter().map(take).collect::<Option<_>>()?;
        let is_taken =
            |(peer, path): &(usize, PathBuf)| !path.exists() || self.has_abandoned(*peer);
        self.wait(|| sent.iter().all(is_taken)).map(|()| received)
    }

    fn next_path(&self, peer: usize, is_send: bool) -> PathBuf {
        let (from, to) = if is_send { (self.rank, peer) } else { (peer, self.rank) };
        let mut counts = self.counts.lock().unwrap();
        let count = counts.entry((peer, is_send)).and_modify(|count| *count += 1).or_default();
        self.folder.join(format!("{from}-to-{to}-{count}"))
    }
}
