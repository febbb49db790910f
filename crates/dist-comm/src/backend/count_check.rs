//! Checks an exchange whose lengths only its senders and receivers know, before any data moves.
//!
//! Every rank adds a hash for each part that it sends and subtracts one for each that it expects. If
//! all agree the world's sum is zero, which costs one small reduction rather than N² messages.

use bytemuck::{Pod, Zeroable};

use super::{Collective, Engine, OpError, Parts, Reducer, UserOp};
use crate::types::{Call, CallDescription, Cause, Group};

/// What a rank tells a receiver when the sum shows that somebody is wrong.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Notice {
    bytes: u64,
    /// The end of the call's file and line, padded with zeros.
    place: [u8; 128],
}

/// Fills in the exchange's longest part.
pub(super) async fn check_counts(
    engine: &mut Engine,
    group: &Group,
    call: &Call,
    work: &mut Collective<'_>,
) -> Result<(), OpError> {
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
    engine.run_part(group, call, &mut Collective::Reduce { data, reducer, root: None }).await?;
    if totals[0] == 0 {
        *longest = Some(totals[1] as usize);
        return Ok(());
    }

    let place = call.place();
    let tail = &place.as_bytes()[place.len().saturating_sub(128)..];
    let mut own = Notice::zeroed();
    own.place[..tail.len()].copy_from_slice(tail);
    let sent: Vec<_> = (0..group.size())
        .map(|peer| Notice { bytes: sends.of(peer).len() as u64, ..own })
        .collect();
    let mut received = sent.clone();
    let mut notices = Collective::Exchange {
        input: bytemuck::cast_slice(&sent),
        sends: Parts::Even(size_of::<Notice>()),
        output: bytemuck::cast_slice_mut(&mut received),
        receives: Parts::Even(size_of::<Notice>()),
        longest: Some(size_of::<Notice>()),
    };
    engine.run_part(group, call, &mut notices).await?;
    let Some((sender, notice)) = received
        .iter()
        .enumerate()
        .find(|(peer, notice)| notice.bytes != receives.of(*peer).len() as u64)
    else {
        // The rank that was sent the wrong length fails the communicator.
        return std::future::pending().await;
    };
    let (name, amount) =
        (call.fingerprint.name(), |bytes: usize| call.fingerprint.describe_bytes(bytes));
    let expected = format!(
        "called {name} to receive {} from rank {sender}",
        amount(receives.of(sender).len())
    );
    let offered = format!("called {name} to send {} to rank {rank}", amount(notice.bytes as usize));
    let sender_place = String::from_utf8_lossy(&notice.place).trim_end_matches('\0').to_owned();
    Err(OpError::Cause(Box::new(Cause::Mismatch(Box::new([
        CallDescription { rank, action: expected, location: Some(place), call: None },
        CallDescription { rank: sender, action: offered, location: Some(sender_place), call: None },
    ])))))
}

fn hash(sender: usize, receiver: usize, bytes: usize) -> u64 {
    match bytes {
        0 => 0,
        _ => {
            crate::util::digest(bytemuck::bytes_of(&[sender as u64, receiver as u64, bytes as u64]))
        }
    }
}
