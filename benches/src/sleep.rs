//! Putting a model to sleep from Python beside `torch_memory_saver`, by `pytorch/sleep.py`.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::harness::{Group, Rows};
use crate::torch::run_script;

pub(crate) const GROUPS: &[Group] = &[Group { prefixes: &["serve/sleep", "serve/wake"], run }];

/// Each row with the script's name for it.
const ROWS: [(&str, &str); 4] = [
    ("serve/sleep", "sleep"),
    ("serve/wake", "wake"),
    ("serve/sleep-unchanged", "unchanged"),
    ("serve/sleep-unchanged-retained", "retained"),
];

fn run(rows: &mut Rows) -> Result<()> {
    let found = run_script("sleep.py", &[], &["torch", "torch_memory_saver"])?;
    found.map_or(Ok(()), |found| add_rows(rows, &found))
}

fn add_rows(rows: &mut Rows, found: &Value) -> Result<()> {
    let figure = |library: &str, key: &str| {
        found[library][key].as_f64().with_context(|| format!("{library} gave no {key}"))
    };
    let returned = 100.0 * figure("gpurt", "returned")?;
    println!("each sleep returned {returned:.1}% of the model's bytes to the driver");
    ensure!(returned >= 99.0, "a sleep kept more than 1% of the memory");
    for (name, key) in ROWS {
        rows.add(name, figure("gpurt", key)?, figure("torch_memory_saver", key)?, "s");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_sleep_that_keeps_memory_gets_no_row() {
        for (returned, counts) in [(0.98, false), (1.0, true)] {
            let figures =
                json!({"sleep": 1, "wake": 1, "unchanged": 1, "retained": 1, "returned": returned});
            let (found, mut rows) =
                (json!({"gpurt": figures, "torch_memory_saver": figures}), Rows::new(&[]));
            assert_eq!((add_rows(&mut rows, &found).is_ok(), rows.has("serve/")), (counts, counts));
        }
    }
}
