//! Where in the user's program a call was made.

use std::backtrace::Backtrace;
use std::sync::Arc;

/// Enough to see past one helper function of the user's.
const FRAMES_SHOWN: usize = 3;

const LIBRARIES: [&str; 9] =
    ["sys", "sim", "core", "event", "alloc", "copy", "nccl", "context", "capi"];

/// A backtrace whose symbols are looked up only if a report shows it.
#[derive(Clone, Default)]
pub(crate) struct Site(Option<Arc<Backtrace>>);

impl Site {
    pub(crate) fn capture(wanted: bool) -> Self {
        Self(wanted.then(|| Arc::new(Backtrace::force_capture())))
    }

    /// The innermost frames that are the user's, as `file:line:column` where the build has lines.
    pub(crate) fn frames(&self) -> Vec<String> {
        // The standard library offers frames only as text. The alternate form has whole paths.
        self.0.as_ref().map(|trace| user_frames(&format!("{trace:#}"))).unwrap_or_default()
    }
}

fn user_frames(trace: &str) -> Vec<String> {
    let mut frames: Vec<(&str, Option<&str>)> = Vec::new();
    for line in trace.lines().map(str::trim) {
        match (line.strip_prefix("at "), frames.last_mut()) {
            (Some(place), Some(frame)) => frame.1 = Some(place),
            _ => frames.push((line.split_once(" - ").map_or(line, |(_, name)| name), None)),
        }
    }
    let directory = std::env::current_dir().unwrap_or_default();
    let shorten = |place: &str| {
        let path = std::path::Path::new(place);
        path.strip_prefix(&directory).unwrap_or(path).display().to_string()
    };
    frames
        .into_iter()
        .take_while(|(name, _)| !name.contains("__rust_begin_short_backtrace"))
        .filter_map(|(name, place)| match place {
            Some(place) => is_users_file(place).then(|| shorten(place)),
            None => is_users_symbol(name).then(|| name.to_owned()),
        })
        .take(FRAMES_SHOWN)
        .collect()
}

/// Paths decide where there are any: with line tables alone, inlined frames have bare names.
fn is_users_file(place: &str) -> bool {
    let place = place.replace('\\', "/");
    let standard = ["/rustc/", "/rustlib/src/", "/rust/deps/"];
    if !place.contains(".rs:") || standard.iter().any(|folder| place.contains(folder)) {
        return false;
    }
    let package = place.rsplit_once("/src/").and_then(|(root, _)| root.rsplit('/').next());
    let library = package.and_then(|name| name.strip_prefix("gpu-")?.split('-').next());
    !library.is_some_and(|name| LIBRARIES.contains(&name))
}

fn is_users_symbol(name: &str) -> bool {
    let root = name.trim_start_matches(['<', '&']).split([':', '[']).next().unwrap_or_default();
    let library = root.strip_prefix("gpu_").is_some_and(|name| LIBRARIES.contains(&name));
    name.contains("::") && !library && !["std", "core", "alloc"].contains(&root)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_only_the_users_frames() {
        let trace = "\
           0:     0x1 - std::backtrace::Backtrace::create
                          at /rustc/abc/library/std/src/backtrace.rs:331:13
           1:     0x2 - <gpu_sim::Sim as gpu_sys::Driver>::fill::h01
           2:     0x3 - zeroed<f32>
                          at /registry/src/index/gpu-alloc-chain-0.1.0/src/buffer.rs:9:1
           3:     0x4 - step
                          at /gpu-trainer/src/model.rs:12:5
           4:     0x5 - trainer::main
           5:     0x6 - std::sys::backtrace::__rust_begin_short_backtrace
           6:     0x7 - test::run_test";
        assert_eq!(user_frames(trace), ["/gpu-trainer/src/model.rs:12:5", "trainer::main"]);
    }
}
