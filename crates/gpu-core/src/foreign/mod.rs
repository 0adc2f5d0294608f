//! Keeping out of *foreign* captures: those that another library has begun on a stream.
//!
//! Such a graph would use memory at times that nothing here can know of, and keep none of it alive.
//! So work on the stream is refused, and cleanup that needs the stream is deferred.
//!
//! Only a *shared* stream, whose handle other code has, can be in one. For any other stream each
//! check here is one load. The check and the call that it guards are two driver calls, so another
//! thread can still begin a capture between them.

mod deferred;
mod relaxed;
mod watched;

use std::cell::Cell;

pub use deferred::AfterCaptures;
pub(crate) use deferred::Deferred;
pub use relaxed::RelaxedMode;
pub(crate) use watched::Watched;

use crate::internal::twice;
use crate::{GraphError, Result, Stream};

thread_local! {
    static LAUNCH: Cell<Launch> = const { Cell::new(Launch::None) };
}

/// The launch or copy whose buffers this thread is binding, by the index of its stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Launch {
    None,
    Unchecked(usize),
    Checked(usize),
}

impl Stream {
    /// Fails if another library is capturing this stream. `what` is the thing refused.
    ///
    /// It asks the driver only if other code has the stream's handle, and otherwise costs one load.
    #[doc(hidden)]
    #[inline]
    pub fn expect_no_foreign_capture(&self, what: &'static str) -> Result<()> {
        if self.is_shared() { self.ask_for_foreign_capture(what) } else { Ok(()) }
    }

    /// Whether another library is capturing this stream. It is for cleanup, so a stream that the
    /// driver will not answer for counts as not capturing: the cleanup then meets that error itself.
    #[doc(hidden)]
    pub fn in_foreign_capture(&self) -> bool {
        self.is_shared()
            && self.as_capture().is_none()
            && twice(|| self.is_capturing()).unwrap_or(false)
    }

    /// The checks before work that uses memory: [`expect_not_target`](Self::expect_not_target) and
    /// [`expect_no_foreign_capture`](Self::expect_no_foreign_capture).
    ///
    /// It may [run deferred cleanup](Self::run_deferred), so call it with no lock held.
    #[doc(hidden)]
    #[inline]
    pub fn admit_work(&self, what: &'static str) -> Result<()> {
        self.expect_not_target()?;
        if self.is_shared() { self.admit_shared_work(what) } else { Ok(()) }
    }

    #[inline(never)]
    fn admit_shared_work(&self, what: &'static str) -> Result<()> {
        let launch = LAUNCH.get();
        if launch == Launch::Checked(self.index()) {
            return Ok(());
        }
        self.watch();
        self.run_deferred();
        self.ask_for_foreign_capture(what)?;
        if launch == Launch::Unchecked(self.index()) {
            LAUNCH.set(Launch::Checked(self.index()));
        }
        Ok(())
    }

    #[inline(never)]
    fn ask_for_foreign_capture(&self, what: &'static str) -> Result<()> {
        // Frees pass through here, and would leak on a single failure.
        if self.as_capture().is_none() && twice(|| self.is_capturing())? {
            return Err(GraphError::ForeignCapture { what }.into());
        }
        Ok(())
    }
}

/// While it lives, this thread asks the driver about a stream once for all of a call's buffers.
#[derive(Debug)]
pub struct OneCheck(Launch);

impl OneCheck {
    /// `None` where no question is asked anyway.
    #[inline]
    pub fn of(stream: &Stream) -> Option<Self> {
        stream.is_shared().then(|| Self(LAUNCH.replace(Launch::Unchecked(stream.index()))))
    }
}

impl Drop for OneCheck {
    #[inline]
    fn drop(&mut self) {
        LAUNCH.set(self.0);
    }
}
