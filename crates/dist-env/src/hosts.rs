//! Builds a contract from a list of each rank's addresses: MLX's host file, or a program's own
//! list. A *row* is the addresses of one rank.

use std::fmt;

use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};

use crate::contract::{Contract, MAX_WORLD};
use crate::error::ParseError;
use crate::json_file;
use crate::launcher::Launcher;
use crate::meeting::{Endpoint, Meeting, Rendezvous};
use crate::settings::Settings;

impl Contract {
    /// The contract that a host file with these rows gives `rank`.
    ///
    /// # Errors
    /// If there is no such rank, or a rank has no address.
    #[doc(hidden)]
    pub fn from_hosts(
        hosts: Vec<Vec<Endpoint>>,
        rank: usize,
        settings: &Settings,
    ) -> Result<Self, ParseError> {
        let world = hosts.len();
        if rank >= world || world > MAX_WORLD {
            return Err(ParseError::new(format!(
                "there is no rank {rank} among {world} host(s): ranks count from 0, and a world \
                 has 1 to {MAX_WORLD}"
            )));
        }
        if let Some(rank) = hosts.iter().position(Vec::is_empty) {
            return Err(ParseError::new(format!("rank {rank} has no address")));
        }
        let mut contract = Self::new(Launcher::Mlx, rank, Some(world));
        let meeting = contract.set_layout(hosts);
        contract.meeting = settings.rendezvous.clone().map_or(meeting, Meeting::At);
        (contract.job_id, contract.seed) = (settings.job_id.clone(), settings.seed);
        Ok(contract)
    }

    /// Derives the local rank, local world and node index from `hosts`, and returns a rendezvous at
    /// rank 0's first address.
    ///
    /// The caller has checked that no row is empty, and that this rank has a row unless `hosts` is
    /// empty, which stands for a world of one.
    pub(crate) fn set_layout(&mut self, hosts: Vec<Vec<Endpoint>>) -> Meeting {
        let Some(first) = hosts.first() else { return Meeting::Alone };
        let meeting = Meeting::At(Rendezvous::Tcp(first[0].clone()));
        let mut names: Vec<_> = hosts.iter().map(|row| canonical_host(&row[0])).collect();
        let here = names[self.rank].clone();
        self.local_rank = Some(names[..self.rank].iter().filter(|&name| *name == here).count());
        self.local_world = Some(names.iter().filter(|&name| *name == here).count());
        names.truncate(names.iter().position(|name| *name == here).unwrap_or(0));
        names.sort_unstable();
        names.dedup();
        self.node = Some(names.len());
        self.hosts = hosts;
        meeting
    }
}

/// A name that is equal for all spellings of one host, as far as that can be told without DNS.
fn canonical_host(address: &Endpoint) -> String {
    if address.is_loopback() { "localhost".to_owned() } else { address.host.to_ascii_lowercase() }
}

/// The rows of a host file. `mlx.launch` writes a blank file for a world of one, which gives no
/// rows.
pub(crate) fn parse(file: &[u8]) -> Result<Vec<Vec<Endpoint>>, String> {
    const EXAMPLE: &str = r#"[["10.0.0.1:5000"], ["10.0.0.2:5000"]]"#;
    let rows = json_file::parse::<List<List<Address>>>(file, EXAMPLE)?;
    let rows = rows.map_or(Vec::new(), |list| list.0);
    Ok(rows.into_iter().map(|List(row)| row.into_iter().map(|at| at.0).collect()).collect())
}

// An error names the line at which the parser stopped, so the checks run inside visitors.

struct Address(Endpoint);
struct List<T>(Vec<T>);

/// The wording of errors about a list of this type.
trait ListItem {
    const LIST: &str;
    const EMPTY: &str;
}

impl ListItem for Address {
    const LIST: &str = "one rank's addresses, as a list of \"IP:PORT\" strings";
    const EMPTY: &str = "a rank has no address";
}

impl ListItem for List<Address> {
    const LIST: &str = "a JSON list with one entry for each rank";
    const EMPTY: &str = "expected one entry for each rank, but the list is empty";
}

impl<'de, T: ListItem + Deserialize<'de>> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(Self(Vec::new()))
    }
}

impl<'de, T: ListItem + Deserialize<'de>> Visitor<'de> for List<T> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(T::LIST)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(item) = items.next_element()? {
            if self.0.len() == MAX_WORLD {
                return Err(de::Error::custom(format!("a list has over {MAX_WORLD} entries")));
            }
            self.0.push(item);
        }
        if self.0.is_empty() { Err(de::Error::custom(T::EMPTY)) } else { Ok(self) }
    }

    /// Shortens the string in the error. The default method would quote all of it, however long.
    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self, E> {
        Err(E::invalid_type(de::Unexpected::Str(&format!("{text:.80}")), &self))
    }

    fn visit_map<A: MapAccess<'de>>(self, _: A) -> Result<Self, A::Error> {
        Err(de::Error::custom(format!(
            "expected {}, but found an object, as in a file for `mlx.launch --hostfile`,",
            T::LIST
        )))
    }
}

impl<'de> Deserialize<'de> for Address {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(AddressText)
    }
}

struct AddressText;

impl Visitor<'_> for AddressText {
    type Value = Address;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an \"IP:PORT\" string")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Address, E> {
        let fault = |why| E::custom(format!("{:?}: {why}", format!("{text:.80}")));
        text.parse().map(Address).map_err(fault)
    }
}
