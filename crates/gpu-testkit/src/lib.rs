//! Runs one test on both drivers. For this workspace's tests only.

mod foreign;
mod stall;

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

pub use foreign::ForeignCapture;
use gpu_core::{Device, Stream};
pub use gpu_sim::{Builder, Capability, Schedule, Sim};
pub use stall::Stall;

/// What a test returns.
pub type Outcome = Result<(), Box<dyn std::error::Error>>;

/// The devices that a test runs on.
#[derive(Debug)]
pub struct Rig {
    devices: Vec<Device>,
    sim: Option<Arc<Sim>>,
}

impl Rig {
    /// Runs `test` on a simulator, and fails if the checker then has anything to say.
    #[track_caller]
    pub fn on_sim(sim: Builder<'_>, test: impl FnOnce(&Self) -> Outcome) {
        let sim = sim.build();
        let devices = Device::list(sim.clone(), (0, 0)).expect("the simulator opens");
        let outcome = test(&Self { devices, sim: Some(sim.clone()) });
        let reports = sim.finish();
        if let Err(error) = outcome {
            panic!("{error}\n{reports:#?}");
        }
        assert!(reports.is_empty(), "{reports:#?}");
    }

    /// As [`on_sim`](Self::on_sim) with this schedule, and fails rather than hangs if `test` deadlocks.
    #[track_caller]
    pub fn without_deadlock(
        schedule: Schedule,
        test: impl FnOnce(&Self) -> Outcome + Send + 'static,
    ) {
        let (done, outcome) = mpsc::channel();
        thread::spawn(move || {
            Self::on_sim(Sim::builder().schedule(schedule), test);
            done.send(())
        });
        outcome.recv_timeout(Duration::from_secs(20)).expect("the test ends, and passes");
    }

    /// Runs `test` on real CUDA, and fails if there are fewer than `devices` GPUs.
    #[track_caller]
    pub fn on_cuda(devices: usize, test: impl FnOnce(&Self) -> Outcome) {
        let found = Device::all().unwrap_or_else(|error| panic!("{error}"));
        assert!(found.len() >= devices, "the test needs {devices} GPUs");
        test(&Self { devices: found, sim: None }).unwrap_or_else(|error| panic!("{error}"));
    }

    /// The first device.
    pub fn device(&self) -> &Device {
        &self.devices[0]
    }

    /// Every device.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    /// The simulator, if that is what this is.
    pub fn sim(&self) -> Option<&Arc<Sim>> {
        self.sim.as_ref()
    }

    /// `N` new streams of the first device.
    pub fn streams<const N: usize>(&self) -> [Stream; N] {
        std::array::from_fn(|_| self.device().stream().expect("a stream can be made"))
    }

    /// Keeps work queued on `stream` from now on from running until the result is dropped.
    pub fn stall(&self, stream: &Stream) -> Stall {
        Stall::new(self.sim.as_deref(), stream)
    }

    /// Holds `stream` back for long enough that work which fails to wait for it runs first.
    pub fn delay(&self, stream: &Stream) {
        self.delay_for(stream, Duration::from_millis(100));
    }

    /// Keeps work queued on `stream` from now on from running until `time` has gone by.
    pub fn delay_for(&self, stream: &Stream, time: Duration) {
        let stall = self.stall(stream);
        thread::spawn(move || {
            thread::sleep(time);
            drop(stall);
        });
    }
}

/// Makes two tests of each function: `NAME::sim`, under the checker, and the ignored `NAME::cuda`.
/// After `two_gpus:`, the simulator has two devices and the second test is `cuda_two_gpus`.
#[macro_export]
macro_rules! on_both {
    (two_gpus: $($tests:tt)*) => { $crate::on_both!(@ 2 cuda_two_gpus $($tests)*); };
    (@ $devices:literal $cuda:ident $($(#[$meta:meta])* fn $name:ident($rig:ident) $body:block)*) => {$(
        $(#[$meta])*
        fn $name($rig: &$crate::Rig) -> $crate::Outcome {
            $body
            Ok(())
        }

        mod $name {
            #[test]
            fn sim() {
                $crate::Rig::on_sim($crate::Sim::builder().devices($devices), super::$name);
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn $cuda() {
                $crate::Rig::on_cuda($devices, super::$name);
            }
        }
    )*};
    ($($tests:tt)*) => { $crate::on_both!(@ 1 cuda $($tests)*); };
}
