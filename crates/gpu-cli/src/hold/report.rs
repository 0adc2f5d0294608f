//! What a name holds, and who is attached.

use std::collections::BTreeMap;

use gpu_core::ByteSize;
use gpu_share::{Entry, Process, Status};
use serde_json::{Value, json};

use crate::terminal::printable;

pub(super) fn text(status: &Status) -> String {
    let (entries, mut by_type) = (status.layout.entries(), BTreeMap::<_, (usize, usize)>::new());
    for entry in entries {
        let (count, bytes) = by_type.entry(entry.dtype()).or_default();
        (*count, *bytes) = (*count + 1, *bytes + entry.bytes());
    }
    let bytes = ByteSize(entries.iter().map(Entry::bytes).sum());
    let mut lines = vec![
        format!("Holder:   {}", status.owner),
        format!("Device:   {}", status.gpu),
        format!("Tensors:  {} in {bytes}", entries.len()),
    ];
    for (dtype, (count, bytes)) in by_type {
        lines.push(format!("  {:7} {count} in {}", printable(dtype), ByteSize(bytes)));
    }
    lines.push(format!("Attached: {}", status.attached.len()));
    lines.extend(status.attached.iter().map(|process| format!("  {process}")));
    lines.join("\n")
}

pub(super) fn json(status: &Status) -> String {
    let process = |it: &Process| json!({"pid": it.id, "uid": it.user, "program": it.program});
    let tensor = |it: &Entry| json!({"name": it.name(), "dtype": it.dtype(), "shape": it.shape(), "bytes": it.bytes()});
    let report = json!({
        "version": 1,
        "holder": process(&status.owner),
        "device": status.gpu.to_string(),
        "tensors": Value::from_iter(status.layout.entries().iter().map(tensor)),
        "attached": Value::from_iter(status.attached.iter().map(process)),
    });
    // JSON's own escapes, for the characters that a terminal must not be shown.
    let escape = |c: char| match c.to_string() {
        same if printable(&same) == same => same,
        _ => format!("\\u{:04x}", u32::from(c)),
    };
    report.to_string().chars().map(escape).collect()
}
