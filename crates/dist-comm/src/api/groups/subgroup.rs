//! A communicator that only its members call for.
//!
//! They cannot use the parent's collectives, so they first form a *meeting*: a communicator of the same
//! ranks in ascending order, whose context follows from those ranks, the tag, and how often the two
//! have been used together. Its one collective shows that all have called, and with the same order.

use std::future::poll_fn;
use std::pin::pin;

use super::Split;
use crate::api::Communicator;
use crate::api::arguments::Checked;
use crate::api::caller::Caller;
use crate::runtime::{CommState, Lineage};
use crate::types::{Call, Derived, ErrorKind, Fingerprint, Kind, Result};
use crate::util::digest;

impl Communicator {
    /// The communicator of `ranks`, in that order. Only those ranks call it, with the same list and the
    /// same `tag`. It is no collective of this communicator, so the other ranks go on undisturbed.
    ///
    /// Each call makes a new communicator. The tag tells apart the calls that threads make at the same
    /// time for the same ranks, and has nothing to do with the tags of messages.
    ///
    /// ```
    /// # let world = dist_comm::Communicator::alone();
    /// let even: Vec<usize> = (0..world.size()).step_by(2).collect();
    /// if even.contains(&world.rank()) {
    ///     world.subgroup(&even, 0)?.barrier()?;
    /// }
    /// # Ok::<(), dist_comm::Error>(())
    /// ```
    ///
    /// # Errors
    /// A list is refused if it lacks this rank, repeats a rank, or has one that does not exist. Members
    /// that list the same ranks in different orders get a mismatch. A member that passes other ranks or
    /// another tag is waited for, as one that has yet to call, until the operation timeout. Errors name
    /// ranks of this communicator, and do not fail it.
    #[doc(alias = "MPI_Comm_create_group")]
    #[track_caller]
    pub fn subgroup(&self, ranks: &[usize], tag: u32) -> Result<Self> {
        let (parent, caller) = (self.comm(), self.caller());
        let fingerprint = Fingerprint::new(Kind::Subgroup).digest(&encode(ranks, tag));
        let call = Call { fingerprint, seq: 0, site: caller.site };
        let refuse = |kind| parent.refusal(kind, call);
        let members =
            self.sort_members(ranks).map_err(ErrorKind::InvalidArgument).map_err(refuse)?;
        parent.process.protocol.admit(&call).map_err(refuse)?;

        let key = digest(&encode(&members, tag));
        let lineage = Lineage::Subgroups(key);
        let (number, open) = parent.begin_child(lineage);
        let meeting = parent.group.select_meeting(key, number, members);
        let context = meeting.context.derive(Derived::Split(0), 0);
        let meeting = CommState::form_locally(&parent.process, meeting);
        let mut all_open = vec![0; ranks.len()];
        let met = {
            let (caller, own) = (Caller { comm: &meeting, ..caller }, [open]);
            let mut gather = pin!(caller.all_gather_as(fingerprint, &own, &mut all_open, None));
            self.block_on(poll_fn(|task| {
                // A member that has seen the parent fail may never make this call.
                if let Some(cause) = parent.failure().filter(|_| meeting.failure().is_none()) {
                    meeting.fail_with(cause.clone());
                }
                gather.as_mut().poll(task)
            }))
        };
        meeting.close(false);
        if let Err(error) = met {
            let error = refuse(error.kind().clone());
            parent.withdraw(context, error.kind());
            return Err(error);
        }
        parent.end_child(
            lineage,
            number,
            all_open.iter().fold(0, |all, it| all | it),
            Some(context),
        );
        self.form_child(Split { ranks: ranks.to_vec(), context, call })
    }

    /// A subgroup's ranks in ascending order.
    fn sort_members(&self, ranks: &[usize]) -> Checked<Vec<usize>> {
        let (own, size, mut sorted) = (self.rank(), self.size(), ranks.to_vec());
        sorted.sort_unstable();
        if let Some(rank) = sorted.last().filter(|&&rank| rank >= size) {
            Err(format!("there is no rank {rank} in a communicator of {size}"))
        } else if let Some(pair) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
            Err(format!("the subgroup lists rank {} twice", pair[0]))
        } else if sorted.binary_search(&own).is_err() {
            Err(format!(
                "the subgroup does not list rank {own}, and only its members may call for it"
            ))
        } else {
            Ok(sorted)
        }
    }
}

fn encode(ranks: &[usize], tag: u32) -> Vec<u8> {
    ranks.iter().map(|&rank| rank as u64).chain([tag.into()]).flat_map(u64::to_le_bytes).collect()
}
