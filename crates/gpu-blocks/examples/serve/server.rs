//! The scheduler. Requests take turns of a few steps, and between turns their blocks wait on the host.

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

use gpu_alloc::Contents;
use gpu_blocks::{BlockPool, Device, GrowableBuffer, Heap, Lease, Pinned, Result, Stream};

use super::model::{BATCH, BLOCK, Model, Row, reference};

const CLIENTS: u32 = 12;
/// The steps in a turn, and the tokens in a finished request.
const TURN: usize = 6;
const LENGTH: usize = 24;
const MOST_BLOCKS: usize = 1 << 20;

struct Request {
    model: usize,
    tokens: Vec<u32>,
    /// How many of the tokens are in the cache.
    cached: usize,
    /// Its blocks: in the cache during a turn, and otherwise on the host.
    table: Vec<u32>,
    reply: Sender<Vec<u32>>,
}

/// A pool with a list of its free blocks. It grows when they run out.
struct Tier<K: gpu_blocks::Kind> {
    pool: BlockPool<u32, K>,
    free: Vec<u32>,
    len: usize,
}

impl<K: gpu_blocks::Kind> Tier<K> {
    fn allocate(&mut self, count: usize) -> Result<Vec<u32>> {
        while self.free.len() < count {
            if !self.pool.contains(self.len as u32)? {
                self.pool.commit(..self.len + 8)?;
            }
            self.free.push(self.len as u32);
            self.len += 1;
        }
        Ok(self.free.split_off(self.free.len() - count))
    }
}

/// What a run has done.
#[derive(Debug, Default)]
pub(crate) struct Counts {
    pub(crate) steps: usize,
    pub(crate) blocks_offloaded: usize,
    pub(crate) swaps: usize,
}

struct Server {
    cache: Tier<gpu_blocks::OnDevice>,
    host: Tier<Pinned>,
    /// Blocks on their way to the host. While they are out, no step waits for them.
    offloads: Vec<Lease<u32>>,
    io: Stream,
    models: [Model; 2],
    awake: usize,
    counts: Counts,
}

impl Server {
    fn new(device: &Device) -> Result<Self> {
        let (heap, pinned) = (Heap::new(device)?, Heap::pinned(device)?);
        let (compute, io) = (device.stream()?, device.stream()?);
        let mut pool =
            BlockPool::growable(GrowableBuffer::new(&heap, MOST_BLOCKS * BLOCK)?, BLOCK)?;
        let models = [Model::load(0, &mut pool, &compute)?, Model::load(1, &mut pool, &compute)?];
        models[1].region.sleep(Contents::Keep)?;
        let cache = Tier { pool, free: Vec::new(), len: 0 };
        let host = Tier { pool: BlockPool::new(&pinned, 1024, BLOCK)?, free: Vec::new(), len: 0 };
        Ok(Self {
            cache,
            host,
            offloads: Vec::new(),
            io,
            models,
            awake: 0,
            counts: Counts::default(),
        })
    }

    /// Serves until every client has gone.
    fn run(mut self, inbox: Receiver<Request>) -> Result<Counts> {
        let mut queue = VecDeque::new();
        while let Some(first) = queue.pop_front().or_else(|| inbox.recv().ok()) {
            queue.extend(inbox.try_iter());
            let mut batch = vec![first];
            while batch.len() < BATCH
                && let Some(at) = queue.iter().position(|it| it.model == batch[0].model)
            {
                batch.extend(queue.remove(at));
            }
            self.take_turn(&mut batch)?;
            for mut request in batch {
                if request.tokens.len() < LENGTH {
                    self.offload(&mut request)?;
                    queue.push_back(request);
                } else {
                    self.cache.free.append(&mut request.table);
                    _ = request.reply.send(request.tokens);
                }
            }
        }
        Ok(self.counts)
    }

    fn take_turn(&mut self, batch: &mut [Request]) -> Result<()> {
        let model = batch[0].model;
        if model != self.awake {
            self.models[self.awake].region.swap(Contents::Keep, &self.models[model].region)?;
            (self.awake, self.counts.swaps) = (model, self.counts.swaps + 1);
        }
        for lease in std::mem::take(&mut self.offloads) {
            // Dropping a lease gives its blocks back to the pool.
            if lease.is_idle()? {
                self.cache.free.extend(lease.blocks())
            } else {
                self.offloads.push(lease)
            }
        }
        batch.iter_mut().try_for_each(|request| self.restore(request))?;
        for _ in 0..TURN {
            let rows = batch.iter_mut().map(|it| self.row(it)).collect::<Result<Vec<_>>>()?;
            // SAFETY: each token came from the model or a client below. Each block is in one table, and none
            // in a table is out on a lease.
            let next = unsafe { self.models[model].step(&rows) }?;
            for (request, token) in batch.iter_mut().zip(next) {
                request.cached += 1;
                request.tokens.extend((request.cached == request.tokens.len()).then_some(token));
            }
            self.counts.steps += 1;
        }
        Ok(())
    }

    fn row(&mut self, request: &mut Request) -> Result<Row> {
        if request.cached == request.table.len() * BLOCK {
            request.table.extend(self.cache.allocate(1)?);
        }
        let mut row = Row::default();
        (row[0], row[1]) = (request.cached as u32, request.tokens[request.cached]);
        row[2..][..request.table.len()].copy_from_slice(&request.table);
        Ok(row)
    }

    fn offload(&mut self, request: &mut Request) -> Result<()> {
        let mut blocks = self.cache.pool.take(&request.table)?;
        request.table = self.host.allocate(request.table.len())?;
        blocks.copy_to(&mut self.host.pool.take(&request.table)?, &self.io)?;
        self.counts.blocks_offloaded += request.table.len();
        self.offloads.push(blocks);
        Ok(())
    }

    /// Both leases end at once. The next step, and the next user of each slot, wait for the copy.
    fn restore(&mut self, request: &mut Request) -> Result<()> {
        let mut slots = self.host.pool.take(&request.table)?;
        request.table = self.cache.allocate(request.table.len())?;
        slots.copy_to(&mut self.cache.pool.take(&request.table)?, &self.io)?;
        self.host.free.extend(slots.blocks());
        Ok(())
    }
}

/// Serves one request from each of some threads, which check their answers.
pub(crate) fn serve_clients(device: &Device) -> Result<Counts> {
    let (server, (outbox, inbox)) = (Server::new(device)?, channel());
    thread::scope(|scope| {
        for client in 0..CLIENTS {
            let (outbox, (reply, answer)) = (outbox.clone(), channel());
            scope.spawn(move || {
                let (model, prompt) = (client as usize % 2, Vec::from_iter(client..=2 * client));
                let request =
                    Request { model, tokens: prompt.clone(), cached: 0, table: Vec::new(), reply };
                // If the server has failed, it says why.
                let Some(tokens) = outbox.send(request).ok().and_then(|()| answer.recv().ok())
                else {
                    return;
                };
                assert!(tokens.starts_with(&prompt) && tokens.len() >= LENGTH);
                for at in prompt.len()..tokens.len() {
                    assert_eq!(
                        tokens[at],
                        reference(model, &tokens[..at]),
                        "client {client}, token {at}"
                    );
                }
            });
        }
        drop(outbox);
        server.run(inbox)
    })
}
