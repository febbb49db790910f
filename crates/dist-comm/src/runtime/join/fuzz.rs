//! Feeds arbitrary bytes to the decoders of records, for the fuzz target. Not part of a normal build.

use dist_env::Backend;

use super::{AddressRecord, PeerInfo, SpawnInfo, SpawnReply, Terms, members, newcomers, record};
use crate::transport::{classify, is_cabled_ring};

/// What joining ranks, parents, spawned children and newcomers publish, as far as the decisions drawn from it.
pub fn join_records(bytes: &[u8]) {
    let record = [&record::encode(&()), bytes].concat();
    let _ = (SpawnInfo::decode(&record).map(|found| found.root().id), SpawnReply::decode(&record));
    let _ = (newcomers::decode_newcomers(&record), newcomers::Ticket::decode(&record));
    let _ = record::decode::<newcomers::Request>(&record);
    let _ = record::decode::<Terms>(&record).map(|terms| terms.adopt(Default::default(), None));

    let ranks = record::decode::<Vec<(PeerInfo, AddressRecord)>>(&record);
    // This plays rank 1, since rank 0 would also print notices.
    let Some(ranks) = ranks.filter(|ranks| ranks.len() > 1) else { return };
    let (everyone, records): (Vec<_>, Vec<_>) = ranks.into_iter().unzip();
    everyone[1].is_oversubscribed(&everyone, &[], 1);
    // The decoder ignores what follows the records, so the last byte is free to choose the backend.
    let backend = Backend::ALL[usize::from(bytes[bytes.len() - 1]) % Backend::ALL.len()];
    match members::build(&everyone, records, 1, backend) {
        Ok(members) => {
            assert!(members.iter().all(|member| !member.addresses.is_empty()));
            let members = Vec::from_iter(members.into_iter().map(std::sync::Arc::new));
            let _ = (classify(&members), is_cabled_ring(&members));
        }
        Err(error) => drop(error.to_string()),
    }
}
