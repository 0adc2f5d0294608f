//! Calls that cover the whole device, beside captures.

use std::sync::mpsc::channel;
use std::thread;
use std::time::Duration;

use gpu_core::{Device, Error, GraphError};
use gpu_testkit::on_both;

on_both! {
    fn a_job_that_panics_costs_neither_the_capture_nor_the_next_job(rig) {
        let ([stream], (done, inbox)) = (rig.streams(), channel());
        stream.capture(|_| {
            rig.device().between_captures(|| panic!("on purpose"))?;
            rig.device().between_captures(move || done.send(()).unwrap())?;
            assert!(inbox.try_recv().is_err());
            Ok::<_, Error>(())
        })?;
        inbox.try_recv()?;
    }

    fn an_attached_values_device_sees_a_capture(rig) {
        struct Library(Device);
        let (library, [stream]) = (rig.device().attached(Library)?, rig.streams());
        let (_, waited) = stream.capture(|_| Ok::<_, Error>(library.0.synchronize()))?;
        assert!(matches!(waited, Err(Error::Graph(GraphError::DeviceCapturing { .. }))));
    }

    fn a_capture_lets_a_call_that_has_been_admitted_go_first(rig) {
        let (device, [stream], (admitted, inbox)) = (rig.device(), rig.streams(), channel());
        let wait = move || {
            admitted.send(()).unwrap();
            thread::sleep(Duration::from_millis(30));
            Ok(device.driver()?.synchronize(0)?)
        };
        thread::scope(|scope| {
            let waiter = scope.spawn(|| device.unless_capturing("a wait", wait));
            inbox.recv().unwrap();
            stream.capture(|_| waiter.join().unwrap())
        })?;
    }
}
