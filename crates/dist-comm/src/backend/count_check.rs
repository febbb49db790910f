//! Checks an exchange whose lengths only its senders and receivers know, before any data moves.
//!
//! Every rank adds a hash for each part that it sends and subtracts one for each that it expects. If
//! all agree the world's sum is zero, which costs one small reduction rather than N² messages.

use bytemuck::{Pod, Zeroable};

use super::{AnyBackend, Backend, Collective, OpError, OpResult, Parts, Slices};
use crate::reduce::{Reducer, UserOp};
use crate::types::{Call, Cause, Group};
use crate::util::digest;

/// What a rank tells a receiver when the sum shows that somebody is wrong.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct SendCount {
    bytes: u64,
    /// The end of the call's file and line, padded with zeros.
    location: [u8; 128],
}

/// If the counts agree, also fills in the exchange's longest part.
pub(super) async fn check_counts(
    backend: &mut AnyBackend,
    group: &Group,
    call: &Call,
    work: &mut Collective<'_>,
) -> OpResult {
    let Collective::Exchange { sends, receives, longest, .. } = work else { return Ok(()) };
    let rank = group.rank;
    let balance = (0..group.size()).fold(0u64, |sum, peer| {
        sum.wrapping_add(hash(rank, peer, sends.of(peer).len())).wrapping_sub(hash(
            peer,
            rank,
            receives.of(peer).len(),
        ))
    });
    let mut totals = [balance, sends.longest() as u64];
    let combine =
        |left: [u64; 2], right: [u64; 2]| [left[0].wrapping_add(right[0]), left[1].max(right[1])];
    let (data, reducer) =
        (bytemuck::bytes_of_mut(&mut totals), Reducer::User(UserOp::new(&combine)));
    backend
        .run(group, call, &mut Collective::Reduce { data: data.into(), reducer, root: None })
        .await?;
    if totals[0] == 0 {
        *longest = Some(totals[1] as usize);
        return Ok(());
    }

    let location = call.location();
    let tail = &location.as_bytes()[location.len().saturating_sub(128)..];
    let mut own = SendCount::zeroed();
    own.location[..tail.len()].copy_from_slice(tail);
    let sent: Vec<_> = (0..group.size())
        .map(|peer| SendCount { bytes: sends.of(peer).len() as u64, ..own })
        .collect();
    let mut received = sent.clone();
    let mut counts = Collective::Exchange {
        input: Slices::One(bytemuck::cast_slice(&sent)),
        sends: Parts::Even(size_of::<SendCount>()),
        output: Slices::One(bytemuck::cast_slice_mut(&mut received)),
        receives: Parts::Even(size_of::<SendCount>()),
        longest: Some(size_of::<SendCount>()),
    };
    backend.run(group, call, &mut counts).await?;
    let Some((sender, count)) = received
        .iter()
        .enumerate()
        .find(|(peer, count)| count.bytes != receives.of(*peer).len() as u64)
    else {
        // The sum shows a mismatch, but not at this rank. The receiver that finds it fails the
        // communicator, which ends this wait.
        return std::future::pending().await;
    };
    let (name, amount) =
        (call.fingerprint.name(), |bytes: usize| call.fingerprint.describe_bytes(bytes));
    let expected = format!(
        "called {name} to receive {} from rank {sender}",
        amount(receives.of(sender).len())
    );
    let offered = format!("called {name} to send {} to rank {rank}", amount(count.bytes as usize));
    let sender_location =
        String::from_utf8_lossy(&count.location).trim_end_matches('\0').to_owned();
    let sides = [(rank, expected, Some(location)), (sender, offered, Some(sender_location))];
    Err(OpError::Cause(Box::new(Cause::pairwise(sides))))
}

fn hash(sender: usize, receiver: usize, bytes: usize) -> u64 {
    match bytes {
        0 => 0,
        _ => digest(bytemuck::bytes_of(&[sender as u64, receiver as u64, bytes as u64])),
    }
}
