//! Device memory. Every access is checked when it happens, and no address is given out twice.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use crate::violation;

const ALIGNMENT: u64 = 256;

static BLOCKS: Mutex<BTreeMap<u64, Vec<u8>>> = Mutex::new(BTreeMap::new());
/// Above 32 bits, so that a truncated address shows.
static NEXT: AtomicU64 = AtomicU64::new(0x7000_0000_0000);

/// What NCCL has taken, and nothing reads or writes.
pub static RESERVED: AtomicUsize = AtomicUsize::new(0);

pub fn allocate(bytes: usize) -> u64 {
    let room = (bytes as u64 + 1).next_multiple_of(ALIGNMENT);
    let address = NEXT.fetch_add(room, Ordering::Relaxed);
    BLOCKS.lock().unwrap().insert(address, vec![0xa5; bytes]);
    address
}

pub fn free(address: u64) {
    if BLOCKS.lock().unwrap().remove(&address).is_none() {
        violation(format!("{address:#x} was freed, but is not allocated"));
    }
}

pub fn allocated() -> usize {
    BLOCKS.lock().unwrap().values().map(Vec::len).sum::<usize>() + RESERVED.load(Ordering::SeqCst)
}

pub fn access<T>(address: u64, bytes: usize, access: impl FnOnce(&mut [u8]) -> T) -> T {
    let mut blocks = BLOCKS.lock().unwrap();
    let span = blocks
        .range_mut(..=address)
        .next_back()
        .and_then(|(start, block)| block.get_mut((address - start) as usize..)?.get_mut(..bytes));
    access(span.unwrap_or_else(|| {
        violation(format!("{bytes} bytes at {address:#x} are not in one live allocation"))
    }))
}

pub fn read(address: u64, bytes: usize) -> Vec<u8> {
    access(address, bytes, |span| span.to_vec())
}

pub fn write(address: u64, bytes: &[u8]) {
    access(address, bytes.len(), |span| span.copy_from_slice(bytes));
}
