//! One thread of a random program.

use std::ops::Range;
use std::sync::{Mutex, RwLock};

use fastrand::Rng;
use gpu_alloc::{
    Buffer, Contents, Device, Error, HostVisible, Kind, Memory, Pinned, Region, Result, Stream,
    View, ViewMut,
};

use super::model::Model;
use crate::transfer::{copy, runs_of};

/// What the threads of a program share.
pub(super) struct World<K: Kind> {
    /// One for each device.
    pub(super) memories: Vec<Memory<K>>,
    /// The regions that those are, if they are any.
    pub(super) regions: Vec<Region>,
    /// Written for the length of a sleep, and read by every other step.
    pub(super) awake: RwLock<()>,
    pub(super) readback: Memory<Pinned>,
    pub(super) streams: Mutex<Vec<Stream>>,
    /// Buffers on their way from one thread to another.
    pub(super) exchange: Mutex<Vec<Item<K>>>,
    pub(super) host: Option<HostAccess<K>>,
    pub(super) largest: usize,
    pub(super) forgets: bool,
    pub(super) seed: u64,
}

pub(super) struct HostAccess<K> {
    read: fn(View<'_, u8, K>) -> Result<Model>,
    fill: fn(&mut ViewMut<'_, u8, K>, u8) -> Result<()>,
}

impl<K: HostVisible> HostAccess<K> {
    pub(super) fn new() -> Self {
        Self {
            read: |view| Ok(Model(runs_of(view.as_slice()?))),
            fill: |view, value| view.as_mut_slice().map(|bytes| bytes.fill(value)),
        }
    }
}

pub(super) struct Item<K> {
    buffer: Buffer<u8, K>,
    model: Model,
}

pub(super) struct Worker<'a, K: Kind> {
    world: &'a World<K>,
    random: Rng,
    items: Vec<Item<K>>,
    /// Copies on their way to the host. They are looked at last, so that they order nothing.
    checks: Vec<(Buffer<u8, Pinned>, Model)>,
}

impl<'a, K: Kind> Worker<'a, K> {
    pub(super) fn new(world: &'a World<K>, random: Rng) -> Self {
        Self { world, random, items: Vec::new(), checks: Vec::new() }
    }

    pub(super) fn run(mut self, steps: usize) -> Result<()> {
        let world = self.world;
        for _ in 0..steps {
            if !world.regions.is_empty() && self.random.u32(..20) == 0 {
                self.sleep()?;
            }
            let _awake = world.awake.read().unwrap();
            match self.random.u32(..100) {
                0..25 => self.allocate()?,
                25..35 => self.disturb()?,
                _ if !self.items.is_empty() => {
                    let item = self.items.swap_remove(self.random.usize(..self.items.len()));
                    let kept = self.use_item(item)?;
                    self.items.extend(kept);
                }
                _ => self.items.extend(self.world.exchange.lock().unwrap().pop()),
            }
        }
        let _awake = world.awake.read().unwrap();
        for item in std::mem::take(&mut self.items) {
            self.check(&item)?;
        }
        for (host, model) in &self.checks {
            assert_eq!(runs_of(host.as_slice()?), model.0, "seed {}", self.world.seed);
        }
        Ok(())
    }

