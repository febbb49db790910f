//! Which devices a job uses, and so how many ranks each node runs.

use std::fmt;
use std::str::FromStr;

use dist_env::{ParseError, Vars};

use crate::error::Error;
use crate::limits::MAX_LOCAL_RANKS;

/// The devices of one node, with one rank for each.
///
/// An index counts the devices that the process can see, as CUDA does: under
/// `CUDA_VISIBLE_DEVICES=4,5` they are 0 and 1.
///
/// | Text | Meaning |
/// |---|---|
/// | `4` | `Count(4)` |
/// | `0,2,3` or `0,2-3` | `List` |
/// | `2,` or `cuda:2` | `One(2)` |
/// | `all` | `All` |
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Devices {
    /// One rank, on this device.
    One(usize),
    /// This many ranks, on devices 0, 1, 2 and so on.
    Count(usize),
    /// A rank for each entry, in order. Ranks may share a device.
    List(Vec<usize>),
    /// A rank for each visible GPU. It is an error if there is none.
    All,
}

impl Devices {
    /// The device of each local rank.
    ///
    /// `All` counts the entries of `CUDA_VISIBLE_DEVICES`, or else asks NVIDIA's driver.
    ///
    /// # Errors
    /// If there is no device, or an index lies beyond that variable's entries.
    #[doc(hidden)]
    pub fn resolve(&self, vars: &Vars) -> Result<Vec<usize>, Error> {
        self.resolve_with(vars, || dist_comm::device::count_gpus().map_err(reason))
    }

    /// How many ranks this asks for, if that does not depend on the machine.
    pub(crate) fn count(&self) -> Option<usize> {
        match self {
            Self::One(_) => Some(1),
            Self::Count(count) => Some(*count),
            Self::List(list) => Some(list.len()),
            Self::All => None,
        }
    }

    /// The device of a local rank, if the user gave its index explicitly.
    pub(crate) fn named(&self, local_rank: usize) -> Option<usize> {
        match self {
            Self::One(device) => Some(*device),
            Self::List(list) => list.get(local_rank).copied(),
            Self::Count(_) | Self::All => None,
        }
    }

    fn resolve_with(
        &self,
        vars: &Vars,
        count_gpus: impl FnOnce() -> Result<usize, String>,
    ) -> Result<Vec<usize>, Error> {
        let visible = dist_env::visible_devices(vars);
        let shown =
            || format!("CUDA_VISIBLE_DEVICES is {:?}", vars.display_value("CUDA_VISIBLE_DEVICES"));
        let first = |count: usize| (0..count.min(MAX_LOCAL_RANKS + 1)).collect();
        let list: Vec<usize> = match self {
            Self::One(device) => vec![*device],
            Self::Count(count) => first(*count),
            Self::List(list) => list.clone(),
            Self::All => first(match visible {
                Some(0) => return Err(Error::NoGpu { reason: shown() }),
                Some(count) => count,
                None => count_gpus().map_err(|reason| Error::NoGpu { reason })?,
            }),
        };
        if !(1..=MAX_LOCAL_RANKS).contains(&list.len()) {
            return Err(Error::config(format!("a node needs 1 to {MAX_LOCAL_RANKS} devices")));
        }
        if let Some(count) = visible
            && let Some(device) = list.iter().find(|&&device| device >= count)
        {
            return Err(Error::config(format!(
                "there is no device {device}: {}, and its {count} device(s) count from 0",
                shown()
            )));
        }
        Ok(list)
    }
}

fn reason(error: dist_comm::Error) -> String {
    match error.kind() {
        dist_comm::ErrorKind::Unsupported(why) => why.clone(),
        _ => error.to_string(),
    }
}

