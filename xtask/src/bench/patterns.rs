//! The rows that time patterns of messages, with the twin programs `xtask/patterns` and
//! `xtask/peers/patterns.c`, or with the two builds of `tests/rsmpi`.
//!
//! A *group* is what the programs can be asked to run. A *set* is the patterns that share a table.

use anyhow::{Result, ensure};

use super::case::{Case, Transport, show_size};
use super::contestant::{Contestant, Peer};
use super::programs::Programs;
use super::rounds::{Rounds, geometric_mean, minimum};
use super::row::Row;
use super::table::{figure, row, table};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Group {
    /// Short blocking calls: allreduce, sendrecv, and a stream of sends
    Control,
    /// 64 nonblocking messages at once, one way and both ways
    Window,
    /// The ghost cells of a square tile
    Halo,
    /// A nonblocking allreduce
    Iallreduce,
    /// Broadcast and reduce in a loop
    Rooted,
    /// 10,000 unexpected messages or posted receives
    Queues,
    /// Making and freeing communicators
    Comm,
    /// Halos with large faces
    Faces,
    /// Blocking round trips from 64 B to 1 MiB
    PingPong,
    /// Blocking exchanges from 64 B to 1 MiB
    Sendrecv,
    /// Windows at other sizes
    WindowSizes,
    /// Loops of `test` and of `try_probe`
    Polling,
    /// `wait_any` over 64 and 1,000 receives
    WaitAny,
    /// Receives posted in the reverse order of their messages
    Reversed,
    /// Receives from any source
    AnySource,
    /// A ping-pong beside 10,000 idle receives
    Idle,
    /// Nonblocking messages that own their buffers
    Owned,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Set {
    Basic,
    Further,
    /// These pay for distworld's check that all ranks make the same call, which MPI does not make.
    Rooted,
    /// Controls, halos whose time is mostly computation, and what is basic only in shared memory.
    Other,
    RsmpiAllReduce,
    RsmpiMessages,
}

impl Set {
    const ALL: [Set; 6] = [
        Set::Basic,
        Set::Further,
        Set::Rooted,
        Set::Other,
        Set::RsmpiAllReduce,
        Set::RsmpiMessages,
    ];

    fn title(self) -> &'static str {
        match self {
            Set::Basic => "Basic patterns",
            Set::Further => "Further patterns",
            Set::Rooted => "Rooted collectives",
            Set::Other => "Other patterns",
            Set::RsmpiAllReduce => "Allreduce",
            Set::RsmpiMessages => "Messages",
        }
    }

    fn has_mean(self) -> bool {
        !matches!(self, Set::Rooted | Set::Other)
    }
}

#[derive(Debug, PartialEq)]
struct Pattern {
    name: String,
    parameter: u64,
}

impl Pattern {
    fn set(&self, row: Row, transport: Transport) -> Set {
        match (self.name.as_str(), self.parameter) {
            ("all_reduce_into", _) => Set::RsmpiAllReduce,
            _ if row == Row::Rsmpi => Set::RsmpiMessages,
            ("sendrecv", 8) | ("window" | "window_both_ways", 8 | 1024 | 65536) | ("halo", _) => {
                Set::Basic
            }
            ("iallreduce" | "split_free" | "dup_allreduce_free", _)
            | ("unexpected_in_order" | "posted_in_order" | "unexpected_reversed", _) => {
                if transport == Transport::Shm { Set::Basic } else { Set::Other }
            }
            ("bcast_loop" | "reduce_loop" | "reduce_jitter20us", _) => Set::Rooted,
            ("allreduce" | "stream_blocking" | "dup_free", _)
            | ("halo_work20us" | "halo_work500us", _) => Set::Other,
            _ => Set::Further,
        }
    }

    /// The parameter is a number of bytes, unless it is a tile's side or a number of requests.
    fn label(&self) -> String {
        let Pattern { name, parameter } = self;
        let is_queue = name.starts_with("posted_") || name.starts_with("unexpected_");
        match name.as_str() {
            _ if *parameter == 0 => name.clone(),
            "halo" | "halo_work20us" | "halo_work500us" => {
                format!("{name}, {parameter} x {parameter}")
            }
            "wait_any" | "ping_pong_beside_idle" => format!("{name}, {parameter}"),
            _ if is_queue => format!("{name}, {parameter}"),
            _ => format!("{name}, {}", show_size(*parameter)),
        }
    }
}

