//! Borrowed parts of a buffer.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Range, RangeBounds};
use std::sync::Arc;

use bytemuck::Pod;
use gpu_core::internal::{Permit, within};
use gpu_core::sys::Address;
use gpu_core::{Error, Result};
use gpu_event::Event;

use super::mode::Mode;
use super::{ChunksMut, Storage};
use crate::{Kind, OnDevice};

/// Some bytes of a buffer. Whether they may be written is for its holder to know.
#[derive(Clone, Copy)]
pub(super) struct Span<'a> {
    pub(super) storage: &'a Storage,
    pub(super) address: Address,
    pub(super) bytes: usize,
    /// Other parts of the buffer may be written meanwhile, even by other threads.
    pub(super) split: bool,
}

impl<'a> Span<'a> {
    #[inline]
    pub(super) fn whole(storage: &'a Storage, bytes: usize) -> Self {
        Self { storage, address: storage.address(), bytes, split: false }
    }

    /// The addresses, if they are tracked apart from the rest of the buffer.
    #[inline]
    pub(super) fn part(self) -> Option<Range<Address>> {
        self.split.then(|| self.address..self.address + self.bytes as Address)
    }

    /// The elements in `range` out of `len`, and their number.
    pub(super) fn slice<T>(
        self,
        len: usize,
        range: impl RangeBounds<usize>,
    ) -> Result<(Self, usize)> {
        let range = within(range, len)?;
        let address = self.address + (range.start * size_of::<T>()) as Address;
        Ok((Self { address, bytes: range.len() * size_of::<T>(), ..self }, range.len()))
    }

    pub(super) fn describe<T, K: Kind>(
        self,
        name: &str,
        len: usize,
        f: &mut fmt::Formatter<'_>,
    ) -> fmt::Result {
        let (element, device) = (std::any::type_name::<T>(), self.storage.device().ordinal());
        write!(
            f,
            "{name}([{element}; {len}], {} memory of device {device} at {:#x})",
            K::KIND,
            self.address
        )
    }
}

/// How many elements of `U` the span holds.
pub(super) fn cast_len<U>(span: Span<'_>) -> Result<usize> {
    let Span { address, bytes, .. } = span;
    if size_of::<U>() == 0
        || bytes % size_of::<U>() != 0
        || address % align_of::<U>() as Address != 0
    {
        return Err(Error::BadCast { address, bytes, element: std::any::type_name::<U>() });
    }
    Ok(bytes / size_of::<U>())
}

/// A shared borrow of part of a [`Buffer`](super::Buffer), under the same rules as the whole.
#[derive(Clone, Copy)]
pub struct View<'a, T, K = OnDevice> {
    span: Span<'a>,
    pub(super) len: usize,
    marker: PhantomData<(&'a [T], K)>,
}

/// An exclusive borrow of part of a [`Buffer`](super::Buffer), under the same rules as the whole.
///
/// ```compile_fail,E0499
/// # fn f(mut x: gpu_alloc::Buffer<f32>) -> gpu_alloc::Result<()> {
/// let first = x.view_mut(..8)?;
/// let second = x.view_mut(4..)?; // use `split_at_mut` for two at once
/// first.len();
/// # Ok(()) }
/// ```
///
/// ```compile_fail,E0599
/// # fn f(x: gpu_alloc::Buffer<f32>, s: &gpu_alloc::Stream) -> gpu_alloc::Result<()> {
/// x.view(..)?.write_on(s); // a shared view cannot write
/// # Ok(()) }
/// ```
pub struct ViewMut<'a, T, K = OnDevice> {
    span: Span<'a>,
    pub(super) len: usize,
    marker: PhantomData<(&'a mut [T], K)>,
}

