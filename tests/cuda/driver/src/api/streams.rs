//! Streams and events.

use super::{ERROR_NOT_READY, Out};
use crate::machine::{FIRST_STREAM_HANDLE, current_device, machine};
use crate::order::Clock;

const DISABLE_TIMING: u32 = 2;

#[derive(Default)]
struct Event {
    /// That of its stream when it was last recorded.
    clock: Clock,
    has_timing: bool,
    /// Whether it has been asked about since.
    is_queried: bool,
}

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

    fn cuEventCreate(event: Out<Box<Event>>, flags: u32) {
        event.write(Box::new(Event { has_timing: flags & DISABLE_TIMING == 0, ..Event::default() }));
    }

    fn cuEventDestroy_v2(event: Box<Event>) {
        drop(event);
    }

    fn cuEventRecord(event: *mut Event, stream: usize) {
        let mut machine = machine();
        // SAFETY: `cuEventCreate` made the box, and events are used only under the machine's lock.
        let event = unsafe { &mut *event };
        (event.clock, event.is_queried) = (machine.enqueue(stream, "an event").clock, false);
    }

    fn cuStreamWaitEvent(stream: usize, event: *const Event, _flags: u32) {
        let mut machine = machine();
        let index = machine.stream_index(stream);
        // SAFETY: as in `cuEventRecord`.
        machine.streams[index].clock.join(unsafe { &(*event).clock });
    }

    fn cuEventSynchronize(event: *const Event) {
        // SAFETY: as in `cuEventRecord`.
        machine().wait_for(unsafe { &(*event).clock });
    }

    /// Work that the host has not waited for is under way at the first query, and over at the second.
    fn cuEventQuery(event: *mut Event) {
        let mut machine = machine();
        // SAFETY: as in `cuEventRecord`.
        let event = unsafe { &mut *event };
        if !std::mem::replace(&mut event.is_queried, true) && !machine.host.covers(&event.clock) {
            return ERROR_NOT_READY;
        }
        machine.host.join(&event.clock);
    }

    /// Every operation takes a microsecond.
    fn cuEventElapsedTime_v2(milliseconds: Out<f32>, start: &Event, end: &Event) {
        if ![start, end].iter().all(|event| event.has_timing && machine().host.covers(&event.clock)) {
            fault!("the time is taken between events that have no timing, or may not be over")
        }
        milliseconds.write((end.clock.ticks() - start.clock.ticks()) as f32 / 1000.);
    }
}
