//! Live and held memory over a trace, as SVG: a panel for each allocator, all on one scale.

use std::fmt::{self, Display, Formatter};

use gpu_core::ByteSize;

use super::Row;
use super::report::{Report, failure};

/// The size of a panel's chart, in pixels.
const WIDTH: usize = 400;
const HEIGHT: usize = 180;
/// The room that a panel takes with its labels, and the room above the panels.
const CELL: (usize, usize) = (WIDTH + 100, HEIGHT + 84);
const HEADING: usize = 60;
const LIVE: &str = "#2b6cb0";
const HELD: &str = "#f6ad55";

/// Bytes over a trace, kept as the highest value in each column of pixels.
pub(super) struct Series {
    columns: Vec<usize>,
    events_a_column: usize,
}

impl Series {
    pub(super) fn new(events: usize) -> Self {
        let events_a_column = events.div_ceil(WIDTH);
        Self { columns: vec![0; events.div_ceil(events_a_column)], events_a_column }
    }

    /// Leaves out the frees that follow the trace's own events.
    #[inline]
    pub(super) fn add(&mut self, event: usize, bytes: usize) {
        if let Some(column) = self.columns.get_mut(event / self.events_a_column) {
            *column = bytes.max(*column);
        }
    }

    pub(super) fn peak(&self) -> usize {
        self.columns.iter().copied().max().unwrap_or(0)
    }

    fn draw(&self, f: &mut Formatter<'_>, top: usize, colour: &str) -> fmt::Result {
        write!(f, r#"<path fill="{colour}" d="M0 {HEIGHT}"#)?;
        for (index, &bytes) in self.columns.iter().enumerate() {
            let x = ((index + 1) * WIDTH) as f64 / self.columns.len() as f64;
            write!(f, "V{:.1}H{x:.1}", height(bytes, top))?;
        }
        writeln!(f, r#"V{HEIGHT}Z"/>"#)
    }
}

fn height(bytes: usize, top: usize) -> f64 {
    HEIGHT as f64 * (1.0 - bytes as f64 / top as f64)
}

fn text(f: &mut Formatter<'_>, (x, y): (isize, isize), style: &str, text: &str) -> fmt::Result {
    let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    writeln!(f, r#"<text x="{x}" y="{y}" {style}>{text}</text>"#)
}

pub(super) struct Plot<'a>(pub(super) &'a Report<'a>);

impl Display for Plot<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Report { trace, rows, .. } = *self.0;
        let (mut live, mut bytes) = (Series::new(trace.events), 0);
        for (index, op) in trace.ops.iter().enumerate() {
            bytes = op.live_after(bytes);
            live.add(index, bytes);
        }
        let peaks = rows.iter().flat_map(|row| &row.outcome).map(|measured| measured.held.peak());
        let peak = peaks.fold(trace.peak_live, usize::max).max(1);
        // A power of two, so that the labels are round in binary units.
        let step = peak.div_ceil(6).next_power_of_two();

        let title = self.0.title();
        let width = (rows.len().min(2) * CELL.0).max(40 + 9 * title.chars().count());
        let height = HEADING + rows.len().div_ceil(2) * CELL.1;
        writeln!(
            f,
            r##"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12" fill="#2d3748">"##
        )?;
        writeln!(f, r#"<rect width="100%" height="100%" fill="white"/>"#)?;
        text(f, (16, 26), r#"font-size="16""#, &title)?;
        for (x, colour, name) in [(16, LIVE, "live"), (76, HELD, "held but not live")] {
            writeln!(f, r#"<rect x="{x}" y="38" width="12" height="12" fill="{colour}"/>"#)?;
            text(f, (x + 17, 48), "", name)?;
        }
        for (index, row) in rows.iter().enumerate() {
            let (x, y) = (index % 2 * CELL.0 + 80, HEADING + index / 2 * CELL.1 + 32);
            writeln!(f, r#"<g transform="translate({x} {y})">"#)?;
            self.panel(f, row, &live, step, peak.next_multiple_of(step))?;
            writeln!(f, "</g>")?;
        }
        writeln!(f, "</svg>")
    }
}

impl Plot<'_> {
    fn panel(
        &self,
        f: &mut Formatter<'_>,
        row: &Row,
        live: &Series,
        step: usize,
        top: usize,
    ) -> fmt::Result {
        let (right, end) = (WIDTH as isize, r#"text-anchor="end""#);
        for bytes in (0..=top).step_by(step) {
            let y = height(bytes, top);
            writeln!(f, r##"<path stroke="#e2e8f0" d="M0 {y:.1}H{WIDTH}"/>"##)?;
            text(f, (-8, y as isize + 4), end, &ByteSize(bytes).to_string().replace(".00", ""))?;
        }
        let summary = match &row.outcome {
            Ok(measured) => {
                measured.held.draw(f, top, HELD)?;
                let peak = measured.held.peak();
                format!("holds {}, {} × peak live", ByteSize(peak), self.0.held_over_live(peak))
            }
            Err(error) => failure(error).to_owned(),
        };
        live.draw(f, top, LIVE)?;
        text(f, (0, -10), r#"font-size="14" font-weight="bold""#, row.allocator)?;
        text(f, (right, -10), end, &summary)?;
        let below = HEIGHT as isize + 18;
        text(f, (0, below), "", "0")?;
        text(f, (right / 2, below), r#"text-anchor="middle""#, "events, first pass")?;
        text(f, (right, below), end, &self.0.trace.events.to_string())
    }
}
