//! What can be copied from and to.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::sync::Arc;

use bytemuck::Pod;
use gpu_alloc::{
    AsView, AsViewMut, Buffer, HostVisible, Kind, Managed, MemoryKind, OnDevice, Pinned, View,
    ViewMut,
};
use gpu_core::sys::Address;
use gpu_core::{Device, Stream};

use crate::Result;
use crate::transfer::Progress;

/// Elements that a copy can read: a slice, array, `Vec` or boxed slice, a buffer or view of any
/// kind, or a reference or `Arc` to one of those.
pub trait Source<T: Pod>: sealed::Readable<T> {}

/// Elements that a copy can write: a [`Source`] other than a shared view, a reference or an `Arc`.
///
/// A copy cannot have the same memory at both ends; use [`copy_within`](crate::copy_within) or `split_at_mut` for
/// parts of one buffer.
///
/// ```compile_fail,E0502
/// # fn f(mut x: gpu_copy::Buffer<u8>, stream: &gpu_copy::Stream) -> gpu_copy::Result<()> {
/// gpu_copy::copy(&x.view(..8)?, &mut x.view_mut(4..12)?, stream)?;
/// # Ok(()) }
/// ```
///
/// ```compile_fail,E0277
/// # fn f(x: gpu_copy::Buffer<u8>, stream: &gpu_copy::Stream) -> gpu_copy::Result<()> {
/// gpu_copy::copy(&[0u8; 8], &mut x.view(..8)?, stream)?; // a shared view cannot be written
/// # Ok(()) }
/// ```
///
/// ```compile_fail,E0277
/// # fn f(mut x: gpu_copy::Buffer<f32>, stream: &gpu_copy::Stream) {
/// gpu_copy::copy(&[0u32; 8], &mut x, stream); // the elements differ
/// # }
/// ```
pub trait Destination<T: Pod>: Source<T> + sealed::Writable<T> {}

/// A source or destination that the host can reach: any but device memory.
///
/// ```compile_fail,E0277
/// # fn f(x: gpu_copy::Buffer<u8>) {
/// gpu_copy::copy_host(&x, &mut [0u8; 8]);
/// # }
/// ```
pub trait OnHost<T: Pod>: Source<T> {}

pub(crate) mod sealed {
    use super::{Input, Output, Result};

    pub trait Readable<T> {
        fn elements(&self) -> usize;
        fn input(&self) -> Result<Input<'_>>;
    }

    pub trait Writable<T> {
        fn output(&mut self) -> Result<Output<'_>>;
    }
}