    fn allocate(&mut self) -> Result<()> {
        let world = self.world;
        let memory = &world.memories[self.random.usize(..world.memories.len())];
        let most = [300, world.largest / 16, world.largest, world.largest][self.random.usize(..4)];
        let (len, align) = (self.random.usize(..=most), [1, 1, 1, 4096][self.random.usize(..4)]);
        let stream = self.stream(memory.device());
        match memory.alloc_aligned::<u8>(len, align, &stream) {
            Ok(mut buffer) => {
                let value = self.random.u8(..);
                match &world.host {
                    Some(host) if self.random.bool() => {
                        (host.fill)(&mut buffer.view_mut(..)?, value)?
                    }
                    _ => buffer.fill_bytes(value, &self.stream(memory.device()))?,
                }
                self.items.push(Item { buffer, model: Model::filled(value, len) });
            }
            Err(error) if error.is_out_of_memory() => drop(self.items.pop()),
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Puts a region to sleep with work in flight, does what is allowed meanwhile, and wakes it.
    fn sleep(&mut self) -> Result<()> {
        let _alone = self.world.awake.write().unwrap();
        let region = self.random.choice(&self.world.regions).unwrap();
        region.sleep([Contents::Keep, Contents::Unchanged][self.random.usize(..2)])?;
        assert_eq!(region.usage()?.held, 0, "seed {}", self.world.seed);
        let stream = self.any_stream();
        for Item { buffer, .. } in self.items.iter().filter(|item| !item.buffer.is_empty()) {
            let refused = matches!(buffer.read_on(&stream), Err(Error::Asleep { .. }));
            assert_eq!(refused, buffer.device() == region.device(), "seed {}", self.world.seed);
        }
        self.items.retain(|_| self.random.u32(..4) > 0);
        self.disturb()?;
        region.wake()
    }

    /// Something that touches no buffer.
    fn disturb(&mut self) -> Result<()> {
        let memory = &self.world.memories[self.random.usize(..self.world.memories.len())];
        let stream = self.stream(memory.device());
        match self.random.u32(..12) {
            0 => drop(memory.trim_by(self.random.usize(..4 * self.world.largest))?),
            1 => stream.synchronize()?,
            2 => stream.set_may_block(),
            3..6 => {
                let device = memory.device();
                let new = if self.random.u32(..6) == 0 {
                    device.default_stream()
                } else {
                    device.stream()?
                };
                let mut streams = self.world.streams.lock().unwrap();
                streams.iter_mut().filter(|old| **old == stream).for_each(|old| *old = new.clone());
            }
            _ => delay(&stream)?,
        }
        Ok(())
    }

    /// Returns the item unless it is gone.
    fn use_item(&mut self, mut item: Item<K>) -> Result<Option<Item<K>>> {
        let (device, len) = (item.buffer.device().clone(), item.buffer.len());
        let (stream, range, value) = (self.stream(&device), self.range(len), self.random.u8(..));
        match (self.random.u32(..40), &self.world.host) {
            (0..8, _) => return Ok(None),
            (8..10, _) => return item.buffer.free_on(&self.any_stream()).map(|()| None),
            (10, _) if self.world.forgets => return Ok((std::mem::forget(item), None).1),
            (10..13, _) => return Ok((self.world.exchange.lock().unwrap().push(item), None).1),
            (13..16, _) => item.buffer.hand_off()?,
            (16..20, _) => {
                item.buffer.view_mut(range.clone())?.fill_bytes(value, &stream)?;
                item.model.write(range.start, &Model::filled(value, range.len()));
            }
            (20..24, _) => self.split(&mut item, &device)?,
            (24..28, _) => {
                let Some(from) = self.items.iter().find(|from| *from.buffer.device() == device)
                else {
                    return Ok(Some(item));
                };
                let len = range.len().min(from.buffer.len());
                copy(
                    &from.buffer.view(..len)?,
                    &mut item.buffer.view_mut(range.start..range.start + len)?,
                    &stream,
                )?;
                item.model.write(range.start, &from.model.slice(0..len));
            }
            // Declared and never queued, on any device's stream.
            (28, _) => _ = item.buffer.write_on(&self.any_stream())?,
            (29..32, Some(host)) => {
                let range = range.start..range.end.min(range.start + 4096);
                assert_eq!(
                    (host.read)(item.buffer.view(range.clone())?)?,
                    item.model.slice(range),
                    "seed {}",
                    self.world.seed
                );
            }
            (32..35, Some(host)) => {
                (host.fill)(&mut item.buffer.view_mut(range.clone())?, value)?;
                item.model.write(range.start, &Model::filled(value, range.len()));
            }
            _ => self.check(&item)?,
        }
        Ok(Some(item))
    }

    /// Uses the two parts of a buffer a few times, each on any stream.
    fn split(&mut self, item: &mut Item<K>, device: &Device) -> Result<()> {
        let middle = self.random.usize(..=item.buffer.len());
        let (left, right) = item.buffer.split_at_mut(middle)?;
        let mut parts = [(0, left), (middle, right)];
        for _ in 0..4 {
            let (start, part) = &mut parts[self.random.usize(..2)];
            let (stream, value) = (self.stream(device), self.random.u8(..));
            match (self.random.u32(..4), &self.world.host) {
                (0, _) => {
                    let range = self.range(part.len().min(256));
                    self.read_back(
                        part.view(range.clone())?,
                        item.model.slice(*start + range.start..*start + range.end),
                    )?;
                    continue;
                }
                (1, Some(host)) => (host.fill)(part, value)?,
                _ => part.fill_bytes(value, &stream)?,
            }
            item.model.write(*start, &Model::filled(value, part.len()));
        }
        Ok(())
    }

    /// Queues a look at the bytes around one of the model's edges, or anywhere.
    fn check(&mut self, item: &Item<K>) -> Result<()> {
        let edge: usize = item
            .model
            .0
            .iter()
            .take(self.random.usize(..=item.model.0.len()))
            .map(|run| run.1)
            .sum();
        let centre =
            if self.random.bool() { edge } else { self.random.usize(..=item.buffer.len()) };
        let range = centre.saturating_sub(256)..item.buffer.len().min(centre + 256);
        self.read_back(item.buffer.view(range.clone())?, item.model.slice(range))
    }

    fn read_back(&mut self, view: View<'_, u8, K>, expected: Model) -> Result<()> {
        let stream = self.stream(view.device());
        let mut host = match self.world.readback.alloc(view.len(), &stream) {
            Err(error) if error.is_out_of_memory() => return Ok(()),
            host => host?,
        };
        copy(&view, &mut host, &stream)?;
        self.checks.push((host, expected));
        Ok(())
    }

    fn range(&mut self, len: usize) -> Range<usize> {
        let ends = [self.random.usize(..=len), self.random.usize(..=len)];
        if self.random.bool() { 0..len } else { ends[0].min(ends[1])..ends[0].max(ends[1]) }
    }

    fn any_stream(&mut self) -> Stream {
        self.random.choice(&*self.world.streams.lock().unwrap()).unwrap().clone()
    }

    fn stream(&mut self, device: &Device) -> Stream {
        std::iter::repeat_with(|| self.any_stream())
            .find(|stream| stream.device() == device)
            .unwrap()
    }
}

/// Makes a real stream fall behind, or a missing wait would seldom change any bytes.
fn delay(stream: &Stream) -> Result<()> {
    unsafe extern "C" fn sleep(_: *mut std::ffi::c_void) {
        std::thread::sleep(std::time::Duration::from_micros(300));
    }
    let device = stream.device();
    if device.backend() == "cuda" {
        // SAFETY: the stream is live, and the function uses nothing.
        unsafe {
            device.driver()?.host_function(
                device.ordinal(),
                stream.raw(),
                sleep,
                std::ptr::null_mut(),
            )
        }?;
    }
    Ok(())
}
