//! Shareable tensors that are still being filled.

use std::ops::Deref;

use gpu_alloc::AsViewMut;

use super::{Published, Tensors};
use crate::segment::Segment;
use crate::{Device, Element, Entry, Error, Layout, Listener, Result, ViewMut};

/// Tensors that no other process can see yet. They start as zeros.
#[derive(Debug)]
pub struct Draft(Tensors);

impl Layout {
    /// Takes memory for these tensors, on a page of their own, and blocks until it has been cleared.
    /// `GPURT_MEMORY_LIMIT` applies to each layout by itself.
    pub fn allocate(&self, device: &Device) -> Result<Draft> {
        let segment = Segment::create(device, self.bytes())?;
        // SAFETY: the segment is new, idle and large enough.
        unsafe { Tensors::new(segment, self.clone()) }.map(Draft)
    }
}

impl Draft {
    /// The tensor called `name`, whose type must be `T`, for writing.
    pub fn view_mut<T: Element>(&mut self, name: &str) -> Result<ViewMut<'_, T>> {
        let Tensors { layout, buffers, .. } = &mut self.0;
        let position = layout.position(name)?;
        layout.entries()[position].expect::<T>()?;
        Ok(buffers[position].as_view_mut().cast()?)
    }

    /// The bytes of every tensor, for writing at the same time.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (&Entry, ViewMut<'_, u8>)> {
        let Tensors { layout, buffers, .. } = &mut self.0;
        layout.entries().iter().zip(buffers.iter_mut().map(AsViewMut::as_view_mut))
    }

    /// Blocks until all work on the tensors has run, maps them read-only, and answers callers on a thread
    /// of its own. A graph that uses any of them must have been dropped.
    ///
    /// ```compile_fail,E0505
    /// # use gpu_share::*;
    /// # fn f(mut draft: Draft, listener: Listener, stream: &Stream) -> Result<()> {
    /// let mut weight = draft.view_mut::<f32>("weight")?;
    /// let published = draft.publish(listener)?;
    /// weight.fill_bytes(0, stream)?;
    /// # Ok(()) }
    /// ```
    pub fn publish(mut self, listener: Listener) -> Result<Published> {
        let Tensors { layout, buffers, segment, .. } = &mut self.0;
        for (entry, buffer) in layout.entries().iter().zip(buffers) {
            if buffer.is_held_by_a_graph()? {
                return Err(Error::InGraph { name: entry.name().to_owned() });
            }
            buffer.write_on(segment.home())?;
        }
        segment.home().synchronize()?;
        // SAFETY: every write has run, no graph can make another, and `Tensors` gives only shared views.
        unsafe { segment.allow_only_reads() }?;
        Published::new(self.0, listener)
    }
}

impl Deref for Draft {
    type Target = Tensors;

    fn deref(&self) -> &Tensors {
        &self.0
    }
}
