//! Sums over all ranks that go on while the caller does other work.
//!
//! A sum is cut into pieces, and a piece takes two exchanges. Each rank receives one slice of everyone's values and adds them
//! up, and then all gather the summed slices. That keeps both directions of every link busy, where Open MPI's
//! `MPI_Iallreduce` on a few ranks sends all values one way and then all sums back.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::mem::ManuallyDrop;

use mpi::ffi::{self, MPI_Request};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{AsRaw, Communicator};

/// Over TCP, Open MPI sends up to 64 KiB at once. A longer message first waits for the receiver's consent, which queues
/// behind all that the receiver is sending itself.
const MAX_SLICE_ELEMENTS: usize = 16_000;

/// With shorter slices the messages cost more than their bytes, and one `MPI_Iallreduce` is faster.
const MIN_SLICE_ELEMENTS: usize = 1_000;

/// Enough to fill a socket's buffer. MPI looks at each of them whenever it is called.
const MAX_ACTIVE_PIECES: usize = 32;

/// The number of pieces that must have finished for a sum to be done.
#[derive(Clone, Copy)]
pub(super) struct Ticket(usize);

/// Sums that all ranks start in the same order.
pub(super) struct SumQueue {
    /// Collectives on one communicator must start in the same order everywhere. When a piece's second exchange starts
    /// depends on timing, so those have a communicator of their own.
    first_exchanges: SimpleCommunicator,
    second_exchanges: SimpleCommunicator,
    waiting: VecDeque<Piece>,
    /// MPI uses their buffers, so they are not freed with the queue.
    active: ManuallyDrop<VecDeque<Exchange>>,
    finished_pieces: usize,
}

/// A part of the buffers that [`SumQueue::start`] was given.
struct Piece {
    values: *const f32,
    sums: *mut f32,
    len: usize,
}

/// A piece that MPI is working on.
struct Exchange {
    piece: Piece,
    request: MPI_Request,
    /// Whether it receives slices to add up, and not yet the sums.
    awaits_slices: bool,
    summed_slice: Vec<f32>,
}

impl SumQueue {
    pub fn new(world: &SimpleCommunicator) -> Self {
        Self {
            first_exchanges: world.duplicate(),
            second_exchanges: world.duplicate(),
            waiting: VecDeque::new(),
            active: ManuallyDrop::default(),
            finished_pieces: 0,
        }
    }

    /// # Safety
    ///
    /// The caller must neither touch nor free either buffer until the sum [is done](Self::is_done).
    pub unsafe fn start(&mut self, values: &[f32], sums: &mut [f32]) -> Ticket {
        assert_eq!(values.len(), sums.len());
        let ranks = self.first_exchanges.size() as usize;
        let slice_len = values.len() / ranks;
        let in_slices = if slice_len < MIN_SLICE_ELEMENTS { 0 } else { slice_len * ranks };
        let (values, other_values) = values.split_at(in_slices);
        let (sums, other_sums) = sums.split_at_mut(in_slices);
        let piece_len = MAX_SLICE_ELEMENTS * ranks;
        let pieces = values.chunks(piece_len).zip(sums.chunks_mut(piece_len));
        let rest = (!other_values.is_empty()).then_some((other_values, other_sums));
        self.waiting.extend(pieces.chain(rest).map(|(values, sums)| Piece {
            values: values.as_ptr(),
            sums: sums.as_mut_ptr(),
            len: values.len(),
        }));
        let ticket = Ticket(self.finished_pieces + self.active.len() + self.waiting.len());
        self.advance();
        ticket
    }

    /// Moves the sums along, without waiting.
    pub fn advance(&mut self) {
        for exchange in self.active.iter_mut().filter(|exchange| exchange.awaits_slices) {
            if !exchange.is_complete() {
                break;
            }
            exchange.add_and_gather(&self.second_exchanges);
        }
        while self
            .active
            .pop_front_if(|first| !first.awaits_slices && first.is_complete())
            .is_some()
        {
            self.finished_pieces += 1;
        }
        while self.active.len() < MAX_ACTIVE_PIECES
            && let Some(piece) = self.waiting.pop_front()
        {
            self.active.push_back(Exchange::start(piece, &self.first_exchanges));
        }
    }

    /// [`Self::advance`], and then whether the sum of this ticket is there.
    pub fn is_done(&mut self, Ticket(pieces): Ticket) -> bool {
        self.advance();
        self.finished_pieces >= pieces
    }
}

impl Exchange {
    fn start(piece: Piece, communicator: &SimpleCommunicator) -> Self {
        let slice_len = piece.len / communicator.size() as usize;
        let awaits_slices = slice_len >= MIN_SLICE_ELEMENTS;
        let (from, to) = (piece.values.cast(), piece.sums.cast());
        let communicator = communicator.as_raw();
        // SAFETY: both buffers have `len` floats, and are ours until the piece has finished.
        unsafe {
            let (float, mut request) = (ffi::RSMPI_FLOAT, ffi::RSMPI_REQUEST_NULL);
            if awaits_slices {
                let each = slice_len as c_int;
                ffi::MPI_Ialltoall(from, each, float, to, each, float, communicator, &mut request);
            } else {
                let (len, sum) = (piece.len as c_int, ffi::RSMPI_SUM);
                ffi::MPI_Iallreduce(from, to, len, float, sum, communicator, &mut request);
            }
            Self { piece, request, awaits_slices, summed_slice: Vec::new() }
        }
    }

    fn is_complete(&mut self) -> bool {
        let mut is_complete = 0;
        // SAFETY: the request is active, or else null, which MPI accepts.
        unsafe { ffi::MPI_Test(&mut self.request, &mut is_complete, ffi::RSMPI_STATUS_IGNORE) };
        is_complete != 0
    }

    /// Adds up the received slices in the order of the ranks, and starts to gather everyone's in their place.
    fn add_and_gather(&mut self, communicator: &SimpleCommunicator) {
        let Piece { sums, len, .. } = self.piece;
        let slice_len = len / communicator.size() as usize;
        // SAFETY: the buffer is ours, and MPI has finished with it.
        let (first, others) = unsafe { std::slice::from_raw_parts(sums, len) }.split_at(slice_len);
        self.summed_slice = first.to_vec();
        for slice in others.chunks_exact(slice_len) {
            for (sum, value) in self.summed_slice.iter_mut().zip(slice) {
                *sum += value;
            }
        }
        let (from, to) = (self.summed_slice.as_ptr().cast(), sums.cast());
        let (each, communicator) = (slice_len as c_int, communicator.as_raw());
        // SAFETY: `to` has a slice for each rank, and `from` lives as long as the request.
        unsafe {
            let float = ffi::RSMPI_FLOAT;
            ffi::MPI_Iallgather(from, each, float, to, each, float, communicator, &mut self.request)
        };
        self.awaits_slices = false;
    }
}