macro_rules! view {
    ($name:ident, $mode:ident) => {
        impl<'a, T: Pod, K: Kind> $name<'a, T, K> {
            #[inline]
            pub(super) fn new((span, len): (Span<'a>, usize)) -> Self {
                Self { span, len, marker: PhantomData }
            }

            #[inline]
            pub(super) fn span(&self) -> Span<'a> {
                self.span
            }

            /// Narrows it to the elements in `range`, for as long as the original borrow.
            pub fn narrow(self, range: impl RangeBounds<usize>) -> Result<Self> {
                self.span.slice::<T>(self.len, range).map(Self::new)
            }

            /// Itself, if `L` is its kind. This lets generic code do what only some kinds can.
            #[inline]
            pub fn of_kind<L: Kind>(self) -> Result<$name<'a, T, L>> {
                if K::KIND != L::KIND {
                    return Err(Error::WrongKind { expected: L::KIND, found: K::KIND });
                }
                Ok($name::new((self.span, self.len)))
            }

            /// The same bytes as elements of another type, which must be whole and aligned.
            pub fn cast<U: Pod>(self) -> Result<$name<'a, U, K>> {
                Ok($name::new((self.span, cast_len::<U>(self.span)?)))
            }

            /// Lets the host wait for `event` rather than for the stream that it was recorded on.
            ///
            /// # Safety
            ///
            /// One `read_on` of this view, or for an exclusive view its last use, must have been for that
            /// stream, with all of its work before the event. This may be called once for it.
            #[doc(hidden)]
            pub unsafe fn ends_at(&self, event: &Arc<Event>) -> Result<()> {
                self.span.storage.note_end(Mode::$mode, self.span.part(), event)
            }
        }

        impl<T: Pod, K: Kind> fmt::Debug for $name<'_, T, K> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.span.describe::<T, K>(stringify!($name), self.len, f)
            }
        }
    };
}

view!(View, Read);
view!(ViewMut, Write);

#[cfg(feature = "cudarc")]
impl<T, K> View<'_, T, K> {
    /// Whether a graph may replay work on its buffer.
    pub(crate) fn is_in_graph(&self) -> Result<bool> {
        self.span.storage.is_in_graph()
    }
}

impl<T: Pod, K: Kind> ViewMut<'_, T, K> {
    /// As `split_at_mut`, for as long as the original borrow.
    pub fn into_split_at(self, middle: usize) -> Result<(Self, Self)> {
        let span = Span { split: true, ..self.span };
        let halves = (span.slice::<T>(self.len, ..middle)?, span.slice::<T>(self.len, middle..)?);
        Ok((Self::new(halves.0), Self::new(halves.1)))
    }
}

impl<'a, T: Pod, K: Kind> ViewMut<'a, T, K> {
    /// As `chunks_mut`, for as long as the original borrow.
    pub fn into_chunks(self, len: usize) -> Result<ChunksMut<'a, T, K>> {
        if len == 0 {
            return Err(Error::EmptyChunks);
        }
        let (span, total) = (Span { split: true, ..self.span }, self.len);
        Ok(ChunksMut::new(span, total, len))
    }
}

/// A buffer or a view, for functions that read either.
pub trait AsView<T: Pod> {
    /// Where the memory lives.
    type Kind: Kind;

    /// Borrows all of it.
    fn as_view(&self) -> View<'_, T, Self::Kind>;
}

/// A buffer or an exclusive view, for functions that write either.
pub trait AsViewMut<T: Pod>: AsView<T> {
    /// Borrows all of it exclusively.
    fn as_view_mut(&mut self) -> ViewMut<'_, T, Self::Kind>;
}

/// Permission to use memory on one stream. Queue the work before this goes out of scope: the borrow
/// is what keeps a conflicting use from being fenced too early. It also keeps a [`Region`](crate::Region)
/// from sleeping. Nothing else happens on drop.
///
/// It does not cover work in a capture that another library begins afterwards, which may replay later.
#[derive(Debug)]
pub struct Access<'a> {
    address: Address,
    bytes: usize,
    /// It has no lifetime, so its drop does not prolong the borrow.
    _permit: Option<Permit>,
    borrow: PhantomData<&'a ()>,
}

impl<'a> Access<'a> {
    #[inline]
    pub(super) fn new(span: Span<'a>, permit: Option<Permit>) -> Self {
        Self { address: span.address, bytes: span.bytes, _permit: permit, borrow: PhantomData }
    }

    /// Its address and its permit, for a holder that keeps the buffer borrowed by other means.
    #[cfg(feature = "cudarc")]
    pub(crate) fn detached(self) -> (Address, Option<Permit>) {
        (self.address, self._permit)
    }

    /// The first byte, for a kernel argument or a library call.
    #[inline]
    pub fn address(&self) -> Address {
        self.address
    }

    /// The length.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}
