//! Many copies as one.

mod gather;
mod packed;
mod parts;
mod scatter;
mod within;

use std::fmt;
use std::marker::PhantomData;

use bytemuck::Pod;
pub(crate) use gather::Gather;
use gpu_core::Stream;
use gpu_core::internal::{Permit, Queuing};
use packed::Packed;
pub use parts::Part;
pub(crate) use parts::plan;
pub use within::copy_within;

use crate::ends::{Input, Output};
use crate::linear::same_length;
use crate::queue::{Move, Queue};
use crate::route::{Crossing, Route};
use crate::transfer::Progress;
use crate::{Copier, Destination, Result, Source, Transfer};

/// Copies many `parts` of `from` to `to`, for little more than the price of one copy. Parts may
/// read the same elements but not write them, and have any size, alignment and order.
///
/// ```
/// use gpu_copy::Part;
///
/// # let device = gpu_copy::Device::with_driver(gpu_sim::Sim::new(), 0)?;
/// # let (memory, stream) = (gpu_copy::Heap::new(&device)?, device.stream()?);
/// let mut cache = memory.zeroed::<u8>(6, &stream)?;
/// let parts = [Part { from: 0, to: 4, len: 2 }, Part { from: 2, to: 1, len: 1 }];
/// gpu_copy::copy_batch(&[7, 8, 9], &mut cache, &parts, &stream)?;
/// assert_eq!(gpu_copy::to_vec(&cache, &stream)?, [0, 9, 0, 0, 7, 8]);
/// # Ok::<(), gpu_copy::Error>(())
/// ```
pub fn copy_batch<T: Pod>(
    from: &(impl Source<T> + ?Sized),
    to: &mut (impl Destination<T> + ?Sized),
    parts: &[Part],
    stream: &Stream,
) -> Result<Transfer> {
    Copier::new().copy_batch(from, to, parts, stream)
}

/// Copies between many buffers of any kinds and element types, made as one. Nothing moves until
/// [`run`](Self::run), and every end stays borrowed until then.
///
/// ```
/// # let device = gpu_copy::Device::with_driver(gpu_sim::Sim::new(), 0)?;
/// # let (memory, stream) = (gpu_copy::Heap::new(&device)?, device.stream()?);
/// let (mut ids, mut scales) = (memory.alloc(3, &stream)?, memory.alloc(2, &stream)?);
/// let mut batch = gpu_copy::Batch::new(&stream);
/// batch.add(&[1u32, 2, 3], &mut ids)?.add(&[0.5f32, 2.0], &mut scales)?;
/// batch.run()?;
/// assert_eq!(gpu_copy::to_vec(&scales, &stream)?, [0.5, 2.0]);
/// # Ok::<(), gpu_copy::Error>(())
/// ```
///
/// ```compile_fail,E0499
/// # fn f(mut x: gpu_copy::Buffer<u8>, stream: &gpu_copy::Stream) -> gpu_copy::Result<()> {
/// let mut batch = gpu_copy::Batch::new(stream);
/// batch.add(&[1], &mut x)?.add(&[2], &mut x)?; // one destination cannot be written twice
/// # Ok(()) }
/// ```
///
/// ```compile_fail,E0505
/// # fn f(mut x: gpu_copy::Buffer<u8>, stream: &gpu_copy::Stream) -> gpu_copy::Result<()> {
/// let (mut batch, source) = (gpu_copy::Batch::new(stream), vec![1]);
/// batch.add(&source, &mut x)?;
/// drop(source); // it has not been read yet
/// batch.run()?;
/// # Ok(()) }
/// ```
#[must_use = "nothing is copied until `run`"]
pub struct Batch<'a> {
    copier: Copier,
    stream: &'a Stream,
    groups: Vec<(Route, Vec<Move>)>,
    /// Any thread may run it. Another thread's per-thread stream becomes the legacy stream there, which
    /// keeps the order of the fences that were placed.
    ends: PhantomData<&'a mut [u8]>,
    /// The pairs with an end that the host may wait for afterwards.
    host_visible: Vec<(Input<'a>, Output<'a>)>,
    /// Keep the ends that lie in regions awake until the copies are queued.
    permits: Vec<Permit>,
}

