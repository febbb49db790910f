//! Markdown tables whose columns line up in a terminal too.

/// With at least three significant digits.
pub fn figure(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0].iter().filter(|&&bound| value < bound).count();
    format!("{value:.decimals$}")
}

pub fn row(label: impl ToString, cells: impl IntoIterator<Item: ToString>) -> Vec<String> {
    std::iter::once(label.to_string()).chain(cells.into_iter().map(|c| c.to_string())).collect()
}

/// The first row is the heading.
pub fn table(rows: &[Vec<String>]) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].len()).fold(3, usize::max);
    let line = |row: &[String]| {
        let cells = row.iter().enumerate().map(|(column, cell)| match column {
            0 => format!("| {cell:<0$} ", width(column)),
            _ => format!("| {cell:>0$} ", width(column)),
        });
        cells.collect::<String>() + "|\n"
    };
    let rule = (1..rows[0].len()).map(|column| "-".repeat(width(column) - 1) + ":");
    let heading = line(&rows[0]) + &line(&row("-".repeat(width(0)), rule));
    rows[1..].iter().fold(heading, |table, row| table + &line(row))
}
