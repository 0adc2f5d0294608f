//! What needs a process of its own: the environment, and the count of descriptors.

use std::process::Command;
use std::{env, fs, thread};

use gpu_share::{Error, Layout};
use gpu_testkit::Outcome;

use crate::world::{World, on_sim, receive, send, until};

const CHILD: &str = "GPURT_TEST_CHILD";

/// Runs the calling test again in a new process, with a limit of 8 MiB, and there runs `body`.
fn in_child(body: impl FnOnce(&World<'_>) -> Outcome) {
    if env::var_os(CHILD).is_some() {
        return on_sim(body);
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", "--test-threads=2", thread::current().name().unwrap()]);
    let output = command.envs([(CHILD, "1"), ("GPURT_MEMORY_LIMIT", "8MiB")]).output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(said.contains("1 passed"), "{said}");
}

#[test]
fn the_environment_limits_each_layout() {
    in_child(|world| {
        let allocate =
            |bytes| Layout::new().add::<u8>("x", &[bytes])?.allocate(world.first.device());
        let _drafts = [allocate(8 << 20)?, allocate(8 << 20)?];
        let error = allocate((8 << 20) + 1).unwrap_err();
        let names_it = error.to_string().contains("raise or unset GPURT_MEMORY_LIMIT");
        assert!(error.is_out_of_memory() && names_it, "{error}");
        Ok(())
    });
}

#[test]
fn no_descriptor_is_left_by_a_use_or_a_refusal() {
    in_child(|world| {
        let open = || fs::read_dir("/proc/self/fd").unwrap().count();
        let before = open();
        let (published, attached) = (world.publish()?, world.attach()?);
        world.endpoint.status()?;
        fails!(unsafe { world.endpoint.attach(&[]) }, Error::NoSuchGpu { .. });
        fails!(unsafe { world.endpoint.connect(&[]) }, Error::WrongKind { .. });
        fails!(world.endpoint.listen(), Error::NameInUse { .. });
        drop((published, attached));
        let (ours, theirs) = world.channel()?;
        send(&ours, 1, 1, &world.first)?;
        drop((receive(&theirs, &world.second)?, ours, theirs));
        // The simulator closes its own end of an exported page when it is asked what is free.
        until(|| world.first.device().memory_info().is_ok() && open() == before);
        Ok(())
    });
}
