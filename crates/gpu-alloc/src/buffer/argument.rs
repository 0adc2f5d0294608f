//! Buffers and views as arguments of kernels: `&` reads, and `&mut` writes.

use bytemuck::Pod;
use gpu_core::sys::Address;
use gpu_core::{Argument, Result, Stream};

use super::{Buffer, View, ViewMut};
use crate::Kind;

macro_rules! arguments {
    ($($type:ty => $declare:ident;)*) => {$(
        impl<T: Pod, K: Kind> Argument for $type {
            type Value = Address;

            #[inline]
            #[allow(unused_mut, reason = "only a view that is passed by value needs it")]
            fn bind(mut self, stream: &Stream) -> Result<Address> {
                Ok(self.$declare(stream)?.address())
            }
        }
    )*};
}

arguments! {
    &Buffer<T, K> => read_on;
    &View<'_, T, K> => read_on;
    &ViewMut<'_, T, K> => read_on;
    View<'_, T, K> => read_on;
    &mut Buffer<T, K> => write_on;
    &mut ViewMut<'_, T, K> => write_on;
    ViewMut<'_, T, K> => write_on;
}
