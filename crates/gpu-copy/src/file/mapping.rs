//! Writing a file on tmpfs from several threads at once.
//!
//! `write` holds the file's lock while it allocates and fills pages, so a second thread gains nothing.
//! Stores through a mapping take no such lock. But a store that finds the file system full raises
//! `SIGBUS`, so each range gets its pages first, from a call that can fail.

#[cfg(target_os = "linux")]
pub(super) use linux::Mapping;
#[cfg(not(target_os = "linux"))]
pub(super) use other::Mapping;

#[cfg(target_os = "linux")]
mod linux {
    use std::fs::File;
    use std::ops::Range;
    use std::os::fd::AsRawFd;
    use std::ptr;

    use crate::file::system;

    /// A shorter file is not worth the calls.
    const LEAST_BYTES: u64 = 1 << 20;

    /// The start of a file, mapped for writing.
    pub(in crate::file) struct Mapping<'a> {
        file: &'a File,
        address: usize,
        bytes: usize,
        page: usize,
    }

    impl<'a> Mapping<'a> {
        /// Maps the first `bytes` of `file`, and extends it to that, if that is the faster way.
        ///
        /// # Safety
        ///
        /// Nothing else may change the file or its length while the mapping lives.
        pub(in crate::file) unsafe fn new(file: &'a File, bytes: u64) -> Option<Self> {
            if bytes < LEAST_BYTES || !system::is_in_memory(file) {
                return None;
            }
            if file.metadata().ok()?.len() < bytes {
                file.set_len(bytes).ok()?;
            }
            let (bytes, access) = (bytes.try_into().ok()?, libc::PROT_READ | libc::PROT_WRITE);
            // SAFETY: the system picks addresses that nothing uses.
            let (address, page) = unsafe {
                let (anywhere, descriptor) = (ptr::null_mut(), file.as_raw_fd());
                let address = libc::mmap(anywhere, bytes, access, libc::MAP_SHARED, descriptor, 0);
                (address, libc::sysconf(libc::_SC_PAGESIZE) as usize)
            };
            (address != libc::MAP_FAILED).then(|| Self {
                file,
                address: address as usize,
                bytes,
                page,
            })
        }

        /// Writes `from` at `offset`, or says that it cannot. `write` then finds the cause.
        ///
        /// # Safety
        ///
        /// No other thread may write the same bytes meanwhile.
        pub(in crate::file) unsafe fn try_write(&self, from: &[u8], offset: u64) -> bool {
            if offset + from.len() as u64 > self.bytes as u64 {
                return false;
            }
            let (start, end) =
                (self.address + offset as usize, self.address + offset as usize + from.len());
            let advise = |pages: Range<usize>, advice| {
                // SAFETY: the pages are within the mapping, and neither advice changes a byte of a file.
                pages.is_empty()
                    || unsafe { libc::madvise(pages.start as _, pages.len(), advice) } == 0
            };
            let populated = advise(start - start % self.page..end, libc::MADV_POPULATE_WRITE);
            // SAFETY: the range is within the mapping, and this thread's as the caller promises.
            if !populated && !unsafe { self.allocate(offset as usize, from.len()) } {
                return false;
            }
            // SAFETY: as above. Its pages exist, and the file keeps its length.
            unsafe { (start as *mut u8).copy_from_nonoverlapping(from.as_ptr(), from.len()) };
            if populated {
                // The threads share the unmapping, which would take one of them a fifth of the time at the end.
                advise(
                    start.next_multiple_of(self.page)..end - end % self.page,
                    libc::MADV_DONTNEED,
                );
            }
            true
        }

        /// Gives a range its pages where they cannot be populated, as under gVisor and Linux before 5.14, and says whether
        /// it has them all.
        ///
        /// # Safety
        ///
        /// The range must be within the mapping, and this thread's to write.
        unsafe fn allocate(&self, offset: usize, bytes: usize) -> bool {
            let (descriptor, at) =
                (self.file.as_raw_fd(), (self.address + offset) as *mut libc::c_void);
            // SAFETY: as the caller promises. Neither call changes a byte outside the range.
            unsafe {
                // gVisor's `fallocate` clears new pages
                // under the file's lock. A read at the end of the file makes it account for the pages
                // of the destination without that, which leaves `fallocate` only to confirm them.
                libc::pread(descriptor, at, bytes, self.bytes as _);
                libc::fallocate(descriptor, 0, offset as _, bytes as _) == 0
            }
        }
    }

    impl Drop for Mapping<'_> {
        fn drop(&mut self) {
            // SAFETY: the mapping is this value's own, and no reference into it exists.
            unsafe { libc::munmap(self.address as *mut libc::c_void, self.bytes) };
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod other {
    use std::fs::File;
    use std::marker::PhantomData;

    pub(in crate::file) struct Mapping<'a>(PhantomData<&'a File>);

    impl<'a> Mapping<'a> {
        pub(in crate::file) unsafe fn new(_: &'a File, _: u64) -> Option<Self> {
            None
        }

        pub(in crate::file) unsafe fn try_write(&self, _: &[u8], _: u64) -> bool {
            false
        }
    }
}
