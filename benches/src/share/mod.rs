//! Memory that real processes share: a restart that attaches, and a hand-over.

mod hand_over;
mod restart;

use std::env;
use std::path::Path;
use std::process::{Child, Command};

use anyhow::{Result, bail};

use crate::harness::Group;

pub(crate) const GROUPS: &[Group] = &[
    Group { prefixes: &["share/restart"], run: restart::run },
    Group { prefixes: &["share/hand-over"], run: hand_over::run },
];

/// Tells this program to play a part in one of these rows: `PART FOLDER`.
const VARIABLE: &str = "GPURT_BENCH_SHARE";

/// Plays a part, if that is what this process was started for.
pub(crate) fn run_as_part() -> Option<Result<()>> {
    let setting = env::var(VARIABLE).ok()?;
    let (part, folder) = setting.split_once(' ')?;
    Some((|| match part {
        "attach" => restart::attach(folder.as_ref()),
        "load" => restart::load(folder.as_ref()),
        "echo" => hand_over::echo(folder.as_ref()),
        _ => bail!("there is no part {part:?}"),
    })())
}

/// `program`, with the usual limit of descriptors.
fn limited(program: impl AsRef<Path>) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", r#"ulimit -n 1024 && exec "$0" "$@""#]).arg(program.as_ref());
    command
}

fn part(part: &str, folder: &Path) -> Result<Command> {
    let mut command = limited(env::current_exe()?);
    command.env(VARIABLE, format!("{part} {}", folder.display()));
    Ok(command)
}

/// A process that ends with the row.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        _ = (self.0.kill(), self.0.wait());
    }
}
