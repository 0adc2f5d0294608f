//! Random programs of launches, captures, replays and drops on three streams, against a model.

use gpu_context::*;
use gpu_testkit::{Outcome, Rig, Schedule, Sim};

use crate::words::*;

const LEN: usize = 16;

/// `out = a * x + y`, by the numbers of three buffers.
#[derive(Clone, Copy)]
struct Operation {
    out: usize,
    a: u32,
    x: usize,
    y: usize,
}

struct Program {
    random: fastrand::Rng,
    axpy: Axpy,
    /// A dropped buffer keeps its number, since graphs go on using it.
    buffers: Vec<Option<Buffer<u32>>>,
    model: Vec<Vec<u32>>,
}

impl Program {
    fn live(&mut self) -> Vec<usize> {
        let mut live: Vec<_> =
            (0..self.buffers.len()).filter(|&at| self.buffers[at].is_some()).collect();
        self.random.shuffle(&mut live);
        live
    }

    fn add(&mut self, buffer: Buffer<u32>, values: Vec<u32>) {
        self.buffers.push(Some(buffer));
        self.model.push(values);
    }

    /// Queues an operation, half of the time by way of a temporary.
    fn queue(&mut self, context: &Context) -> Result<Operation> {
        let (live, a) = (self.live(), self.random.u32(..));
        let [out, x, y] = self
            .buffers
            .get_disjoint_mut([live[0], live[1], live[2]])
            .unwrap()
            .map(|b| b.as_mut().unwrap());
        match self.random.bool() {
            true => self.axpy.to(context, out, a, x, y)?,
            false => self.axpy.to(context, out, 0, y, &self.axpy.of(context, a, x, y)?)?,
        }
        Ok(Operation { out: live[0], a, x: live[1], y: live[2] })
    }

    fn apply(&mut self, Operation { out, a, x, y }: Operation) {
        self.model[out] = expected(a, &self.model[x], &self.model[y]);
    }

    fn replay(&mut self, graph: &Graph) -> Result<()> {
        loop {
            match graph.replay() {
                Err(CoreError::Graph(GraphError::BufferLent { address, .. })) => {
                    let mut buffers = self.buffers.iter_mut().flatten();
                    buffers.find(|buffer| buffer.address() == address).unwrap().hand_off()?;
                }
                outcome => return Ok(outcome?),
            }
        }
    }
}

fn run(rig: &Rig, seed: u64) -> Outcome {
    let (first, axpy) = setup(rig)?;
    let contexts = [first, Context::new(rig.device())?, Context::new(rig.device())?];
    let mut pools = contexts.each_ref().map(|context| GraphPool::new(context.stream()));
    let mut program = Program {
        random: fastrand::Rng::with_seed(seed),
        axpy,
        buffers: Vec::new(),
        model: Vec::new(),
    };
    let mut graphs: Vec<(Graph, Vec<Operation>)> = Vec::new();
    for turn in 0..150 {
        let (which, live) = (program.random.usize(..3), program.live());
        let (context, graph) = (&contexts[which], program.random.usize(..graphs.len().max(1)));
        match program.random.u32(..16) {
            _ if live.len() < 5 => {
                let values = random(seed << 16 | turn, LEN);
                program.add(upload(context, &values)?, values);
            }
            0 => program.buffers[live[0]] = None,
            1 => assert_eq!(
                download(context, program.buffers[live[0]].as_ref().unwrap())?,
                program.model[live[0]],
                "seed {seed}"
            ),
            2 | 3 => {
                let count = program.random.usize(..4);
                graphs.push(context.capture_in(&mut pools[which], |inner| {
                    (0..count).map(|_| program.queue(inner)).collect::<Result<_>>()
                })?);
            }
            4 if !graphs.is_empty() => drop(graphs.swap_remove(graph)),
            5..11 if !graphs.is_empty() => {
                program.replay(&graphs[graph].0)?;
                graphs[graph].1.iter().for_each(|&operation| program.apply(operation));
            }
            _ => {
                let operation = program.queue(context)?;
                program.apply(operation);
            }
        }
    }
    drop(graphs);
    for at in program.live() {
        assert_eq!(
            download(&contexts[0], program.buffers[at].as_ref().unwrap())?,
            program.model[at],
            "seed {seed}"
        );
    }
    Ok(())
}

#[test]
fn sim() {
    for seed in 0..60 {
        Rig::on_sim(Sim::builder().schedule(Schedule::Seeded(seed)).call_sites(false), |rig| {
            run(rig, seed)
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn cuda() {
    Rig::on_cuda(1, |rig| (0..20).try_for_each(|seed| run(rig, seed)));
}
