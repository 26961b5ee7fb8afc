//! Streams and events. An event is the clock of its stream when it was last recorded.

use super::Out;
use crate::machine::{FIRST_STREAM_HANDLE, current_device, machine};
use crate::order::Clock;

export! {
    fn cuStreamCreate(stream: Out<usize>, _flags: u32) {
        stream.write(FIRST_STREAM_HANDLE + machine().new_stream());
    }

    fn cuStreamDestroy_v2(_stream: usize) {}

    fn cuStreamIsCapturing(_stream: usize, status: Out<i32>) {
        status.write(0);
    }

    fn cuStreamSynchronize(stream: usize) {
        let mut machine = machine();
        let operation = machine.enqueue(stream, "a wait");
        machine.wait_for(&operation.clock);
    }

    fn cuCtxSynchronize() {
        let mut machine = machine();
        let mut all = Clock::default();
        for stream in machine.streams.iter().filter(|stream| stream.device == current_device()) {
            all.join(&stream.clock);
        }
        machine.wait_for(&all);
    }

    fn cuEventCreate(event: Out<Box<Clock>>, _flags: u32) {
        event.write(Box::default());
    }

    fn cuEventDestroy_v2(event: Box<Clock>) {
        drop(event);
    }

    fn cuEventRecord(event: *mut Clock, stream: usize) {
        let mut machine = machine();
        let operation = machine.enqueue(stream, "an event");
        // SAFETY: `cuEventCreate` made the box, and events are used only under the machine's lock.
        unsafe { *event = operation.clock };
    }

    fn cuStreamWaitEvent(stream: usize, event: *const Clock, _flags: u32) {
        let mut machine = machine();
        let index = machine.stream_index(stream);
        // SAFETY: as in `cuEventRecord`.
        machine.streams[index].clock.join(unsafe { &*event });
    }

    fn cuEventSynchronize(event: *const Clock) {
        // SAFETY: as in `cuEventRecord`.
        machine().wait_for(unsafe { &*event });
    }

    /// The work is always over, and the host now knows that without having waited.
    fn cuEventQuery(event: *const Clock) {
        // SAFETY: as in `cuEventRecord`.
        machine().host.join(unsafe { &*event });
    }
}
