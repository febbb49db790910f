//! Expands Slurm's compressed lists of nodes (`gpu[08-10]`) and of task counts (`3,1(x2)`). A short
//! list can stand for a huge one, so its size is checked before it is expanded.

use crate::contract::MAX_WORLD;
use crate::error::ParseError;

/// The most text that a node list may expand to.
const MAX_BYTES: usize = 64 << 20;

/// Expands a Slurm node list, keeping its order and its zero padding.
///
/// Refuses a list of more than [`MAX_WORLD`] names or 64 MiB.
pub(crate) fn expand_node_list(list: &str) -> Result<Vec<String>, ParseError> {
    let patterns = parse_patterns(list)?;
    let (mut names, mut bytes) = (0_usize, 0_usize);
    for pattern in &patterns {
        names = names.saturating_add(pattern.count());
        bytes = bytes.saturating_add(pattern.count().saturating_mul(pattern.longest()));
    }
    if names > MAX_WORLD || bytes > MAX_BYTES {
        return Err(ParseError::new(format!(
            "the list expands to more than {MAX_WORLD} nodes or {} MiB",
            MAX_BYTES >> 20
        )));
    }
    Ok(patterns.iter().flat_map(Pattern::names).collect())
}

/// Expands Slurm's tasks per node: `3,1(x2)` is 3, 1, 1. Refuses more than [`MAX_WORLD`] nodes.
pub(crate) fn expand_task_counts(list: &str) -> Result<Vec<usize>, ParseError> {
    let malformed = || ParseError::new("expected counts such as 3,1(x2)");
    let mut counts = Vec::new();
    for item in list.split(',').map(str::trim) {
        let (tasks, nodes) = match item.split_once("(x") {
            Some((tasks, rest)) => (tasks, rest.strip_suffix(')').ok_or_else(malformed)?),
            None => (item, "1"),
        };
        let tasks: usize = tasks.parse().map_err(|_| malformed())?;
        let nodes: usize = nodes.parse().ok().filter(|&nodes| nodes > 0).ok_or_else(malformed)?;
        if tasks > MAX_WORLD || nodes > MAX_WORLD - counts.len() {
            return Err(ParseError::new(format!("more than {MAX_WORLD} nodes or tasks")));
        }
        counts.resize(counts.len() + nodes, tasks);
    }
    Ok(counts)
}

/// One entry of a node list, such as `r[1-2]n[1,3]`: text and a bracket in turn, then a suffix.
#[derive(Default)]
struct Pattern<'a> {
    parts: Vec<(&'a str, Vec<Range>)>,
    suffix: &'a str,
}

struct Range {
    first: u32,
    last: u32,
    width: usize,
}

impl Pattern<'_> {
    fn count(&self) -> usize {
        let numbers = |ranges: &[Range]| {
            let sizes = ranges.iter().map(|r| ((r.last - r.first) as usize).saturating_add(1));
            sizes.fold(0, usize::saturating_add)
        };
        self.parts.iter().map(|(_, ranges)| numbers(ranges)).fold(1, usize::saturating_mul)
    }

    /// An upper bound on the length of a name.
    fn longest(&self) -> usize {
        self.parts.iter().map(|(text, _)| text.len() + 10).sum::<usize>() + self.suffix.len()
    }

    fn names(&self) -> impl Iterator<Item = String> {
        let stems = self.parts.iter().fold(vec![String::new()], |stems, (text, ranges)| {
            let mut longer = Vec::new();
            for stem in &stems {
                for &Range { first, last, width } in ranges {
                    longer.extend((first..=last).map(|n| format!("{stem}{text}{n:0width$}")));
                }
            }
            longer
        });
        stems.into_iter().map(|stem| stem + self.suffix)
    }
}

