//! Runs every scenario in miniature on the simulator, whose checker finds races and leaks. The
//! figures mean nothing there.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use gpu_alloc::{Device, Heap};
use gpu_sim::{Access, Launch, Plan, Sim};

use super::SUBJECTS;
use super::bench::{Bench, Scale, Side};
use super::work::tagged;
use crate::harness::Rows;

pub(super) type Subject = fn(&Bench, &mut Rows) -> Result<()>;

fn spin(launch: &Launch<'_>) -> Plan {
    let time = Duration::from_nanos(u64::from_ne_bytes(launch.parameter(0)));
    Plan::new([], move |_| std::thread::sleep(time))
}

fn verify(launch: &Launch<'_>) -> Plan {
    let bytes = u64::from_ne_bytes(launch.parameter(1)) as usize;
    let (tag, wrong) = (u32::from_ne_bytes(launch.parameter(2)) as u8, launch.address(3));
    Plan::new([Access::read(launch.address(0), bytes)], move |kernel| {
        if kernel.bytes(0) != vec![tag; bytes] {
            // SAFETY: it is a live word of pinned memory. It is left out of the accesses because
            // streams may set it in any order.
            unsafe { AtomicU32::from_ptr(wrong as *mut u32) }.store(1, Relaxed);
        }
    })
}

fn bump(launch: &Launch<'_>) -> Plan {
    let bytes = 4 * u64::from(u32::from_ne_bytes(launch.parameter(2)));
    let (pool, rows) = (launch.address(0), launch.shape().grid[0] as usize);
    let plan = Plan::new([Access::read(launch.address(1), 4 * rows)], move |kernel| {
        for row in 0..rows {
            let piece = u64::from(u32::from_ne_bytes(kernel.bytes(0).as_chunks().0[row]));
            let piece = kernel.reach(Access::read_write(pool + piece * bytes, bytes as usize));
            kernel.bytes_mut(piece).iter_mut().for_each(|byte| *byte += 1);
        }
    });
    plan.reaching(pool)
}

fn miniature() -> Result<(Arc<Sim>, Bench)> {
    let sim = Sim::builder().call_sites(false).build();
    // SAFETY: each plan touches what its kernel does.
    unsafe {
        sim.define_kernel("spin", spin);
        sim.define_kernel("verify", verify);
        sim.define_kernel("bump", bump);
    }
    let bench =
        Bench::new(Device::with_driver(sim.clone(), 0)?, Scale { bytes: 1024, length: 20 })?;
    Ok((sim, bench))
}

#[test]
fn every_subject_gives_rows_under_its_prefix_and_leaves_no_report() -> Result<()> {
    for (prefix, run) in SUBJECTS {
        let ((sim, bench), mut rows) = (miniature()?, Rows::new(&[]));
        run(&bench, &mut rows)?;
        drop(bench);
        assert_eq!(sim.finish().first().map(ToString::to_string), None, "{prefix}");
        assert!(rows.has(prefix));
        for row in rows.to_json().as_array().unwrap() {
            assert!(row["name"].as_str().unwrap().starts_with(prefix), "{row}");
            assert!(row["speedup"].as_f64().is_some_and(|speedup| speedup > 0.0), "{row}");
        }
        rows.print();
    }
    Ok(())
}

#[test]
fn a_wrong_byte_gives_an_error_and_no_row() -> Result<()> {
    let ((_, bench), mut rows) = (miniature()?, Rows::new(&[]));
    let (heap, stream) = (Heap::new(&bench.device)?, bench.device.stream()?);
    let outcome = bench.compare(&mut rows, "busy/x", [("time", "ms")], |side| {
        let expected = if side == Side::Ours { 1 } else { 2 };
        bench.work.verify(&tagged(&heap, 100, 1, &stream)?, expected, &stream).map(|()| [1.0])
    });
    let message = "busy/x, the baseline: a buffer did not hold the bytes that were written to it";
    assert_eq!(
        (format!("{:#}", outcome.unwrap_err()).as_str(), rows.has("busy/")),
        (message, false)
    );
    Ok(())
}
