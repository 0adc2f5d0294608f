//! The heap's parts depend one way, and virtual memory knows nothing of them.

use std::fs;
use std::path::Path;

/// Each part of `src/heap` may import only those before it.
const PARTS: &[&str] = &[
    "statistics",
    "settings",
    "slack",
    "backing",
    "lane",
    "depot",
    "ledger",
    "state",
    "trim",
    "reclaim",
    "miss",
    "charge",
    "sleep",
    "handle",
    "account",
    "public",
    "builder",
    "raw",
];

/// The source of a file, or of all the files in a folder, without comments.
fn code(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(folder) => folder.map(|entry| code(&entry.unwrap().path())).collect(),
        Err(_) => {
            let text = fs::read_to_string(path.with_extension("rs")).unwrap();
            text.lines().map(|line| line.split("//").next().unwrap_or_default()).collect()
        }
    }
}

#[test]
fn imports_run_one_way() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    assert!(!code(&source.join("vm")).contains("crate::"));
    assert_eq!(fs::read_dir(source.join("heap")).unwrap().count(), PARTS.len() + 1);
    for (position, part) in PARTS.iter().enumerate() {
        let code = code(&source.join("heap").join(part));
        for later in &PARTS[position + 1..] {
            let imports = |parent| code.contains(&format!("{parent}::{later}::"));
            assert!(!imports("super") && !imports("heap"), "{part} imports {later}");
        }
    }
    assert!(!code(&source.join("heap/backing")).contains("Lane"));
}
