//! Which RDMA devices a rank is told to use.

use std::fmt;
use std::str::FromStr;

use crate::error::ParseError;

/// A port of an RDMA device, written `DEVICE`, `DEVICE:PORT` or `DEVICE:PORT:GID_INDEX`.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct RdmaPort {
    /// The device's name, such as `mlx5_0`.
    pub device: String,
    /// The port's number, from 1. By default, the first active one.
    pub port: Option<u8>,
    /// The index of the address to send from. By default, the most routable one.
    pub gid_index: Option<u8>,
}

/// One rank's view of the RDMA topology, for hosts that are cabled directly to each other with no
/// switch. It is that rank's row of JACCL's device matrix.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "RdmaTopology")]
pub struct Cabling {
    /// For each rank, this rank's ports that lead to it. Empty where no cable does.
    pub towards: Vec<Vec<RdmaPort>>,
    /// Whether to keep large transfers on the ring even if every pair is cabled.
    pub prefers_ring: bool,
}

impl Cabling {
    /// The cabling of a rank whose ports `towards[rank]` lead to `rank`.
    pub fn new(towards: Vec<Vec<RdmaPort>>) -> Self {
        Self { towards, prefers_ring: false }
    }
}

impl FromStr for RdmaPort {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let expected = || {
            ParseError::new("expected DEVICE, DEVICE:PORT or DEVICE:PORT:GID_INDEX, as in mlx5_0:1")
        };
        let mut parts = text.split(':').map(str::trim);
        let is_name = |name: &&str| !name.is_empty() && !name.contains(char::is_whitespace);
        let device = parts.next().filter(is_name).ok_or_else(expected)?.to_owned();
        let mut number = || parts.next().map(str::parse).transpose().map_err(|_| expected());
        let (port, gid_index) = (number()?, number()?);
        match (port, parts.next()) {
            (_, Some(_)) => Err(expected()),
            (Some(0), _) => Err(ParseError::new("ports are numbered from 1")),
            _ => Ok(Self { device, port, gid_index }),
        }
    }
}

impl fmt::Display for RdmaPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.device)?;
        [self.port, self.gid_index].iter().flatten().try_for_each(|number| write!(f, ":{number}"))
    }
}
