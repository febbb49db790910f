//! The rows of the performance table, and the cases that each one measures.

use anyhow::Result;

use super::Args;
use super::case::{Case, Collective, Dtype, Transport, or_all};

const MIB: u64 = 1 << 20;
const SIZES: [u64; 6] = [8, 1 << 10, 64 << 10, MIB, 16 * MIB, 128 * MIB];

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Row {
    /// An f32 sum on 2 pinned ranks
    Pair,
    /// The same in shared memory, against the better of two bare loops
    Limit,
    /// The same in buffers that distworld allocates in shared memory, from 64 KiB
    Shared,
    /// An f32 sum on 3, 4 and 8 ranks, up to 16 MiB
    Crowd,
    /// The other collectives and ping-pong, on 2 ranks
    Collectives,
    /// Patterns of messages and requests on 2 pinned ranks, against MPI
    Patterns,
    /// The same patterns on 4 ranks
    PatternsCrowd,
    /// One program for rsmpi on 2 pinned ranks, built on dist-mpi and on rsmpi with Open MPI
    Rsmpi,
    /// bf16 and f16 sums, against distworld's own f32 of as many bytes
    Halves,
    /// 64 MiB on 4 hosts with 1 Gbit/s links, against one plain TCP stream. Needs root
    Links,
    /// The same with DIST_ENCRYPT=on and one rank a host. Needs root
    EncryptedLinks,
    /// An encrypted f32 sum on 2 pinned ranks over loopback, against distworld's own plain one
    Encrypted,
    /// Start, join, barrier and exit on 4 and 32 ranks, against mpiexec
    Start,
    /// Time and memory from 25 to 256 ranks, with 1,024 descriptors a process
    Scale,
    /// Memory beyond a buffer of 128 MiB and of 1.25 GiB
    Memory,
}

impl Row {
    /// Whether its ranks are on hosts with shaped links.
    pub fn is_shaped(self) -> bool {
        matches!(self, Row::Links | Row::EncryptedLinks)
    }

    /// Whether it runs programs of patterns, which fix their own sizes and batches.
    pub fn times_patterns(self) -> bool {
        matches!(self, Row::Patterns | Row::PatternsCrowd | Row::Rsmpi)
    }

    /// How many turns each contestant gets, unless `--rounds` says.
    pub fn rounds(self) -> usize {
        if self == Row::Limit || self.times_patterns() { 5 } else { 3 }
    }

    /// This row's cases, as the options narrow or change them.
    pub fn cases(self, args: &Args) -> Result<Vec<Case>> {
        use Collective::*;
        let (ranks, sizes): (&[u16], &[u64]) = match self {
            Row::Pair | Row::Limit | Row::Collectives | Row::Halves => (&[2], &SIZES),
            Row::Patterns | Row::Rsmpi => (&[2], &[]),
            Row::PatternsCrowd => (&[4], &[]),
            Row::Shared => (&[2], &SIZES[2..]),
            Row::Crowd => (&[3, 4, 8], &SIZES[..5]),
            Row::Links => (&[4, 8], &[64 * MIB]),
            Row::EncryptedLinks => (&[4], &[64 * MIB]),
            Row::Encrypted => (&[2], &SIZES),
            Row::Start => (&[4, 32], &[]),
            Row::Scale => (&[25, 64, 128, 256], &[8, MIB]),
            Row::Memory => (&[2], &[128 * MIB, 1280 * MIB]),
        };
        let collectives: &[_] = match self {
            Row::Collectives => &[Barrier, Broadcast, AllGather, ReduceScatter, AllToAll, PingPong],
            Row::Start => &[Barrier],
            row if row.times_patterns() => &[PingPong],
            _ => &[AllReduce],
        };
        let dtypes: &[_] =
            if self == Row::Halves { &[Dtype::Bf16, Dtype::F16] } else { &[Dtype::F32] };
        let transports: &[_] = match self {
            Row::Links | Row::EncryptedLinks | Row::Encrypted => &[Transport::Tcp],
            Row::Start | Row::Shared | Row::Limit | Row::Rsmpi => &[Transport::Shm],
            _ => &[Transport::Shm, Transport::Tcp],
        };
        // Fewer batches away from the main figures keep the whole table short.
        let batches = args.batches.unwrap_or(match self {
            Row::Pair | Row::Limit | Row::Shared | Row::Halves | Row::Encrypted => 9,
            Row::Crowd | Row::Collectives => 5,
            Row::Scale => 3,
            _ => 1,
        });
        let mut sizes = if args.sizes.is_empty() { sizes } else { &args.sizes }.to_vec();
        sizes.sort_unstable();
        sizes.dedup();

        let cores = std::thread::available_parallelism()?.get();
        let mut cases = Vec::new();
        for collective in chosen(collectives, &args.collective) {
            for dtype in chosen(dtypes, &args.dtype) {
                for transport in chosen(transports, &args.transport) {
                    for &ranks in if args.ranks.is_empty() { ranks } else { &args.ranks } {
                        let sizes = if collective == Barrier { vec![0] } else { sizes.clone() };
                        let pinned = usize::from(ranks) <= cores && !self.is_shaped();
                        let row = self;
                        cases.push(Case {
                            row,
                            collective,
                            dtype,
                            transport,
                            ranks,
                            sizes,
                            batches,
                            pinned,
                        });
                    }
                }
            }
        }
        Ok(cases)
    }
}

fn chosen<T: clap::ValueEnum + PartialEq + Copy>(usual: &[T], filter: &[T]) -> Vec<T> {
    usual.iter().copied().filter(|value| or_all(filter).contains(value)).collect()
}
