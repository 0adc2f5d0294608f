//! Running groups of benchmarks, and reporting their rows.

use std::fs;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Value, json};

/// Rows that are measured together, and fail together.
pub(crate) struct Group {
    /// How the names of its rows start.
    pub(crate) prefixes: &'static [&'static str],
    pub(crate) run: fn(&mut Rows) -> Result<()>,
}

struct Row {
    name: String,
    ours: f64,
    baseline: f64,
    unit: &'static str,
    speedup: f64,
}

/// The rows so far.
pub(crate) struct Rows<'a> {
    only: &'a str,
    rows: Vec<Row>,
}

impl Rows<'_> {
    /// Whether the user asked for this row, so that a group can spare the time for others.
    pub(crate) fn wants(&self, name: &str) -> bool {
        name.starts_with(self.only)
    }

    /// Adds a row. More is better if `unit` ends in `/s`, and otherwise less is.
    pub(crate) fn add(&mut self, name: &str, ours: f64, baseline: f64, unit: &'static str) {
        if self.wants(name) {
            let speedup = if unit.ends_with("/s") { ours / baseline } else { baseline / ours };
            self.rows.push(Row { name: name.to_owned(), ours, baseline, unit, speedup });
        }
    }

    fn save(&self, file: Option<&Path>) -> Result<()> {
        let Some(file) = file else { return Ok(()) };
        let objects = self.rows.iter().map(|Row { name, ours, baseline, unit, speedup }| {
            json!({"name": name, "ours": ours, "baseline": baseline, "unit": unit, "speedup": speedup})
        });
        let written = fs::write(file, format!("{:#}\n", objects.collect::<Value>()));
        written.with_context(|| format!("cannot write {}", file.display()))
    }

    fn print(&self) {
        let width = self.rows.iter().map(|row| row.name.len()).max().unwrap_or(0);
        println!("\n{:width$} {:>11} {:>11} {:>8}  unit", "name", "ours", "baseline", "speedup");
        for Row { name, ours, baseline, unit, speedup } in &self.rows {
            println!("{name:width$} {ours:11.3} {baseline:11.3} {speedup:8.2}  {unit}");
        }
    }
}

/// Runs the groups that have rows starting with `only`, and goes on after one that fails.
pub(crate) fn run(groups: &[Group], only: &str, file: Option<&Path>) -> Result<()> {
    let mut rows = Rows { only, rows: Vec::new() };
    let mut failures = Vec::new();
    let asked = |prefix: &&str| prefix.starts_with(only) || only.starts_with(prefix);
    for group in groups.iter().filter(|group| group.prefixes.iter().any(asked)) {
        // Saved before each group: a bad path costs no GPU time, and a crash keeps earlier rows.
        rows.save(file)?;
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| (group.run)(&mut rows)));
        if let Err(error) = outcome.unwrap_or_else(|_| Err(anyhow!("it panicked"))) {
            failures.push(format!("{}: {error:#}", group.prefixes.join(", ")));
        }
    }
    rows.print();
    rows.save(file)?;
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    ensure!(!rows.rows.is_empty(), "no row's name starts with {only:?}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const GROUPS: &[Group] = &[
        Group { prefixes: &["a/"], run: |_| panic!("on purpose") },
        Group {
            prefixes: &["b/"],
            run: |rows| {
                rows.add("b/time", 2.0, 8.0, "ns");
                Err(anyhow!("no memory"))
            },
        },
        Group {
            prefixes: &["c/"],
            run: |rows| {
                rows.add("c/up", 2.0, 8.0, "GB/s");
                rows.add("c/down", 8.0, 8.0, "GB/s");
                Ok(())
            },
        },
    ];

    fn saved(only: &str) -> (Result<(), String>, Value) {
        let file = tempfile::NamedTempFile::new().unwrap();
        let outcome = run(GROUPS, only, Some(file.path())).map_err(|error| error.to_string());
        (outcome, serde_json::from_reader(file).unwrap())
    }

    #[test]
    fn a_failing_group_fails_the_run_and_loses_no_row() {
        let (outcome, rows) = saved("");
        assert_eq!(outcome.unwrap_err(), "a/: it panicked\nb/: no memory");
        let first =
            json!({"name": "b/time", "ours": 2.0, "baseline": 8.0, "unit": "ns", "speedup": 4.0});
        assert_eq!((&rows[0], &rows[1]["speedup"]), (&first, &json!(0.25)));
    }

    #[test]
    fn a_prefix_chooses_groups_and_rows() {
        let (outcome, rows) = saved("c/d");
        assert_eq!((outcome, &rows[0]["name"], &rows[1]), (Ok(()), &json!("c/down"), &Value::Null));
        assert!(saved("misspelt").0.unwrap_err().starts_with("no row"));
    }
}
