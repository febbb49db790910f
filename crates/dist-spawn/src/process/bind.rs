//! Chooses the CPUs on which each rank runs.

use std::str::FromStr;
use std::{fmt, io};

use dist_env::ParseError;

/// Whether the supervisor pins ranks to CPUs. Parses from `none` or `core`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Bind {
    /// The system's scheduler places the ranks.
    #[default]
    None,
    /// Each rank gets one physical core, of those that the supervisor may use. When ranks
    /// outnumber cores each gets one hardware thread, and beyond that they share. Linux only.
    Core,
}

impl Bind {
    /// The CPUs of each local rank; an empty set means any.
    pub(crate) fn plan(self, ranks: usize) -> io::Result<Vec<Vec<usize>>> {
        match self {
            Self::None => Ok(vec![Vec::new(); ranks]),
            Self::Core => Ok(assign_cpus(&super::sys::allowed_cores()?, ranks)),
        }
    }
}

fn assign_cpus(cores: &[Vec<usize>], ranks: usize) -> Vec<Vec<usize>> {
    if ranks <= cores.len() {
        return cores[..ranks].to_vec();
    }
    // Every core's first thread is used before any core's second.
    let depth = cores.iter().map(Vec::len).max().unwrap_or(0);
    let threads = (0..depth).flat_map(|nth| cores.iter().filter_map(move |core| core.get(nth)));
    threads.cycle().take(ranks).map(|&cpu| vec![cpu]).collect()
}

impl FromStr for Bind {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        match text.trim().to_ascii_lowercase().as_str() {
            "none" => Ok(Self::None),
            "core" => Ok(Self::Core),
            _ => Err(ParseError::new(format!("{text:?} is not a binding; use `core` or `none`"))),
        }
    }
}

impl fmt::Display for Bind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::None => "none",
            Self::Core => "core",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_take_whole_cores_then_threads_then_share() {
        let cores = [vec![0, 4], vec![1, 5], vec![3]];
        assert_eq!(assign_cpus(&cores, 2), [[0, 4], [1, 5]]);
        assert_eq!(assign_cpus(&cores, 4), [[0], [1], [3], [4]]);
        assert_eq!(assign_cpus(&cores, 7), [[0], [1], [3], [4], [5], [0], [1]]);
    }

    #[test]
    fn parses_as_people_type() {
        assert_eq!(" Core\n".parse::<Bind>().unwrap(), Bind::Core);
        assert!("socket".parse::<Bind>().unwrap_err().to_string().contains("\"socket\""));
    }
}