/// Plays a case, and returns a table for each set that `groups` touch. No groups means all.
pub fn contest(
    programs: &mut Programs,
    case: &Case,
    rivals: &[Contestant],
    count: usize,
    groups: &[Group],
) -> Result<String> {
    ensure!(case.ranks.is_multiple_of(2), "{case}: the patterns need an even number of ranks");
    let mut patterns = Vec::new();
    let time = |contestant| {
        let printed = programs.patterns(contestant, case, groups)?;
        let (theirs, times): (Vec<_>, Vec<_>) = printed.lines().filter_map(parse).unzip();
        ensure!(!theirs.is_empty(), "it timed no pattern:\n{printed}");
        ensure!(patterns.is_empty() || patterns == theirs, "its twin times others:\n{printed}");
        patterns = theirs;
        Ok(times)
    };
    let rounds = Rounds::play(case, rivals, count, time, |_, _| true)?;
    let set_of = |pattern: &Pattern| pattern.set(case.row, case.transport);
    let tables = Set::ALL.map(|set| tabulate(set, set_of, &patterns, &rounds));
    let tables = tables.into_iter().flatten().collect::<Vec<_>>().join("\n");
    Ok(format!("{case}; microseconds, medians of {count} round(s)\n\n{tables}"))
}

/// A pattern and its microseconds, unless the line is a launcher's own.
fn parse(line: &str) -> Option<(Pattern, f64)> {
    let [name, parameter, time] = line.split_whitespace().collect::<Vec<_>>()[..] else {
        return None;
    };
    Some((
        Pattern { name: name.to_owned(), parameter: parameter.parse().ok()? },
        time.parse().ok()?,
    ))
}

/// One set's table, if any of its patterns ran. Intel MPI has a ratio of its own.
fn tabulate(
    set: Set,
    set_of: impl Fn(&Pattern) -> Set,
    patterns: &[Pattern],
    rounds: &Rounds,
) -> Option<String> {
    let columns: Vec<usize> =
        (0..patterns.len()).filter(|&column| set_of(&patterns[column]) == set).collect();
    if columns.is_empty() {
        return None;
    }
    let (intel, open_source): (Vec<_>, Vec<_>) =
        rounds.rivals().into_iter().partition(|&rival| rival == Contestant::Peer(Peer::IntelMpi));
    let (titles, ratios): (Vec<_>, Vec<Vec<f64>>) =
        [("Ratio", open_source), ("Intel MPI's ratio", intel)]
            .into_iter()
            .filter(|(_, rivals)| !rivals.is_empty())
            .map(|(title, rivals)| {
                (
                    title.to_owned(),
                    columns.iter().map(|&column| rounds.ratio(&rivals, column)).collect(),
                )
            })
            .unzip();

    let names = rounds.contestants().map(|contestant| contestant.to_string());
    let mut rows = vec![row(set.title(), names.chain(titles))];
    for (line, &column) in columns.iter().enumerate() {
        let times = rounds.contestants().map(|contestant| rounds.median_time(contestant, column));
        let cells = times.chain(ratios.iter().map(|ratios| ratios[line]));
        rows.push(row(patterns[column].label(), cells.map(figure)));
    }
    if set.has_mean() {
        let mut summarise = |label, summary: fn(&[f64]) -> f64| {
            let blanks = rounds.contestants().map(|_| String::new());
            rows.push(row(
                label,
                blanks.chain(ratios.iter().map(|ratios| figure(summary(ratios)))),
            ));
        };
        summarise("Geometric mean", geometric_mean);
        summarise("Minimum", |ratios| minimum(ratios.iter().copied()));
    }
    Some(table(&rows))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mean_covers_its_own_set_and_keeps_intel_mpi_apart() {
        let printed = "a launcher's warning\nsendrecv 8 1\nsplit_free 0 1\nsendrecv 64 1\n";
        let (patterns, ours): (Vec<_>, _) = printed.lines().filter_map(parse).unzip();
        let mut rounds = Rounds::default();
        rounds.record(Contestant::Distworld, ours);
        rounds.record(Contestant::Peer(Peer::OpenMpi), vec![2.0, 9.0, 50.0]);
        rounds.record(Contestant::Peer(Peer::Mpich), vec![3.0, 8.0, 50.0]);
        rounds.record(Contestant::Peer(Peer::IntelMpi), vec![1.0, 9.0, 50.0]);
        let on = |transport| move |pattern: &Pattern| pattern.set(Row::Patterns, transport);
        let basic = |transport| {
            tabulate(Set::Basic, on(transport), &patterns, &rounds).unwrap().replace(' ', "")
        };
        let (shm, tcp) = (basic(Transport::Shm), basic(Transport::Tcp));
        assert!(shm.ends_with("|Geometricmean|||||4.00|3.00|\n|Minimum|||||2.00|1.00|\n"), "{shm}");
        assert!(tcp.contains("|Geometricmean|||||2.00|1.00|"), "{tcp}");
        assert_eq!(tabulate(Set::Rooted, on(Transport::Shm), &patterns, &rounds), None);
    }
}
