//! The owner or the attacher is killed at 50 random moments. After each, the survivor must have had a typed
//! error and only right bytes, its stream must be idle, and the device's memory must be back.

mod play;

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{env, thread};

use gpu_share::{Error, Stream};
use gpu_testkit::{Outcome, Rig};
use play::{Side, Tally};
use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};

use crate::world::{LONG, on_sim, until};

const ROUNDS: u64 = 50;
/// On CUDA, of the weights and of the channel's memory. Free memory may be off by a quarter of this.
const BYTES: usize = 128 << 20;
/// Set in the copies of this program that are to be killed.
const VICTIM: &str = "GPURT_TEST_VICTIM";

/// Plays one side until `end`, which comes at the round's moment, has put an end to the other.
fn survive(
    side: &Side<'_>,
    round: u64,
    longest: Duration,
    tally: &mut Tally,
    end: impl FnOnce() + Send,
) -> Outcome {
    // Most of the different moments are early ones.
    let moment = longest.mul_f64(fastrand::Rng::with_seed(round).f64().powi(2));
    let error = thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(moment);
            end();
            side.alone.store(true, SeqCst);
        });
        side.play(round.is_multiple_of(2), tally)
    });
    let died = matches!(error, Error::PeerGone | Error::Stale { .. } | Error::NoSuchName { .. });
    let stalled = side.timeout < LONG && matches!(error, Error::Silent { .. } | Error::Late { .. });
    assert!(died || stalled, "round {round}: {error:?}");
    Ok(side.stream.synchronize()?)
}

#[test]
fn sim() {
    let mut tally = Tally::default();
    for round in 0..ROUNDS {
        on_sim(|world| {
            let (rig, folder, alone) = (world.rig, world.folder.path(), &AtomicBool::new(false));
            let side = |stream| Side { rig, stream, folder, timeout: LONG, bytes: 4096, alone };
            thread::scope(|scope| {
                scope.spawn(|| side(&world.second).play(round % 2 == 1, &mut Tally::default()));
                let (longest, kill) = (Duration::from_millis(40), || rig.sim().unwrap().kill(1));
                survive(&side(&world.first), round, longest, &mut tally, kill)
            })
        });
    }
    println!("{tally:?}");
}

/// A process that has started CUDA and waits for its part. It dies with this value, or with this thread.
struct Victim(Child);

impl Victim {
    fn start() -> Self {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["kills::cuda", "--exact", "--ignored", "--nocapture"]).env(VICTIM, "1");
        Self(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap())
    }

    fn wait_until_ready(&mut self) {
        let mut lines = BufReader::new(self.0.stdout.as_mut().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().ends_with("ready")), "a victim did not start");
    }
}

impl Drop for Victim {
    fn drop(&mut self) {
        _ = (self.0.kill(), self.0.wait());
    }
}

/// Makes the first calls, which take time and memory that later ones do not.
fn warm_up(rig: &Rig) -> Result<Stream, Box<dyn std::error::Error>> {
    let stream = rig.device().stream()?;
    let mut draft = gpu_share::Layout::new().add::<u8>("x", &[1 << 20])?.allocate(rig.device())?;
    rig.delay_for(&stream, Duration::ZERO);
    draft.view_mut::<u8>("x")?.fill_bytes(1, &stream)?;
    gpu_copy::to_vec(&draft.bytes("x")?, &stream)?;
    Ok(stream)
}

fn be_killed(rig: &Rig) -> Outcome {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let (stream, mut part) = (&warm_up(rig)?, String::new());
    println!("ready");
    std::io::stdin().read_line(&mut part)?;
    let (owns, folder) = part.trim_end().split_once(' ').ok_or("no part was given")?;
    let (folder, alone) = (folder.as_ref(), &AtomicBool::new(false));
    let side = Side { rig, stream, folder, timeout: LONG, bytes: BYTES, alone };
    let error = side.play(owns.parse()?, &mut Tally::default());
    // Only a wrong byte may end it before the kill.
    thread::sleep(LONG);
    Err(error.into())
}

fn kill_real_processes(rig: &Rig) -> Outcome {
    let (stream, mut tally, mut round) = (&warm_up(rig)?, Tally::default(), 0);
    let free = || rig.device().memory_info().unwrap().free;
    while round < ROUNDS {
        // CUDA takes long to start, so many start at once, and then each waits for its turn.
        let (start, at_first) = (Instant::now(), free());
        let count = (at_first >> 31).clamp(1, 25).min((ROUNDS - round) as usize);
        let mut victims = Vec::from_iter((0..count).map(|_| Victim::start()));
        victims.iter_mut().for_each(Victim::wait_until_ready);
        let (each, started) = ((at_first - free()) / count, start.elapsed());
        while let Some(mut victim) = victims.pop() {
            // A fifth are stopped first, and killed only when the survivor has given up.
            let stops = round % 5 == 4;
            let (signal, timeout) =
                if stops { (Signal::STOP, LONG / 200) } else { (Signal::KILL, LONG) };
            let (folder, alone) = (tempfile::tempdir()?, &AtomicBool::new(false));
            let side = Side { rig, stream, folder: folder.path(), timeout, bytes: BYTES, alone };
            let input = victim.0.stdin.as_mut().unwrap();
            writeln!(input, "{} {}", round % 2 == 1, folder.path().display())?;
            let end = || kill_process(Pid::from_child(&victim.0), signal).unwrap();
            survive(&side, round, Duration::from_millis(80), &mut tally, end)?;
            victim.0.kill()?;
            assert_eq!(victim.0.wait()?.signal(), Some(Signal::KILL.as_raw()), "round {round}");
            until(|| free() + victims.len() * each + BYTES / 4 >= at_first);
            round += 1;
        }
        println!("{count} started in {started:?} and ended by {:?}", start.elapsed());
        println!("{at_first} bytes were free, and {} are; {tally:?}", free());
    }
    assert!(tally.arrived > 0, "no round got as far as a hand-over");
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn cuda() {
    Rig::on_cuda(1, if env::var_os(VICTIM).is_some() { be_killed } else { kill_real_processes });
}
