//! Times a stretch of a stream, with a deadline on the wait.

use std::time::Duration;

use gpu_event::{Device, Event, EventFlags, Result};

fn main() -> Result<()> {
    let device = Device::open(0).or_else(|_| Device::with_driver(gpu_sim::Sim::new(), 0))?;
    let stream = device.stream()?;
    let [mut start, mut end] = [(); 2].map(|()| Event::with_flags(EventFlags::TIMING));
    start.record(&stream)?;
    // The work to be timed goes here.
    end.record(&stream)?;
    end.synchronize_timeout(Duration::from_secs(5))?;
    println!("{:?} on {}", end.elapsed_since(&start)?, device.properties().name);
    Ok(())
}
