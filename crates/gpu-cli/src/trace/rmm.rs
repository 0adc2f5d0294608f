//! RMM's log: `Thread,Time,Action,Pointer,Size,Stream`.

use std::io::BufRead;

use anyhow::{Context, Result, bail, ensure};

use super::Trace;
use super::builder::{Builder, Event};
use super::fields::{handle, shown, size, split};

const LONGEST_LINE: usize = 64 << 10;
/// Bounds the lines that hold no event.
const MOST_LINES: u64 = 100_000_000;
/// How many lines of other text may stand above the header.
const MOST_TITLES: usize = 50;
const DELIMITERS: [char; 4] = [',', ';', '\t', '|'];

/// Where the cells that matter are.
#[derive(Clone, Copy)]
struct Layout {
    delimiter: char,
    action: usize,
    pointer: usize,
    size: usize,
    stream: Option<usize>,
}

enum Action {
    Allocate,
    Free,
    Failure,
}

fn action(text: &str) -> Option<Action> {
    let names = [
        ("allocate", Action::Allocate),
        ("free", Action::Free),
        ("allocate failure", Action::Failure),
    ];
    names.into_iter().find(|(name, _)| text.eq_ignore_ascii_case(name)).map(|(_, action)| action)
}

impl Layout {
    fn from_header(line: &str) -> Option<Self> {
        DELIMITERS.into_iter().find_map(|delimiter| {
            let column = |name| split(line, delimiter).position(|c| c.eq_ignore_ascii_case(name));
            let (action, pointer, size) = (column("action")?, column("pointer")?, column("size")?);
            Some(Self { delimiter, action, pointer, size, stream: column("stream") })
        })
    }

    /// For a log that has lost its header, and so has RMM's own order.
    fn from_event(line: &str) -> Option<Self> {
        let fits = |&delimiter: &char| split(line, delimiter).nth(2).and_then(action).is_some();
        let delimiter = DELIMITERS.into_iter().find(fits)?;
        Some(Self { delimiter, action: 2, pointer: 3, size: 4, stream: Some(5) })
    }

    fn add(self, line: &str, builder: &mut Builder) -> Result<()> {
        let cells: Vec<_> = split(line, self.delimiter).collect();
        let cell = |index: usize, name: &str| {
            let cell = cells.get(index).copied().filter(|cell| !cell.is_empty());
            cell.with_context(|| format!("there is no {name} in {}", shown(line)))
        };
        let event = || -> Result<Event> {
            let stream = |index| handle("stream", cell(index, "stream")?);
            Ok(Event {
                pointer: handle("pointer", cell(self.pointer, "pointer")?)?,
                bytes: size(cell(self.size, "size")?, self.delimiter)?,
                stream: self.stream.map_or(Ok(0), stream)?,
            })
        };
        let name = cell(self.action, "action")?;
        match action(name) {
            Some(Action::Allocate) => builder.allocate(event()?)?,
            Some(Action::Free) => builder.free(event()?)?,
            Some(Action::Failure) => builder.failure(),
            // Logs that were joined repeat their header.
            None if name.eq_ignore_ascii_case("action") => {}
            None => bail!("the action {} is not allocate, free or allocate failure", shown(name)),
        }
        Ok(())
    }
}

pub(super) fn read(input: impl BufRead) -> Result<Trace> {
    let mut lines = Lines { input, line: Vec::new(), number: 0, after_return: false };
    let mut builder = Builder::default();
    let mut layout = None;
    let mut titles = Vec::new();
    while lines.advance().with_context(|| format!("line {}", lines.number))? {
        let (line, number) = (String::from_utf8_lossy(&lines.line), lines.number);
        let blank =
            |c: char| c.is_whitespace() || c == '"' || c == '\x1a' || DELIMITERS.contains(&c);
        // A spreadsheet's error, such as #N/A, may start a real event.
        let remark =
            line.strip_prefix('#').is_some_and(|rest| !rest.starts_with(char::is_uppercase));
        if remark || line.chars().all(blank) {
            continue;
        }
        if layout.is_none() {
            layout = Layout::from_header(&line);
        }
        if layout.is_none() {
            layout = Layout::from_event(&line);
            if layout.is_none() {
                titles.push((number, shown(&line)));
            }
            // With no header below it, such a line may be a damaged event.
            if titles.len() > MOST_TITLES || layout.is_some() && !titles.is_empty() {
                layout = None;
                break;
            }
        }
        if let Some(layout) = layout {
            layout.add(&line, &mut builder).with_context(|| format!("line {number}"))?;
        }
    }
    if let (None, Some((number, text))) = (layout, titles.first()) {
        bail!(
            "line {number}: {text} is neither an event of an RMM log nor a header with the \
             columns Action, Pointer and Size"
        );
    }
    builder.finish()
}

/// Lines of bounded length that end in LF, CRLF or CR.
struct Lines<R> {
    input: R,
    line: Vec<u8>,
    number: u64,
    after_return: bool,
}

