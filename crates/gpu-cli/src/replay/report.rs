//! The results as a table and as JSON.

use std::io::{self, Write};

use gpu_core::{ByteSize, Device, Error};
use serde_json::{Value, json};

use super::Row;
use crate::trace::Trace;

pub(super) struct Report<'a> {
    /// The trace's file name, fit for a terminal and for XML.
    pub(super) name: &'a str,
    pub(super) trace: &'a Trace,
    pub(super) device: &'a Device,
    pub(super) rows: &'a [Row],
}

/// A failure in a few words; its whole message goes to stderr.
pub(super) fn failure(error: &Error) -> &'static str {
    if error.is_out_of_memory() { "out of memory" } else { "failed" }
}

impl Report<'_> {
    fn simulated(&self) -> bool {
        self.device.backend() == "sim"
    }

    /// What was replayed, and where.
    pub(super) fn title(&self) -> String {
        let Trace { events, streams, .. } = *self.trace;
        let count = |n: usize, noun| format!("{n} {noun}{}", if n == 1 { "" } else { "s" });
        let place = if self.simulated() { "the simulator" } else { &self.device.properties().name };
        let (events, streams) = (count(events, "event"), count(streams, "stream"));
        format!("{}: {events}, {streams}, on {place} ({})", self.name, self.device.backend())
    }

    pub(super) fn held_over_live(&self, held: usize) -> String {
        match self.trace.peak_live {
            0 => "-".to_owned(),
            live => format!("{:.3}", held as f64 / live as f64),
        }
    }

    pub(super) fn table(&self, out: &mut impl Write) -> io::Result<()> {
        let line = |name: &str, cells: &[String]| {
            cells.iter().fold(format!("{name:11}"), |line, cell| format!("{line} {cell:>10}"))
        };
        let header = ["warm ns/op", "cold ms", "peak held", "peak live", "held/live", "warm calls"];
        writeln!(out, "{}\n\n{}", self.title(), line("allocator", &header.map(Into::into)))?;
        for Row { allocator, outcome } in self.rows {
            let cells = match outcome {
                Ok(measured) => vec![
                    format!("{:.1}", measured.warm_ns_per_op),
                    format!("{:.1}", measured.cold.as_secs_f64() * 1e3),
                    ByteSize(measured.peak_held).to_string(),
                    ByteSize(self.trace.peak_live).to_string(),
                    self.held_over_live(measured.peak_held),
                    measured.warm_driver_calls.to_string(),
                ],
                Err(error) => vec![failure(error).to_owned()],
            };
            writeln!(out, "{}", line(allocator, &cells))?;
        }
        if self.simulated() {
            writeln!(out, "\nThe time of a driver call, and the driver's pool, are simulated.")?;
        }
        Ok(())
    }

    pub(super) fn json(&self, out: &mut impl Write) -> io::Result<()> {
        let objects = self.rows.iter().map(|Row { allocator, outcome }| {
            let (measured, error) = (outcome.as_ref().ok(), outcome.as_ref().err());
            json!({
                "version": 1,
                "backend": self.device.backend(),
                "device": self.device.properties().name,
                "allocator": allocator,
                "events": self.trace.events,
                "streams": self.trace.streams,
                "unknown_frees": self.trace.unknown_frees,
                "peak_live_bytes": self.trace.peak_live,
                "peak_held_bytes": measured.map(|m| m.peak_held),
                "cold_ms": measured.map(|m| m.cold.as_secs_f64() * 1e3),
                "warm_ns_per_op": measured.map(|m| m.warm_ns_per_op),
                "warm_passes": measured.map(|m| m.warm_passes),
                "warm_driver_calls": measured.map(|m| m.warm_driver_calls),
                "error": error.map(message),
                "out_of_memory": error.is_some_and(Error::is_out_of_memory),
            })
        });
        writeln!(out, "{:#}", objects.collect::<Value>())
    }
}

/// The error's text. Its advice names the Rust method `limit`, which is a flag to this command's user.
pub(super) fn message(error: &Error) -> String {
    error.to_string().replace("`limit`", "--limit")
}
