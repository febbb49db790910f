//! The manual's table of variables, against the one in the code.

use dist_env::var;

#[test]
fn the_manual_lists_exactly_the_table() {
    let manual = include_str!("../../docs/configuration.md");
    let rows: Vec<_> = manual.lines().filter(|line| line.starts_with("| `DIST_")).collect();
    let row = |known: &var::Variable| {
        format!("| `{}` | {} | {} |", known.name, known.default, known.meaning)
    };
    let table: Vec<_> = var::ALL.iter().map(row).collect();
    assert!(rows == table, "docs/configuration.md should have these rows:\n{}", table.join("\n"));
}
