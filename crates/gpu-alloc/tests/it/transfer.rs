//! The little copying that these tests need, straight on the driver.

use gpu_alloc::{Address, AsView, AsViewMut, Buffer, Direct, Pinned, Result, Stream};

/// Queues a copy between two ranges of the same length.
pub(crate) fn copy(
    from: &impl AsView<u8>,
    to: &mut impl AsViewMut<u8>,
    stream: &Stream,
) -> Result<()> {
    let (from, mut to) = (from.as_view(), to.as_view_mut());
    assert_eq!(from.len(), to.len());
    let (from, to) = (from.read_on(stream)?, to.write_on(stream)?);
    // SAFETY: both ranges are borrowed and ordered for this stream.
    unsafe { copy_raw(from.address(), to.address(), to.bytes(), stream) }
}

/// # Safety
///
/// As for the driver's copy.
pub(crate) unsafe fn copy_raw(
    from: Address,
    to: Address,
    bytes: usize,
    stream: &Stream,
) -> Result<()> {
    let device = stream.device();
    if bytes > 0 {
        // SAFETY: as the caller promises.
        unsafe { device.driver()?.copy(device.ordinal(), to, from, bytes, stream.raw()) }?;
    }
    Ok(())
}

/// Pinned memory. Its free blocks, so on CUDA keep it until no stream is stalled.
pub(crate) fn pinned(len: usize, stream: &Stream) -> Result<Buffer<u8, Pinned>> {
    Direct::pinned(stream.device())?.alloc(len, stream)
}

/// The bytes, as runs of equal values.
pub(crate) fn runs(from: &impl AsView<u8>, stream: &Stream) -> Result<Vec<(u8, usize)>> {
    let mut host = pinned(from.as_view().len(), stream)?;
    copy(from, &mut host, stream)?;
    Ok(runs_of(host.as_slice()?))
}

pub(crate) fn runs_of(bytes: &[u8]) -> Vec<(u8, usize)> {
    bytes.chunk_by(|a, b| a == b).map(|run| (run[0], run.len())).collect()
}