impl FromStr for Devices {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let invalid = |why: &str| {
            ParseError::new(format!(
                "{text:?} is not a choice of devices: {why}; use a count (4), a list (0,2-3), \
                 one device (cuda:2), or `all`"
            ))
        };
        let lower = text.trim().to_ascii_lowercase();
        if lower == "all" {
            return Ok(Self::All);
        }
        match lower.parse() {
            Ok(0) => return Err(invalid("a bare number is a count, and this one is zero")),
            Ok(count) => return Ok(Self::Count(count)),
            Err(_) => {}
        }
        let inner =
            lower.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(&lower);
        let mut list = Vec::new();
        for entry in inner.trim().split_terminator(',').map(str::trim) {
            let range = entry.strip_prefix("cuda:").unwrap_or(entry);
            let (low, high) = range.split_once('-').unwrap_or((range, range));
            let (low, high): (usize, usize) = match (low.trim().parse(), high.trim().parse()) {
                (Ok(low), Ok(high)) if low <= high => (low, high),
                _ => return Err(invalid(&format!("{entry:?} is no index or rising range"))),
            };
            if high - low >= MAX_LOCAL_RANKS - list.len() {
                return Err(invalid(&format!("it has more than {MAX_LOCAL_RANKS}")));
            }
            list.extend(low..=high);
        }
        match list[..] {
            [] => Err(invalid("it is empty")),
            [device] => Ok(Self::One(device)),
            _ => Ok(Self::List(list)),
        }
    }
}

impl fmt::Display for Devices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::One(device) => write!(f, "cuda:{device}"),
            Self::Count(count) => write!(f, "{count}"),
            Self::List(list) if list.len() == 1 => write!(f, "cuda:{}", list[0]),
            Self::List(list) => {
                f.write_str(&list.iter().map(usize::to_string).collect::<Vec<_>>().join(","))
            }
            Self::All => f.write_str("all"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Devices::{self, *};

    #[test]
    fn parses_as_people_type() {
        for (text, expected) in [
            (" ALL\r\n", All),
            ("4", Count(4)),
            ("2,", One(2)),
            ("CUDA:0", One(0)),
            ("3, 1", List(vec![3, 1])),
            ("[0, 2-4]", List(vec![0, 2, 3, 4])),
            ("cuda:0,cuda:0", List(vec![0, 0])),
        ] {
            assert_eq!(text.parse::<Devices>().unwrap(), expected, "{text:?}");
            assert_eq!(expected.to_string().parse::<Devices>().unwrap(), expected);
        }
    }

    #[test]
    fn bad_text_names_its_fault() {
        for (text, why) in [
            ("", "empty"),
            ("0", "is a count"),
            ("-1", "\"-1\" is no index"),
            ("0,,1", "\"\" is no index"),
            ("3-1", "rising range"),
            ("0-18446744073709551615", "more than"),
        ] {
            let error = text.parse::<Devices>().unwrap_err().to_string();
            assert!(error.contains(why), "{text:?}: {error}");
        }
    }

    fn resolve(devices: Devices, mask: Option<&str>) -> Result<Vec<usize>, String> {
        let vars = mask.map(|mask| ("CUDA_VISIBLE_DEVICES", mask)).into_iter().collect();
        devices.resolve_with(&vars, || Ok(3)).map_err(|error| error.to_string())
    }

    #[test]
    fn the_mask_wins_over_the_driver() {
        assert_eq!(resolve(All, None).unwrap(), [0, 1, 2]);
        assert_eq!(resolve(All, Some("5, 7")).unwrap(), [0, 1]);
        assert_eq!(resolve(All, Some("GPU-8932f937,MIG-1b2c,-1,3")).unwrap(), [0, 1]);
        for mask in ["", "-1", "NoDevFiles"] {
            assert!(resolve(All, Some(mask)).unwrap_err().contains("no GPU"), "{mask:?}");
        }
    }

    #[test]
    fn impossible_choices_are_refused() {
        assert!(resolve(List(vec![4, 5]), Some("4,5")).unwrap_err().contains("no device 4"));
        assert!(resolve(List(vec![]), None).unwrap_err().contains("1 to"));
        assert!(resolve(Count(usize::MAX), None).unwrap_err().contains("1 to"));
    }
}
