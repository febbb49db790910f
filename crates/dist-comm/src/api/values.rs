//! Collectives on any value that serde can write, sent as CBOR.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Communicator;
use super::caller::Caller;
use crate::reduce::bytes_of;
use crate::types::{ErrorKind, Fingerprint, Kind, Result};

/// Collectives on serde values, with the feature `serde`.
impl Communicator {
    /// Replaces `value` on every rank with `root`'s.
    #[track_caller]
    pub fn broadcast_value<T: Serialize + DeserializeOwned>(
        &self,
        value: &mut T,
        root: usize,
    ) -> Result<()> {
        let (caller, kind) = (self.caller(), Kind::BroadcastValue);
        let mut bytes = if self.rank() == root { caller.encode(kind, value)? } else { Vec::new() };
        self.block_on(caller.broadcast_vec(kind, &mut bytes, root))?;
        if self.rank() != root {
            *value = caller.decode(kind, &bytes, root)?;
        }
        Ok(())
    }

    /// Every rank's `value`, in rank order.
    #[track_caller]
    pub fn all_gather_value<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        let (caller, kind) = (self.caller(), Kind::AllGatherValue);
        let own = caller.encode(kind, value)?;
        let mut lens = vec![0; self.size()];
        self.block_on(caller.all_gather_as(Fingerprint::new(kind), &[own.len()], &mut lens, None))?;
        let mut all =
            caller.allocate_vec(kind, lens.iter().copied().fold(0, usize::saturating_add))?;
        let fingerprint = Fingerprint::new(kind).digest(bytes_of(&lens));
        self.block_on(caller.all_gather_as(fingerprint, &own, &mut all, Some(&lens)))?;
        let mut rest = &all[..];
        let decode =
            |(rank, &len)| caller.decode(kind, rest.split_off(..len).unwrap_or_default(), rank);
        lens.iter().enumerate().map(decode).collect()
    }
}

impl Caller<'_> {
    fn encode(&self, kind: Kind, value: &impl Serialize) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        ciborium::into_writer(value, &mut bytes).map_err(|error| {
            self.refuse(Fingerprint::new(kind), format!("cannot serialize the value: {error}"))
        })?;
        Ok(bytes)
    }

    fn decode<T: DeserializeOwned>(&self, kind: Kind, bytes: &[u8], from: usize) -> Result<T> {
        ciborium::from_reader(bytes).map_err(|error| {
            let reason = format!("its value is no {}: {error}", std::any::type_name::<T>());
            self.fail(kind, ErrorKind::PeerFailed { peer: self.comm.group.peer(from), reason })
        })
    }
}
