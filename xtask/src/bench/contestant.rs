//! Who takes part in a case.

use std::fmt;

use super::case::{Case, Collective, Transport, or_all};
use super::row::Row;

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, clap::ValueEnum)]
#[value(rename_all = "lower")]
pub enum Peer {
    OpenMpi,
    Mpich,
    IntelMpi,
    Gloo,
    Mlx,
}

/// A loop of `xtask/peers/bare_allreduce.c`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
#[value(rename_all = "lower")]
pub enum BareLoop {
    OneShot,
    TwoShot,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Contestant {
    Distworld,
    /// What a half type is compared with.
    DistworldF32,
    /// What encryption is compared with.
    DistworldPlain,
    /// One plain TCP stream that carries as many bytes as a rank's link must.
    Stream,
    Bare(BareLoop),
    Peer(Peer),
}

impl Contestant {
    /// Those that distworld is compared with in this case.
    pub fn rivals(case: &Case, chosen: &[Peer]) -> Vec<Contestant> {
        use Collective::{AllGather, AllReduce, PingPong};
        match case.row {
            Row::Halves => return vec![Contestant::DistworldF32],
            Row::Links | Row::EncryptedLinks => return vec![Contestant::Stream],
            Row::Encrypted => return vec![Contestant::DistworldPlain],
            Row::Limit if case.ranks == 2 && case.pinned && cfg!(target_os = "linux") => {
                return [BareLoop::OneShot, BareLoop::TwoShot].map(Contestant::Bare).to_vec();
            }
            Row::Limit => return Vec::new(),
            _ => {}
        }
        let tcp = case.transport == Transport::Tcp;
        let patterns = case.row.times_patterns();
        let plays = |peer: &Peer| match peer {
            Peer::OpenMpi => true,
            _ if case.row == Row::Rsmpi => false,
            // It never yields, so with more ranks than cores one call can take minutes.
            Peer::Mpich => !tcp && (case.pinned || case.row == Row::Start),
            Peer::IntelMpi => {
                patterns && !tcp && cfg!(all(target_os = "linux", target_arch = "x86_64"))
            }
            Peer::Gloo | Peer::Mlx if patterns => false,
            Peer::Gloo => tcp,
            Peer::Mlx => tcp && matches!(case.collective, AllReduce | AllGather | PingPong),
        };
        let chosen = or_all::<Peer>(&[]).iter().filter(|peer| or_all(chosen).contains(peer));
        chosen.copied().filter(plays).map(Contestant::Peer).collect()
    }
}

impl fmt::Display for Contestant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Contestant::Distworld => "distworld",
            Contestant::DistworldF32 => "distworld, f32",
            Contestant::DistworldPlain => "distworld, plain",
            Contestant::Stream => "one TCP stream",
            Contestant::Bare(BareLoop::OneShot) => "bare oneshot",
            Contestant::Bare(BareLoop::TwoShot) => "bare twoshot",
            Contestant::Peer(Peer::OpenMpi) => "Open MPI",
            Contestant::Peer(Peer::Mpich) => "MPICH",
            Contestant::Peer(Peer::IntelMpi) => "Intel MPI",
            Contestant::Peer(Peer::Gloo) => "Gloo",
            Contestant::Peer(Peer::Mlx) => "MLX",
        })
    }
}