fn parse_patterns(list: &str) -> Result<Vec<Pattern<'_>>, ParseError> {
    let mut patterns = Vec::new();
    let mut pattern = Pattern::default();
    let mut rest = list;
    loop {
        let (text, tail) = rest.split_at(rest.find([',', '[']).unwrap_or(rest.len()));
        let text = text.trim();
        if text.contains(|c: char| c == ']' || c.is_whitespace()) {
            return Err(ParseError::new(format!("{text:.80} is no node name")));
        }
        if let Some(tail) = tail.strip_prefix('[') {
            let (inside, tail) =
                tail.split_once(']').ok_or_else(|| ParseError::new("a [ is never closed"))?;
            if pattern.parts.len() == 8 {
                return Err(ParseError::new("a name has more than 8 brackets"));
            }
            pattern
                .parts
                .push((text, inside.split(',').map(parse_range).collect::<Result<_, _>>()?));
            rest = tail;
            continue;
        }
        if text.is_empty() && pattern.parts.is_empty() {
            return Err(ParseError::new("the list has an empty name"));
        }
        pattern.suffix = text;
        patterns.push(std::mem::take(&mut pattern));
        match tail.strip_prefix(',') {
            Some(tail) => rest = tail,
            None => return Ok(patterns),
        }
    }
}

fn parse_range(text: &str) -> Result<Range, ParseError> {
    let text = text.trim();
    let number = |digits: &str| {
        let plain = digits.len() <= 10 && digits.bytes().all(|byte| byte.is_ascii_digit());
        digits.parse::<u32>().ok().filter(|_| plain)
    };
    let (low, high) = text.split_once('-').unwrap_or((text, text));
    match (number(low), number(high)) {
        (Some(first), Some(last)) if first <= last => Ok(Range { first, last, width: low.len() }),
        _ => Err(ParseError::new(format!("[{text:.80}] is no number or rising range"))),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn node_lists_expand() {
        let cases = [
            ("head,gpu[007,009],tail", "head gpu007 gpu009 tail"),
            (
                "gpu[08-10,12],r[1-2]n[1-2],login",
                "gpu08 gpu09 gpu10 gpu12 r1n1 r1n2 r2n1 r2n2 login",
            ),
            ("a[9-11]", "a9 a10 a11"),
            ("a[1-2]-ib, b", "a1-ib a2-ib b"),
        ];
        for (list, nodes) in cases {
            assert_eq!(expand_node_list(list).unwrap().join(" "), nodes);
        }
        assert_eq!(expand_node_list("n[1-100000]").unwrap().len(), 100_000);
        assert_eq!(expand_task_counts("3,1(x2)").unwrap(), [3, 1, 1]);
    }

    #[test]
    fn malformed_or_huge_lists_are_refused() {
        let long_names = format!("{}[1-1000000]", "n".repeat(1000));
        for list in [
            "",
            "a,,b",
            "a[",
            "a]",
            "a[]",
            "a[2-1]",
            "a[1-]",
            "a[x]",
            "a[[1]]",
            "a b",
            "a[0-4294967295]",
            "a[0-9999][0-9999][0-9999][0-9999][0-9999]",
            &long_names,
        ] {
            assert!(expand_node_list(list).is_err(), "{list:.40}");
        }
        for list in ["", "2(x", "2(x0)", "x", "1(x99999999999)", "1(x1048576),1"] {
            assert!(expand_task_counts(list).is_err(), "{list}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(3),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_compressed_list_expands_to_its_names(
            groups in prop::collection::vec(("[a-z]{1,3}", 0..1200_u32, 0..4_u32, 1..5_usize), 1..5),
        ) {
            let (mut list, mut names) = (Vec::new(), Vec::new());
            for (stem, first, more, width) in groups {
                list.push(format!("{stem}[{first:0width$}-{:0width$}]", first + more));
                names.extend((first..=first + more).map(|number| format!("{stem}{number:0width$}")));
            }
            prop_assert_eq!(expand_node_list(&list.join(",")).unwrap(), names);
        }
    }
}
