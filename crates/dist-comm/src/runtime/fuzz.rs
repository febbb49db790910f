//! Feeds arbitrary bytes to the decoders of records, for the fuzz targets. Not part of a normal build.

use dist_env::Backend;

use super::join::{Card, Introduction, enrol, is_oversubscribed};
use super::{Reply, SpawnInfo, record};
use crate::transport::rdma;

/// What joining ranks, parents and spawned children publish, as far as the verdicts drawn from it.
pub fn join_records(bytes: &[u8]) {
    let record = [&record::encode(&()), bytes].concat();
    let _ = (SpawnInfo::decode(&record).map(|found| found.root().id), Reply::decode(&record));

    let ranks = record::decode::<Vec<(Introduction, Card)>>(&record);
    // Rank 1 judges, since rank 0 would also print notices.
    let Some(ranks) = ranks.filter(|ranks| ranks.len() > 1) else { return };
    let (everyone, cards): (Vec<_>, Vec<_>) = ranks.into_iter().unzip();
    is_oversubscribed(&everyone[1], &everyone, &[]);
    // The decoder ignores what follows the records, so the last byte is free to choose.
    let backend = Backend::ALL[usize::from(bytes[bytes.len() - 1]) % Backend::ALL.len()];
    match enrol(&everyone, cards, 1, backend) {
        Ok(members) => {
            assert!(members.iter().all(|member| !member.addresses.is_empty()));
            let _ = (rdma::links_any(&members), rdma::is_cabled_ring(&members));
        }
        Err(error) => drop(error.to_string()),
    }
}
