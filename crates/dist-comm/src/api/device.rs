//! The host calls that a device communicator makes. They go by the name and the line of the user's
//! call that they serve, so that errors speak of that call.

use std::time::Instant;

use super::caller::Caller;
use super::request::Background;
use super::{Communicator, Request};
use crate::backend::{Collective, Parts, Slices};
use crate::reduce::{Dtype, Op};
use crate::types::{Call, ErrorKind, Kind, Result, Status};

impl Communicator {
    /// A device call begins with this, since a forked child may use neither CUDA nor a session's locks.
    pub(crate) fn refuse_if_inherited(&self) -> Result<()> {
        if self.is_inherited() { self.health() } else { Ok(()) }
    }

    /// NCCL opens connections of its own, which nothing here can encrypt. All ranks give the same answer.
    fn refuse_nccl_if_exposed(&self, call: Call) -> Result<()> {
        let (comm, members) = (self.comm(), &self.group().members);
        match members.iter().position(|member| member.host != members[0].host) {
            Some(rank) if comm.process.options.encrypts => {
                let what = format!(
                    "NCCL between hosts while DIST_ENCRYPT is on, which cannot protect it: {} and {} are apart; use `split_by_host`, or turn that off",
                    self.group().peer(0),
                    self.group().peer(rank)
                );
                Err(comm.error(ErrorKind::Unsupported(what), Some(call)))
            }
            _ => Ok(()),
        }
    }

    /// Every rank's `record`, one after another. NCCL cannot start before it has passed its id round with
    /// this, so this is where ranks that must not use NCCL are refused.
    pub(crate) fn all_gather_by(
        &self,
        deadline: Instant,
        call: Call,
        record: &[u8],
    ) -> Result<Vec<u8>> {
        self.refuse_nccl_if_exposed(call)?;
        let (mut all, parts) = (vec![0; record.len() * self.size()], Parts::Even(record.len()));
        let work =
            Ok(Collective::AllGather { input: record, output: Slices::One(&mut all), parts });
        let settings =
            &self.settings.with_timeout(deadline.saturating_duration_since(Instant::now()));
        let caller = Caller { settings, site: call.site, ..self.caller() };
        self.block_on(caller.run(call.fingerprint, work))?;
        Ok(all)
    }

    /// Starts to find the greatest of each word over all ranks.
    pub(crate) fn start_all_reduce_max(
        &self,
        call: Call,
        mut words: Vec<u64>,
    ) -> Request<Vec<u64>> {
        let op = self.caller().built_in(Dtype::U64, Op::Max, 1);
        let operation = move |background: Background| async move {
            let data = bytemuck::cast_slice_mut(&mut words);
            let work = op.reducer.map(|reducer| Collective::Reduce {
                data: data.into(),
                reducer,
                root: None,
            });
            background.caller().run(call.fingerprint, work).await?;
            Ok(words)
        };
        // SAFETY: the operation borrows nothing.
        unsafe { Request::start(&self.nonblocking(), call.site, true, None, operation) }
    }

    /// Starts to receive the next bytes that `peer` sends with `tag`.
    pub(crate) fn start_recv(
        &self,
        call: Call,
        peer: usize,
        tag: u32,
    ) -> Request<(Vec<u8>, Status)> {
        let caller = Caller { site: call.site, ..self.caller() };
        let kind = [Kind::Send, Kind::SendRecv].into_iter().find(|&kind| call.fingerprint.is(kind));
        self.nonblocking().post_recv_vec(
            caller,
            kind.unwrap_or(Kind::Recv),
            Caller::recv_spec(peer, tag),
        )
    }
}
