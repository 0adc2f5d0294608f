//! What the environment asks for. It is read once.

use std::env;
use std::path::PathBuf;
use std::sync::LazyLock;

use crate::report::say;

pub(crate) struct Settings {
    pub(crate) memory: bool,
    pub(crate) copies: bool,
    /// Whether the heap serves allocations in a capture.
    pub(crate) graphs: bool,
    pub(crate) report: bool,
    pub(crate) log: Option<PathBuf>,
    /// The files by which `gpurt run` learns that something was served.
    pub(crate) served: Vec<PathBuf>,
}

pub(crate) static SETTINGS: LazyLock<Settings> = LazyLock::new(|| Settings {
    memory: switch("GPURT_RUN_MEMORY", true),
    copies: switch("GPURT_RUN_COPIES", true),
    graphs: switch("GPURT_RUN_GRAPHS", true),
    report: switch("GPURT_RUN_REPORT", false),
    log: env::var_os("GPURT_RUN_LOG").filter(|path| !path.is_empty()).map(PathBuf::from),
    served: env::var_os("GPURT_RUN_SERVED").iter().flat_map(env::split_paths).collect(),
});

fn switch(name: &str, default: bool) -> bool {
    match env::var_os(name).filter(|value| !value.is_empty()) {
        None => default,
        Some(value) if value == "1" => true,
        Some(value) if value == "0" => false,
        // Whoever sets a part's variable at all most likely wants it off.
        Some(value) => {
            say(format_args!("{name} is {value:?}, which is not 0 or 1, and counts as 0"));
            false
        }
    }
}