/// Where an end lives.
#[derive(Clone, Copy)]
pub(crate) enum Place<'a> {
    Pageable,
    Pinned,
    Managed(&'a Device),
    /// With whether it is another library's memory.
    Device(&'a Device, bool),
}

/// Defines a borrowed end of a copy, as bytes.
macro_rules! end {
    ($name:ident, $inner:ident, $view:ident, $on_stream:ident, $slice:ident, $pointer:ident) => {
        #[allow(missing_debug_implementations, reason = "it cannot be named outside")]
        pub struct $name<'a> {
            end: $inner<'a>,
            /// Whether a use on a stream has been declared.
            declared: bool,
        }

        enum $inner<'a> {
            Pageable(Address, usize, PhantomData<&'a ()>),
            Pinned($view<'a, u8, Pinned>),
            Managed($view<'a, u8, Managed>),
            Device($view<'a, u8, OnDevice>),
        }

        impl<'a> $name<'a> {
            #[inline]
            fn new(end: $inner<'a>) -> Self {
                Self { end, declared: false }
            }

            #[inline]
            fn of_view<T: Pod, K: Kind>(view: $view<'a, T, K>) -> Result<Self> {
                let bytes = view.cast::<u8>()?;
                Ok(Self::new(match K::KIND {
                    MemoryKind::Pinned => $inner::Pinned(bytes.of_kind()?),
                    MemoryKind::Managed => $inner::Managed(bytes.of_kind()?),
                    _ => $inner::Device(bytes.of_kind()?),
                }))
            }

            pub(crate) fn bytes(&self) -> usize {
                match &self.end {
                    $inner::Pageable(_, bytes, _) => *bytes,
                    $inner::Pinned(view) => view.len(),
                    $inner::Managed(view) => view.len(),
                    $inner::Device(view) => view.len(),
                }
            }

            pub(crate) fn place(&self) -> Place<'_> {
                match &self.end {
                    $inner::Pageable(..) => Place::Pageable,
                    $inner::Pinned(_) => Place::Pinned,
                    $inner::Managed(view) => Place::Managed(view.device()),
                    $inner::Device(view) => Place::Device(view.device(), view.is_borrowed()),
                }
            }

            /// Orders `stream` for the use, and gives the address. It is good for `'a`.
            pub(crate) fn on_stream(&mut self, stream: &Stream) -> Result<Address> {
                let address = match &mut self.end {
                    $inner::Pageable(address, ..) => *address,
                    $inner::Pinned(view) => view.$on_stream(stream)?.address(),
                    $inner::Managed(view) => view.$on_stream(stream)?.address(),
                    $inner::Device(view) => view.$on_stream(stream)?.address(),
                };
                self.declared = true;
                Ok(address)
            }

            /// Whether [`ends_with`](Self::ends_with) has anything to do.
            pub(crate) fn is_noted(&self) -> bool {
                self.declared && matches!(self.end, $inner::Pinned(_) | $inner::Managed(_))
            }

            /// Lets the host's next access wait for the copy, and not for later work on its stream.
            ///
            /// # Safety
            ///
            /// All the work that [`on_stream`](Self::on_stream) was called for must come before `progress`.
            pub(crate) unsafe fn ends_with(self, progress: &Progress) -> Result<()> {
                let (Progress::Queued(event), true) = (progress, self.declared) else {
                    return Ok(());
                };
                // SAFETY: as the caller promises, and the end is used up.
                Ok(unsafe {
                    match &self.end {
                        $inner::Pinned(view) => view.ends_at(event),
                        $inner::Managed(view) => view.ends_at(event),
                        $inner::Pageable(..) | $inner::Device(_) => Ok(()),
                    }
                }?)
            }

            /// Blocks until the host may use it, and gives the address. It is good for `'a`.
            pub(crate) fn on_host(&mut self) -> Result<Address> {
                Ok(match &mut self.end {
                    $inner::Pageable(address, ..) => *address,
                    $inner::Pinned(view) => view.$slice()?.$pointer() as Address,
                    $inner::Managed(view) => view.$slice()?.$pointer() as Address,
                    $inner::Device(_) => {
                        let (expected, found) = (MemoryKind::Pinned, MemoryKind::Device);
                        return Err(gpu_core::Error::WrongKind { expected, found }.into());
                    }
                })
            }
        }
    };
}

end!(Input, InputEnd, View, read_on, as_slice, as_ptr);
end!(Output, OutputEnd, ViewMut, write_on, as_mut_slice, as_mut_ptr);

impl<'a> Input<'a> {
    /// Whether it is pageable or pinned. Between two such ends the host may take the whole of each as a slice.
    pub fn is_on_host(&self) -> bool {
        matches!(self.place(), Place::Pageable | Place::Pinned)
    }

    pub(crate) fn of_slice<T: Pod>(slice: &'a [T]) -> Self {
        Self::new(InputEnd::Pageable(slice.as_ptr() as Address, size_of_val(slice), PhantomData))
    }
}

impl<'a> Output<'a> {
    fn of_slice<T: Pod>(slice: &'a mut [T]) -> Self {
        Self::new(OutputEnd::Pageable(
            slice.as_mut_ptr() as Address,
            size_of_val(slice),
            PhantomData,
        ))
    }

    /// An output is only ever written, so it need not be initialised.
    pub(crate) fn of_uninit<T: Pod>(slice: &'a mut [MaybeUninit<T>]) -> Self {
        Self::new(OutputEnd::Pageable(
            slice.as_mut_ptr() as Address,
            size_of_val(slice),
            PhantomData,
        ))
    }
}

/// Makes a type a source, and with a second conversion a destination.
macro_rules! ends {
    ([$($generics:tt)*] $type:ty, |$this:ident| $input:expr $(, $output:expr)?) => {
        impl<$($generics)*> Source<T> for $type {}

        impl<$($generics)*> sealed::Readable<T> for $type {
            #[inline]
            fn elements(&self) -> usize {
                self.len()
            }

            #[inline]
            fn input(&self) -> Result<Input<'_>> {
                let $this = self;
                $input
            }
        }

        ends!(@ [$($generics)*] $type, $this $(, $output)?);
    };
    (@ [$($generics:tt)*] $type:ty, $this:ident) => {};
    (@ [$($generics:tt)*] $type:ty, $this:ident, $output:expr) => {
        impl<$($generics)*> Destination<T> for $type {}

        impl<$($generics)*> sealed::Writable<T> for $type {
            #[inline]
            fn output(&mut self) -> Result<Output<'_>> {
                let $this = self;
                $output
            }
        }
    };
}

macro_rules! pageable {
    ($([$($generics:tt)*] $type:ty),*) => {$(
        ends!([$($generics)*] $type, |x| Ok(Input::of_slice::<T>(x)), Ok(Output::of_slice::<T>(x)));
        impl<$($generics)*> OnHost<T> for $type {}
    )*};
}

pageable!([T: Pod] [T], [T: Pod] Vec<T>, [T: Pod] Box<[T]>, [T: Pod, const N: usize] [T; N]);

ends!([T: Pod, K: Kind] Buffer<T, K>, |x| Input::of_view(x.as_view()), Output::of_view(x.as_view_mut()));
ends!([T: Pod, K: Kind] ViewMut<'_, T, K>, |x| Input::of_view(x.as_view()), Output::of_view(x.as_view_mut()));
ends!([T: Pod, K: Kind] View<'_, T, K>, |x| Input::of_view(*x));

impl<T: Pod, K: HostVisible> OnHost<T> for Buffer<T, K> {}
impl<T: Pod, K: HostVisible> OnHost<T> for View<'_, T, K> {}
impl<T: Pod, K: HostVisible> OnHost<T> for ViewMut<'_, T, K> {}

/// Makes a shared pointer to a source a source.
macro_rules! pointers {
    ($($type:ty),*) => {$(
        impl<T: Pod, S: Source<T> + ?Sized> Source<T> for $type {}
        impl<T: Pod, S: OnHost<T> + ?Sized> OnHost<T> for $type {}

        impl<T, S: sealed::Readable<T> + ?Sized> sealed::Readable<T> for $type {
            #[inline]
            fn elements(&self) -> usize {
                S::elements(self)
            }

            #[inline]
            fn input(&self) -> Result<Input<'_>> {
                S::input(self)
            }
        }
    )*};
}

pointers!(&S, Arc<S>);
