//! Ordinary host memory on huge pages, which is quick to fill and to register.

use std::sync::Mutex;
use std::thread;

use gpu_core::Device;
use gpu_core::internal::lock;
use gpu_core::sys::Address;
use memmap2::{Advice, MmapMut};

use super::{Cores, has_room, useful_threads};

const PAGE: usize = 4096;
const HUGE_PAGE: usize = 2 << 20;
/// What a thread touches at a time. Less than this is not worth starting one.
const SHARE: usize = 16 << 20;

/// A private mapping, used from its first multiple of a huge page.
#[derive(Debug)]
pub(crate) struct Anonymous {
    address: Address,
    _mapping: MmapMut,
}

impl Anonymous {
    /// `bytes` with every page present, on the NUMA node of `device` if this process may run there.
    /// `None` if that is too little to gain by, or the system refuses.
    pub(crate) fn touched(bytes: usize, device: &Device) -> Option<Self> {
        // Touching more than there is would get the process killed, where the driver may give an error.
        if bytes < HUGE_PAGE || !has_room(bytes as u64)? {
            return None;
        }
        Self::new(bytes, |used| touch(used, Cores::near(device)))
    }

    /// `bytes` of zeros, whose pages come as they are first written. `None` if the system refuses.
    pub(crate) fn untouched(bytes: usize) -> Option<Self> {
        Self::new(bytes, |_| {})
    }

    fn new(bytes: usize, prepare: impl FnOnce(&mut [u8])) -> Option<Self> {
        let mut mapping = MmapMut::map_anon(bytes.checked_add(HUGE_PAGE)?).ok()?;
        // After a fork, a write could otherwise move this process to a copy that the device does not see.
        mapping.advise(Advice::DontFork).ok()?;
        let start = mapping.as_ptr().align_offset(HUGE_PAGE);
        let _ = mapping.advise_range(Advice::HugePage, start, bytes);
        let used = mapping.get_mut(start..start.checked_add(bytes)?)?;
        prepare(used);
        Some(Self { address: used.as_mut_ptr() as Address, _mapping: mapping })
    }

    pub(crate) fn address(&self) -> Address {
        self.address
    }
}

/// Linux takes each page from the node of the thread that first writes it.
fn touch(memory: &mut [u8], near: Option<Cores>) {
    let threads = memory.len().div_ceil(SHARE).min(useful_threads(near.as_ref()));
    let shares = Mutex::new(memory.chunks_mut(SHARE));
    let next = || lock(&shares).next();
    let work = || {
        while let Some(share) = next() {
            // SAFETY: the pointer is from a reference. A plain write of a zero might be left out.
            share
                .iter_mut()
                .step_by(PAGE)
                .for_each(|byte| unsafe { (&raw mut *byte).write_volatile(0) });
        }
    };
    if threads > 1 || near.is_some() {
        thread::scope(|scope| {
            for _ in 0..threads {
                let thread = thread::Builder::new().name("gpu-alloc-touch".to_owned());
                let _ = thread.spawn_scoped(scope, || {
                    near.iter().for_each(Cores::confine_this_thread);
                    work();
                });
            }
        });
    }
    // All of it, if no thread was wanted or none could be started.
    work();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_page_is_touched() {
        for bytes in [PAGE + 1, 2 * SHARE + 5] {
            let mut memory = vec![1; bytes];
            touch(&mut memory, None);
            assert!(memory.chunks(PAGE).all(|page| page[0] == 0));
        }
    }
}
