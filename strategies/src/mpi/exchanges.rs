//! Exchanges among all ranks that go on while the caller does other work.
//!
//! A buffer has a row for each rank, and is cut into pieces of the same columns of every row. A piece has two steps, of which
//! an exchange makes one or both. Each rank receives its own row's slice from everyone and adds those up; then it sends that
//! slice to everyone. That keeps both directions of every link busy, where Open MPI's `MPI_Iallreduce` on a few ranks sends
//! all values one way and then all sums back.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::mem::ManuallyDrop;

use candle_lightning::nn::flat::Exchange;
use mpi::ffi::{self, MPI_Request};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{AsRaw, Communicator};

/// Over TCP, Open MPI sends up to 64 KiB at once. A longer message first waits for the receiver's consent, which queues
/// behind all that the receiver is sending itself.
const MAX_SLICE_ELEMENTS: usize = 16_000;

/// Enough to fill a socket's buffer. MPI looks at each of their messages whenever it is called.
const MAX_ACTIVE_PIECES: usize = 32;

/// The number of pieces that must have finished for an exchange to be done.
#[derive(Clone, Copy)]
pub(super) struct Ticket(usize);

/// Exchanges that all ranks start in the same order.
pub(super) struct Queue {
    communicator: SimpleCommunicator,
    waiting: VecDeque<Piece>,
    /// MPI uses their buffers, so they are not freed with the queue.
    active: ManuallyDrop<VecDeque<Piece>>,
    finished_pieces: usize,
}

/// Messages with one tag arrive in the order in which they are sent. When a piece's second step starts depends on timing, so
/// each step has a tag of its own.
#[derive(Clone, Copy, PartialEq)]
enum Step {
    Summing,
    Gathering,
}

struct Piece {
    exchange: Exchange,
    /// Its slice of the first row of a buffer that [`Queue::start`] was given.
    first_slice: *mut f32,
    slice_len: usize,
    row_len: usize,
    step: Step,
    /// The slices to add up, by rank.
    terms: Vec<f32>,
    requests: Vec<MPI_Request>,
}

impl Queue {
    pub fn new(world: &SimpleCommunicator) -> Self {
        Self {
            communicator: world.duplicate(),
            waiting: VecDeque::new(),
            active: ManuallyDrop::default(),
            finished_pieces: 0,
        }
    }

    /// # Safety
    ///
    /// The caller must neither touch nor free the `rows` until the exchange [is done](Self::is_done).
    pub unsafe fn start(&mut self, exchange: Exchange, rows: &mut [f32]) -> Ticket {
        let row_len = rows.len() / self.communicator.size() as usize;
        let rows = rows.as_mut_ptr();
        self.waiting.extend((0..row_len).step_by(MAX_SLICE_ELEMENTS).map(|column| Piece {
            exchange,
            first_slice: rows.wrapping_add(column),
            slice_len: MAX_SLICE_ELEMENTS.min(row_len - column),
            row_len,
            step: Step::Summing,
            terms: Vec::new(),
            requests: Vec::new(),
        }));
        let ticket = Ticket(self.finished_pieces + self.active.len() + self.waiting.len());
        self.advance();
        ticket
    }

    /// Moves the exchanges along, without waiting.
    pub fn advance(&mut self) {
        let is_finished =
            |piece: &mut Piece| piece.step == Step::Gathering && piece.has_ended_step();
        while self.active.pop_front_if(is_finished).is_some() {
            self.finished_pieces += 1;
        }
        while self.active.len() < MAX_ACTIVE_PIECES
            && let Some(mut piece) = self.waiting.pop_front()
        {
            piece.start_summing(&self.communicator);
            self.active.push_back(piece);
        }
        for piece in self.active.iter_mut().filter(|piece| piece.step == Step::Summing) {
            if !piece.has_ended_step() {
                break;
            }
            piece.add_and_start_gathering(&self.communicator);
        }
    }

    /// [`Self::advance`], and then whether the exchange of this ticket is over.
    pub fn is_done(&mut self, Ticket(pieces): Ticket) -> bool {
        self.advance();
        self.finished_pieces >= pieces
    }
}

impl Piece {
    fn slice_of(&self, rank: usize) -> *mut f32 {
        self.first_slice.wrapping_add(rank * self.row_len)
    }

    fn start_summing(&mut self, communicator: &SimpleCommunicator) {
        if self.exchange == Exchange::AllGather {
            return;
        }
        self.terms.reserve_exact(communicator.size() as usize * self.slice_len);
        let terms = self.terms.as_mut_ptr();
        self.transfer(communicator, |piece, peer| {
            (piece.slice_of(peer), terms.wrapping_add(peer * piece.slice_len))
        });
    }

    /// Adds up the slices in the order of the ranks, in the place of this rank's, and starts to send that.
    fn add_and_start_gathering(&mut self, communicator: &SimpleCommunicator) {
        let (ranks, own) =
            (communicator.size() as usize, self.slice_of(communicator.rank() as usize));
        if self.exchange != Exchange::AllGather {
            // SAFETY: the slice is ours, and MPI has filled the terms of all other ranks.
            let sums = unsafe {
                let own_term =
                    self.terms.as_mut_ptr().add(communicator.rank() as usize * self.slice_len);
                own_term.copy_from_nonoverlapping(own, self.slice_len);
                self.terms.set_len(ranks * self.slice_len);
                std::slice::from_raw_parts_mut(own, self.slice_len)
            };
            let (first, others) = self.terms.split_at(self.slice_len);
            sums.copy_from_slice(first);
            for terms in others.chunks_exact(self.slice_len) {
                sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
            }
            self.terms = Vec::new();
        }
        self.step = Step::Gathering;
        if self.exchange != Exchange::ReduceScatter {
            self.transfer(communicator, |piece, peer| (own, piece.slice_of(peer)));
        }
    }

    /// Starts to send a slice to every other rank and to receive one, at the two `places` for that peer.
    fn transfer(
        &mut self,
        communicator: &SimpleCommunicator,
        places: impl Fn(&Self, usize) -> (*mut f32, *mut f32),
    ) {
        let (rank, ranks) = (communicator.rank(), communicator.size());
        let (len, tag, communicator) =
            (self.slice_len as c_int, self.step as c_int, communicator.as_raw());
        // Each rank begins with its neighbour, so that not all send to the same one at once.
        for peer in (1..ranks).map(|distance| (rank + distance) % ranks) {
            let (from, to) = places(self, peer as usize);
            // SAFETY: both places have `len` floats, and are ours until the step has ended.
            unsafe {
                let (float, mut requests) = (ffi::RSMPI_FLOAT, [ffi::RSMPI_REQUEST_NULL; 2]);
                ffi::MPI_Irecv(to.cast(), len, float, peer, tag, communicator, &mut requests[0]);
                ffi::MPI_Isend(from.cast(), len, float, peer, tag, communicator, &mut requests[1]);
                self.requests.extend(requests);
            }
        }
    }

    fn has_ended_step(&mut self) -> bool {
        let (count, mut have_ended) = (self.requests.len() as c_int, 0);
        // SAFETY: the requests are active, or else null, which MPI accepts.
        unsafe {
            ffi::MPI_Testall(
                count,
                self.requests.as_mut_ptr(),
                &mut have_ended,
                ffi::RSMPI_STATUSES_IGNORE,
            )
        };
        have_ended != 0
    }
}
