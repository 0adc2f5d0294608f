//! Random commits, releases, writes and replays of a growable buffer.

use std::ops::Range;

use fastrand::Rng;
use gpu_blocks::*;
use gpu_copy::{fill, to_vec};
use gpu_core::Graph;

use super::{Program, some_range};
use crate::kit::*;

/// A growable buffer of cells that are three quarters of a page. Only the last words of each are used, so that
/// the simulator has little to copy.
pub(crate) struct Growing {
    heap: Heap,
    buffer: GrowableBuffer<u32>,
    streams: [Stream; 2],
    /// Each fills one cell with a byte.
    graphs: Vec<(Graph, usize, u8)>,
    cells: [Option<u32>; CELLS],
}

const CELLS: usize = 8;
const CELL: usize = PAGE / 4 * 3;

impl Growing {
    fn words(cell: usize) -> Range<usize> {
        (cell + 1) * CELL - 4..(cell + 1) * CELL
    }

    fn has(&self, cell: usize) -> bool {
        self.buffer.view(cell * CELL..(cell + 1) * CELL).is_ok()
    }

    fn resize(&mut self, cells: Range<usize>, grow: bool) -> Result<()> {
        let before = Vec::from_iter((0..CELLS).map(|cell| self.has(cell)));
        let range = cells.start * CELL..cells.end * CELL;
        let outcome = if grow { self.buffer.commit(range) } else { self.buffer.release(range) };
        let mut wanted = before.clone();
        wanted[cells].fill(grow);
        let after = Vec::from_iter((0..CELLS).map(|cell| self.has(cell)));
        match outcome {
            Ok(()) => assert_eq!(after, wanted),
            Err(_) => assert!(after == before || (!grow && after == wanted)),
        }
        (0..CELLS).filter(|&cell| !after[cell]).for_each(|cell| self.cells[cell] = None);
        outcome
    }
}

impl Program for Growing {
    fn new(device: &Device) -> Result<Self> {
        let (heap, streams) = (Heap::new(device)?, [device.stream()?, device.stream()?]);
        let buffer = paged(&heap, CELLS * CELL / PAGE)?;
        Ok(Self { heap, buffer, streams, graphs: Vec::new(), cells: [None; CELLS] })
    }

    fn step(&mut self, random: &mut Rng) -> Result<()> {
        let (cell, stream) = (random.usize(..CELLS), self.streams[random.usize(..2)].clone());
        match random.u8(..12) {
            0..=2 => self.resize(some_range(random, CELLS), true)?,
            3 => self.resize(some_range(random, CELLS), false)?,
            4 => self.buffer.mapper().map(Self::words(cell))?,
            5 => drop((
                self.heap.zeroed::<u8>(3 * MIB, &stream)?,
                self.heap.trim_by(random.usize(..2))?,
            )),
            6..=8 if !self.graphs.is_empty() => {
                let (graph, cell, byte) = &self.graphs[random.usize(..self.graphs.len())];
                self.buffer.hand_off()?;
                match graph.replay().map_err(Error::from) {
                    Err(Error::NotCommitted { .. }) => assert!(!self.has(*cell)),
                    replayed => {
                        replayed?;
                        assert!(self.has(*cell));
                        self.cells[*cell] = Some(u32::from_ne_bytes([*byte; 4]));
                    }
                }
            }
            _ if !self.has(cell) => {}
            6..=9 => {
                let (mut view, byte) = (self.buffer.view_mut(Self::words(cell))?, random.u8(..));
                let (graph, ()) = stream.capture(|stream| view.fill_bytes(byte, stream))?;
                self.graphs.push((graph, cell, byte));
            }
            _ => {
                let value = random.u32(..);
                self.cells[cell] = None;
                fill(&mut self.buffer.view_mut(Self::words(cell))?, value, &stream)?;
                self.cells[cell] = Some(value);
            }
        }
        Ok(())
    }

    fn check(&mut self) -> Result<()> {
        for (cell, value) in self.cells.iter().enumerate().filter_map(|(at, it)| Some((at, (*it)?)))
        {
            assert_eq!(
                to_vec(&self.buffer.view(Self::words(cell))?, &self.streams[0])?,
                [value; 4]
            );
        }
        assert_eq!(self.buffer.held()?, self.heap.usage()?.live);
        Ok(())
    }
}
