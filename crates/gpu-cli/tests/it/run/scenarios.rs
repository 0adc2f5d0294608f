//! Running the client's scenarios so that one failure hides no other.
//!
//! The client prints a line as it enters each *step*: a scenario, or its exit. A step that fails or
//! passes its deadline ends that process, and a new one goes on with the scenarios after it.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use super::Stage;

const MARK: &str = "step: ";
const START: &str = "the start";

/// What the processes of one command did.
#[derive(Default)]
pub(super) struct Outcome {
    /// Each step that failed, with its command and what it printed.
    pub(super) failures: Vec<String>,
    /// All that was printed, on either stream.
    pub(super) said: String,
}

impl Stage {
    /// Runs the command that `make` gives, with `scenarios` as its last arguments. Each step has
    /// `deadline`, and the start twice that, since the driver starts one process at a time.
    pub(super) fn try_each(
        &self,
        make: impl Fn() -> Command,
        scenarios: &str,
        deadline: Duration,
    ) -> Outcome {
        let (mut outcome, mut left) = (Outcome::default(), Vec::from_iter(scenarios.split(' ')));
        loop {
            let mut command = make();
            let words = Vec::from_iter(command.get_args().map(|word| word.display().to_string()));
            let name = format!("{} {}", command.get_program().display(), words.join(" "));
            let (said, end) = self.watch(command.args(&left), &name, deadline);
            outcome.said += &said;
            let Err(end) = end else { return outcome };
            let (step, since) = last_step(&said);
            outcome.failures.push(format!("{step} of `{name}` {end}:\n{since}"));
            match left.iter().position(|&scenario| scenario == step) {
                Some(failed) if failed + 1 < left.len() => drop(left.drain(..=failed)),
                _ => return outcome,
            }
        }
    }

    /// Gives what one process printed, and how it ended if not well. It prints the time of each step.
    fn watch(
        &self,
        command: &mut Command,
        name: &str,
        deadline: Duration,
    ) -> (String, Result<(), String>) {
        // A pipe would be kept open by a child that hangs.
        let log = tempfile::NamedTempFile::new_in(&self.folder).unwrap();
        let [out, err] = [(); 2].map(|()| log.as_file().try_clone().unwrap());
        let read = || String::from_utf8_lossy(&fs::read(&log).unwrap()).into_owned();
        command.stdin(Stdio::null()).stdout(out).stderr(err).process_group(0);
        let mut child = command.spawn().unwrap();
        let (mut step, mut since, mut times) = (START.to_owned(), Instant::now(), String::new());
        let end = loop {
            let (status, said) = (child.try_wait().unwrap(), read());
            let (now, time) = (last_step(&said).0, since.elapsed());
            let is_late = now == step && time > deadline * if step == START { 2 } else { 1 };
            if now != step || status.is_some() || is_late {
                times += &format!(", {step} {time:.1?}");
                (step, since) = (now.to_owned(), Instant::now());
            }
            match status {
                Some(status) if status.success() => break Ok(()),
                Some(status) => break Err(format!("ended with {status}")),
                None if is_late => {
                    // SAFETY: the group is that of this test's own child, which has not been reaped.
                    unsafe { libc::kill(-(child.id() as libc::pid_t), libc::SIGKILL) };
                    child.wait().unwrap();
                    break Err(format!("had not ended after {time:.1?}"));
                }
                None => thread::sleep(Duration::from_millis(10)),
            }
        };
        println!("{name}{times}");
        (read(), end)
    }
}

/// The step that a process has reached, and what it has printed since.
fn last_step(said: &str) -> (&str, &str) {
    let whole_lines = &said[..said.rfind('\n').map_or(0, |end| end + 1)];
    let start = whole_lines.rfind(MARK).map(|start| start + MARK.len());
    start.and_then(|start| said[start..].split_once('\n')).unwrap_or((START, said))
}

#[test]
fn a_step_that_fails_or_hangs_is_named_and_the_rest_run() {
    let stage = Stage::bare();
    let run = |scenarios, seconds| {
        let script = r#"for it; do echo "step: $it"; echo "in $it" >&2; case $it in
            fails) exit 3;; hangs) sleep 600;; esac; done"#;
        let make = || {
            let mut shell = Command::new("sh");
            shell.args(["-c", script, "sh"]);
            shell
        };
        stage.try_each(make, scenarios, Duration::from_secs(seconds))
    };
    let Outcome { failures, said } = run("first fails last", 60);
    assert!(failures.len() == 1 && said.ends_with("in last\n"), "{said}");
    assert!(failures[0].starts_with("fails of") && failures[0].ends_with("3:\nin fails\n"));
    // On a loaded machine it may be the start that is late.
    assert!(run("hangs", 1).failures[0].contains("had not ended after"));
}