impl Copier {
    /// As [`Batch::new`].
    pub fn batch<'a>(&self, stream: &'a Stream) -> Batch<'a> {
        Batch {
            copier: self.clone(),
            stream,
            groups: Vec::new(),
            ends: PhantomData,
            host_visible: Vec::new(),
            permits: Vec::new(),
        }
    }

    /// As [`copy_batch`].
    pub fn copy_batch<T: Pod>(
        &self,
        from: &(impl Source<T> + ?Sized),
        to: &mut (impl Destination<T> + ?Sized),
        parts: &[Part],
        stream: &Stream,
    ) -> Result<Transfer> {
        let mut batch = self.batch(stream);
        batch.add_parts(from, to, parts)?;
        batch.run()
    }
}

impl<'a> Batch<'a> {
    /// An empty batch for `stream`.
    pub fn new(stream: &'a Stream) -> Self {
        Copier::new().batch(stream)
    }

    /// Adds a copy of all of `from`. After an error the batch is as it was.
    pub fn add<T: Pod>(
        &mut self,
        from: &'a (impl Source<T> + ?Sized),
        to: &'a mut (impl Destination<T> + ?Sized),
    ) -> Result<&mut Self> {
        let len = from.elements();
        self.copier.call("batch", || same_length(len, to.elements()))?;
        self.add_parts(from, to, &[Part { from: 0, to: 0, len }])
    }

    /// Adds copies of `parts`, as in [`copy_batch`]. After an error the batch is as it was.
    pub fn add_parts<T: Pod>(
        &mut self,
        from: &'a (impl Source<T> + ?Sized),
        to: &'a mut (impl Destination<T> + ?Sized),
        parts: &[Part],
    ) -> Result<&mut Self> {
        self.copier.clone().call("batch", || {
            let moves = parts::plan(parts, from.elements(), to.elements(), size_of::<T>())?;
            self.push(from.input()?, to.output()?, moves)
        })?;
        Ok(self)
    }

    /// Makes the copies, in no order among themselves. Each is as far along when this returns as
    /// after [`copy`](crate::copy).
    pub fn run(self) -> Result<Transfer> {
        self.copier.transfer("batch", || {
            if self.groups.is_empty() {
                return Ok(Progress::Done);
            }
            let (queue, mut progress) = (self.copier.queue(self.stream)?, Progress::Done);
            for (route, moves) in &self.groups {
                // SAFETY: each move lies within the ends of a link, which are borrowed for `'a`.
                match unsafe { queue.many(route, moves) }? {
                    Progress::Done => {}
                    later => progress = later,
                }
            }
            for (from, to) in self.host_visible {
                // SAFETY: all that was queued comes before the last event, or has run.
                unsafe { from.ends_with(&progress).and_then(|()| to.ends_with(&progress)) }?;
            }
            Ok(progress)
        })
    }

    /// `moves` hold offsets, which become addresses.
    fn push(
        &mut self,
        mut from: Input<'a>,
        mut to: Output<'a>,
        mut moves: Vec<Move>,
    ) -> Result<()> {
        if moves.is_empty() {
            return Ok(());
        }
        let queuing = Queuing::begin();
        let link = self.copier.queue(self.stream)?.link(&mut from, &mut to)?;
        self.permits.extend(queuing.into_permits());
        link.place(&mut moves);
        if from.is_noted() || to.is_noted() {
            self.host_visible.push((from, to));
        }
        match self.groups.iter_mut().find(|group| group.0 == link.route) {
            Some(group) => group.1.append(&mut moves),
            None => self.groups.push((link.route, moves)),
        }
        Ok(())
    }
}

impl fmt::Debug for Batch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let copies: usize = self.groups.iter().map(|group| group.1.len()).sum();
        write!(f, "Batch({copies} copies on {:?})", self.stream)
    }
}

impl Queue<'_> {
    /// # Safety
    ///
    /// Each move must lie within the ends of a link with this route, and none may be empty or
    /// write what another uses.
    pub(crate) unsafe fn many(&self, route: &Route, moves: &[Move]) -> Result<Progress> {
        // SAFETY: as the caller promises.
        unsafe {
            match (route, moves) {
                (_, &[one]) => self.linear(route, one),
                (Route::Host, _) => Packed::new(moves).on_host(self.threads()),
                (Route::Up, _) => Packed::new(moves).up(self),
                (Route::Down, _) => Packed::new(moves).down(self),
                (Route::Pinned, _) if self.gather(moves, Crossing::ToHost)? => self.mark(),
                (Route::Pinned, _) => self.scatter(moves, None).and_then(|()| self.mark()),
                (&Route::Near(crossing), _) => {
                    self.scatter(moves, Some(crossing)).and_then(|()| self.mark())
                }
                (Route::Relay { from, to }, _) => self.relay(from, to, &mut moves.iter().copied()),
            }
        }
    }
}