impl<R: BufRead> Lines<R> {
    fn advance(&mut self) -> Result<bool> {
        self.line.clear();
        self.number += 1;
        if self.after_return && self.input.fill_buf()?.first() == Some(&b'\n') {
            self.input.consume(1);
        }
        loop {
            let ready = self.input.fill_buf()?;
            if ready.is_empty() {
                return Ok(!self.line.is_empty());
            }
            let end = ready.iter().position(|&byte| byte == b'\n' || byte == b'\r');
            let length = end.unwrap_or(ready.len());
            ensure!(self.number <= MOST_LINES, "more than the limit of {MOST_LINES} lines");
            self.line.extend(&ready[..length]);
            ensure!(self.line.len() <= LONGEST_LINE, "it is longer than the limit of 64 KiB");
            self.after_return = ready.get(length) == Some(&b'\r');
            self.input.consume(length + usize::from(end.is_some()));
            if end.is_some() {
                return Ok(true);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::trace::Op::*;
    use crate::trace::tests::parse;

    const HEADER: &str = "Thread,Time,Action,Pointer,Size,Stream\n";
    const EVENTS: &str = "1,00:01.5,allocate,0xa0,3072,0x0\n1,00:01.6,allocate,0xb0,50,0x7f\n\
                          1,00:01.7,free,0xa0,3072,0x7f\n1,00:01.8,allocate,0xa0,10,(nil)\n";

    #[test]
    fn pointers_become_slots_and_leftovers_are_freed() {
        let trace = parse(format!("{HEADER}{EVENTS}")).unwrap();
        let ops = [
            Allocate { slot: 0, stream: 0, bytes: 3072 },
            Allocate { slot: 1, stream: 1, bytes: 50 },
            FreeOn { slot: 0, stream: 1, bytes: 3072 },
            Allocate { slot: 0, stream: 0, bytes: 10 },
            Free { slot: 0, bytes: 10 },
            Free { slot: 1, bytes: 50 },
        ];
        assert_eq!(trace.ops, ops);
        assert_eq!((trace.events, trace.slots, trace.streams, trace.peak_live), (4, 2, 2, 3122));
    }

    #[test]
    fn the_way_it_was_saved_does_not_matter() {
        let log = format!("{HEADER}{EVENTS}");
        let each = |change: fn(&str) -> String| log.lines().map(|l| change(l) + "\n").collect();
        let forms = [
            EVENTS.to_owned(),
            log.trim_end().to_owned(),
            log.to_uppercase(),
            log.replace("\n1,", "\n#N/A,"),
            log.replace('\n', "\r\n"),
            log.replace('\n', "\r"),
            log.replace('\n', ",,\n,,,,,\n\n"),
            log.replace(',', "\t"),
            log.replace(',', " , "),
            log.replace("3072", "\"3,072\""),
            format!("sep=;\nMy job, Monday\n\n{}", log.replace(',', ";").replace('.', ",")),
            format!("{HEADER}# a remark\n{log}"),
            each(|line| format!("\"{}\"", line.replace(',', "\",\""))),
            each(|line| line.rsplit(',').collect::<Vec<_>>().join(",")),
        ];
        for form in forms {
            assert_eq!(parse(&form), parse(&log), "{form}");
        }
    }

    #[test]
    fn what_cannot_be_replayed_is_counted() {
        let extra = "1,0,free,0xc0,8,0\n1,0,free,0xd0,8,0\n1,0,allocate failure,(nil),99,0\n\
                     1,0,allocate,(nil),0,0\n1,0,allocate,0x0,0,0\n1,0,free,(nil),0,0\n";
        let trace = parse(format!("{extra}{EVENTS}")).unwrap();
        assert_eq!((trace.events, trace.unknown_frees, trace.peak_live), (4, 2, 3122));
        let counts: Vec<_> = trace.notes.iter().map(|note| &note[note.len() - 3..]).collect();
        assert_eq!(counts, [": 2", ": 1", ": 3"]);
    }

    #[test]
    fn a_broken_line_gets_its_number_and_cause() {
        let long = "x".repeat(70_000);
        let cases = [
            ("1,0,borrow,0xc0,8,0", "the action \"borrow\""),
            ("1,0,free,0xZZ,8,0", "the pointer \"0xZZ\""),
            ("1,0,allocate,0xc0,-8,0", "the size \"-8\""),
            ("1,0,allocate,0xc0,8", "there is no stream"),
            ("1,0,allocate,0xb0,8,0", "0xb0 is allocated again"),
            ("1,0,allocate,0xc0,18446744073709551615,0", "18446744073709551615 more bytes"),
            ("\x1b[2J", "there is no action in \"\\u{1b}[2J\""),
            (&long, "it is longer than"),
        ];
        for (line, cause) in cases {
            let error = parse(format!("{HEADER}\n{EVENTS}{line}\n").replace('\n', "\r\n"));
            let error = error.unwrap_err();
            assert!(error.starts_with(&format!("line 7: {cause}")), "{error}");
        }
    }

    #[test]
    fn what_is_no_log_is_refused() {
        for text in [format!("cate,0x90,8,0\n{EVENTS}"), "prose\n".repeat(99), "{}".to_owned()] {
            assert!(parse(&text).unwrap_err().starts_with("line 1: "), "{text}");
        }
        assert_eq!(parse(""), Err("there is no allocation to replay".to_owned()));
        assert_eq!(parse(HEADER), parse(""));
        let streams: String = (1..5000).map(|n| format!("1,0,allocate,{n},8,{n}\n")).collect();
        assert_eq!(parse(streams).unwrap_err(), "line 4097: more than the limit of 4096 streams");
    }
}
