//! Which RDMA devices a rank is told to use, and how it marks its packets.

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

/// A field of a packet's header, which fabrics' manuals give in decimal or in hexadecimal.
pub(crate) fn parse_field<T>(text: &str, most: T) -> Result<T, String>
where
    T: TryFrom<u32> + PartialOrd + fmt::Display,
{
    let number = match text.to_ascii_lowercase().strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16),
        None => text.parse(),
    };
    let field = number.ok().and_then(|number| T::try_from(number).ok());
    field
        .filter(|field| *field <= most)
        .ok_or_else(|| format!("expected a number from 0 to {most}, in decimal or after 0x"))
}

pub(crate) fn parse_partition_key(text: &str) -> Result<u16, &'static str> {
    // The top bit is the kind of membership, and the rest names the partition.
    let key = parse_field(text, u16::MAX).ok().filter(|key| key & 0x7fff != 0);
    key.ok_or("expected a partition's key of 16 bits, such as 0x8001; it is not an index, and 0 names none")
}
