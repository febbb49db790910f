//! Feeds arbitrary shared memory to the rings, for the fuzz target. Not part of a normal build.

use std::os::unix::fs::FileExt;
use std::sync::{Arc, LazyLock};

use super::{Shm, ShmConnector};
use crate::progress::Doorbell;
use crate::sys;
use crate::transport::{Connector, Transport};
use crate::types::{Member, ProcessId};

/// A script of reads and writes on one end, whose peer stores any words in the shared memory.
pub fn shm_ring_records(script: &[u8]) {
    static DOORBELL: LazyLock<(Arc<Doorbell>, String)> = LazyLock::new(|| {
        let name = format!("dist-fuzz.{}", std::process::id());
        (Arc::new(Doorbell::bind(&name).expect("a free name")), name)
    });
    let memory = ShmConnector.allocate(1024).ok().flatten().expect("shared memory");
    let own = sys::local_address(&DOORBELL.1).expect("a short name");
    let member = |id| Member { id: ProcessId(id), ..Member::default() };
    let (me, peer) = (member(script.len() as u64 % 2), Arc::new(member(1)));
    let mut shm = Shm::open(&memory, &me, peer, Arc::clone(&DOORBELL.0), own).expect("a mapping");
    let (memory, mut buffer) = (std::fs::File::from(memory), vec![0; 1 << 16]);
    let size = memory.metadata().expect("a size").len();
    for step in script.as_chunks::<12>().0 {
        let number = usize::from(u16::from_le_bytes([step[1], step[2]]));
        match step[0] % 4 {
            0 => assert!(shm.write(&step[4..], &buffer[..number]) <= 8 + number),
            1 => assert!(shm.read(&mut buffer[..=number]).unwrap_or(0) <= number + 1),
            ring => {
                let line = u64::from(ring - 2) * size / 2 + number as u64 % 264 * 64;
                memory.write_all_at(&step[4..], line).expect("a place inside the memory");
            }
        }
    }
}
