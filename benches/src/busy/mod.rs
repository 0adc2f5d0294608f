//! The heap and copies beside queued work, other threads and a nearly full device.
//!
//! A replay on idle streams hides what these rows show, since a wait between streams costs nothing
//! there. The baseline is the driver's pool unless a module names another.

mod adaptors;
mod awaiting;
mod bench;
mod churn;
mod copies;
mod graphs;
mod growth;
mod inversion;
mod large;
mod measure;
mod overlap;
mod pinned;
mod raw_streams;
mod serving;
#[cfg(test)]
mod smoke;
mod streams;
mod survivors;
mod work;

use bench::Bench;

use crate::harness::Group;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;

macro_rules! subjects {
    ($($prefix:literal => $run:path,)*) => {
        pub(crate) const GROUPS: &[Group] =
            &[$(Group { prefixes: &[$prefix], run: |rows| $run(&Bench::on_gpu()?, rows) }),*];

        #[cfg(test)]
        const SUBJECTS: &[(&str, smoke::Subject)] = &[$(($prefix, $run)),*];
    };
}

subjects! {
    "busy/overlap/" => overlap::run,
    "busy/inversion/" => inversion::run,
    "busy/raw-streams/" => raw_streams::run,
    "busy/growth/" => growth::run,
    "busy/churn/" => churn::run,
    "busy/streams/" => streams::run,
    "busy/survivors/" => survivors::run,
    "busy/pinned/" => pinned::run,
    "busy/large/" => large::run,
    "busy/graphs/" => graphs::run,
    "busy/adaptors/" => adaptors::run,
    "busy/copy/" => copies::run,
    "busy/await/" => awaiting::run,
    "serve/step-beside-offload" => serving::offload,
    "serve/grow" => serving::grow,
}
