//! What the driver takes back from a process that has ended.

use super::{Source, on_host};
use crate::state::State;

impl State {
    /// Frees the device memory of one context. Host memory stays, since the test's own code may still
    /// hold pointers to it.
    pub(crate) fn free_context(&mut self, device: u32) {
        let regions = self.memory.regions.iter().filter(|(_, region)| region.device == device);
        let regions: Vec<_> = regions
            .filter(|(_, region)| !on_host(region.physical) && region.freed.is_none())
            .map(|(&start, region)| (start, matches!(region.source, Source::Device)))
            .collect();
        for (start, plain) in regions {
            if plain {
                self.finish_free(start);
            } else if matches!(self.memory.regions[&start].source, Source::Mapping(..)) {
                self.memory.regions.remove(&start);
            }
        }
        let pages = self.memory.pages.iter();
        let pages = pages.filter(|(_, page)| page.device == device && !on_host(page.physical));
        let pages: Vec<_> = pages.map(|(&handle, _)| handle).collect();
        pages.into_iter().for_each(|handle| self.abandon_page(handle));
    }
}
