//! Who takes part in a case.

use std::fmt;

use super::case::{Case, Collective, Transport, or_all};
use super::row::Row;

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, clap::ValueEnum)]
#[value(rename_all = "lower")]
pub enum Peer {
    OpenMpi,
    Mpich,
    Gloo,
    Mlx,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Contestant {
    Distworld,
    /// What a half type is compared with.
    DistworldF32,
    /// One plain TCP stream that carries as many bytes as a rank's link must.
    Stream,
    Peer(Peer),
}

impl Contestant {
    /// Those that distworld is compared with in this case.
    pub fn rivals(case: &Case, chosen: &[Peer]) -> Vec<Contestant> {
        use Collective::{AllGather, AllReduce, PingPong};
        match case.row {
            Row::Halves => return vec![Contestant::DistworldF32],
            Row::Links => return vec![Contestant::Stream],
            _ => {}
        }
        let tcp = case.transport == Transport::Tcp;
        let plays = |peer: &Peer| match peer {
            Peer::OpenMpi => true,
            // It never yields, so with more ranks than cores one call can take minutes.
            Peer::Mpich => !tcp && (case.pinned || case.row == Row::Start),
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
            Contestant::Stream => "one TCP stream",
            Contestant::Peer(Peer::OpenMpi) => "Open MPI",
            Contestant::Peer(Peer::Mpich) => "MPICH",
            Contestant::Peer(Peer::Gloo) => "Gloo",
            Contestant::Peer(Peer::Mlx) => "MLX",
        })
    }
}
