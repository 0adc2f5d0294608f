//! Growable buffers, pools and leases as arguments of kernels: `&` reads, and `&mut` writes.

use gpu_alloc::{Address, Kind, Pod};
use gpu_core::{Argument, Result, Stream};

use crate::{BlockPool, GrowableBuffer, Lease};

macro_rules! arguments {
    ($($name:ident),*) => {$(
        impl<T: Pod, K: Kind> Argument for &$name<T, K> {
            type Value = Address;

            fn bind(self, stream: &Stream) -> Result<Address> {
                Ok(self.read_on(stream)?.address())
            }
        }

        impl<T: Pod, K: Kind> Argument for &mut $name<T, K> {
            type Value = Address;

            fn bind(self, stream: &Stream) -> Result<Address> {
                Ok(self.write_on(stream)?.address())
            }
        }
    )*};
}

arguments!(GrowableBuffer, BlockPool, Lease);
