//! The rows that have no rival: how distworld's own time and memory grow.

use anyhow::Result;

use super::case::{Case, show_size};
use super::programs::Programs;
use super::row::Row;
use super::table::{figure, row, table};

/// One line for each case, from one run. The cases have the same sizes.
pub fn survey(programs: &Programs, cases: &[Case]) -> Result<String> {
    let sizes = || cases[0].sizes.iter().copied().map(show_size);
    let heading = ["Start to exit (ms)".to_owned()].into_iter();
    let heading = heading.chain(sizes().map(|size| format!("{size} (us)")));
    let heading = heading.chain(sizes().map(|size| format!("Extra MiB a rank, {size}")));
    let mut rows = vec![row("distworld alone", heading)];
    for case in cases {
        eprintln!("{case}");
        let start = Case { row: Row::Start, sizes: vec![8], batches: 1, ..case.clone() };
        let start = programs.measure(&start)?[0].microseconds / 1e3;
        let measured = programs.measure(case)?;
        let times = measured.iter().map(|size| size.microseconds);
        let memory = measured.iter().map(|size| size.extra_bytes / f64::from(1 << 20));
        rows.push(row(case, [start].into_iter().chain(times).chain(memory).map(figure)));
    }
    Ok(table(&rows))
}
