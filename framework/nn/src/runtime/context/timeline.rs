//! Which tensors were made while gradients were off.
//!
//! A `Tensor` method records its op whatever the gradient mode is. But Candle numbers its tensors in
//! the order in which they are made, so it is enough to note the numbers at which the mode changed.
//! The numbers are shared by the whole process, which is why each step has a timeline of its own.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use candle_core::{Device, Tensor};
use parking_lot::{Condvar, Mutex};

/// A thread's own timeline lasts as long as the thread, so it merges the least recently used spans,
/// but keeps at least this many apart. The timeline of a step ends with the step, and keeps them all.
const REMEMBERED_SPANS: usize = 1 << 16;

/// How long a thread waits for the others to leave their mode. They may be waiting for a lock that
/// it holds.
const MODE_CHANGE_TIMEOUT: Duration = Duration::from_secs(30);

/// A place in the order in which tensors are made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Moment(u64);

impl Moment {
    /// When `tensor` was made. No other tensor has this moment.
    pub fn of(tensor: &Tensor) -> Self {
        let mut number = IdReader(0);
        tensor.id().hash(&mut number);
        Self(number.0)
    }

    /// Later than every tensor so far, and earlier than every further one.
    pub fn now() -> Self {
        Self::of(&Tensor::new(0u8, &Device::Cpu).expect("a scalar fits"))
    }
}

/// A `TensorId` shows its number only to a hasher.
struct IdReader(u64);

impl Hasher for IdReader {
    fn write_usize(&mut self, number: usize) {
        self.0 = number as u64;
    }

    fn write(&mut self, _: &[u8]) {
        unreachable!("the id of the pinned Candle is one usize")
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

/// The gradient mode in which a tensor was made.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Mode {
    Enabled,
    Disabled,
    /// Threads in both modes were running, or it is too long ago.
    Unknown,
}

/// The history of the gradient mode, for one thread or step and the tasks that it starts. Those of
/// its threads that run at one time are in the same mode.
#[derive(Debug)]
pub(crate) struct Timeline {
    /// Knows about the tensors from before `start`.
    parent: Option<Arc<Timeline>>,
    start: Moment,
    state: Mutex<State>,
    all_left: Condvar,
}

#[derive(Debug)]
struct State {
    /// The present mode.
    mode: Mode,
    /// When the present mode began.
    since: Moment,
    /// How many threads hold the mode lock.
    threads: usize,
    /// The past times in another mode than `Enabled`, by their starts. They do not overlap.
    spans: BTreeMap<Moment, Span>,
    merges_old_spans: bool,
    /// How often a span has been added or looked up.
    uses: u64,
    children_running: usize,
    children_started: usize,
}

#[derive(Debug)]
struct Span {
    end: Moment,
    mode: Mode,
    /// The number of the latest use of this span, or of the time between it and the next.
    last_used: u64,
}

impl Timeline {
    /// A timeline whose mode lock the calling thread holds.
    pub fn new(parent: Option<Arc<Self>>, is_enabled: bool) -> Self {
        let start = Moment::now();
        let state = State {
            merges_old_spans: parent.is_none(),
            uses: 0,
            mode: mode_for(is_enabled),
            since: start,
            threads: 1,
            spans: BTreeMap::new(),
            children_running: 0,
            children_started: 0,
        };
        Self { parent, start, state: Mutex::new(state), all_left: Condvar::new() }
    }

    /// When its step or thread began.
    pub fn start(&self) -> Moment {
        self.start
    }

    /// The mode in which the tensor of this `moment` was made.
    pub fn mode_at(&self, moment: Moment) -> Mode {
        if moment < self.start {
            return self.parent.as_ref().map_or(Mode::Enabled, |parent| parent.mode_at(moment));
        }
        let mut state = self.state.lock();
        if moment >= state.since {
            return state.mode;
        }
        let State { spans, uses, .. } = &mut *state;
        let Some((_, span)) = spans.range_mut(..=moment).next_back() else { return Mode::Enabled };
        *uses += 1;
        span.last_used = *uses;
        if moment < span.end { span.mode } else { Mode::Enabled }
    }

    /// Takes the mode lock, once no other thread holds it in the opposite mode.
    pub fn lock_mode(&self, is_enabled: bool) {
        let wanted = mode_for(is_enabled);
        let conflicts = |state: &mut State| {
            state.threads > 0 && state.mode != wanted && state.mode != Mode::Unknown
        };
        let mut state = self.state.lock();
        if conflicts(&mut state) {
            self.all_left.wait_while_for(&mut state, conflicts, MODE_CHANGE_TIMEOUT);
        }
        if state.threads == 0 {
            state.switch_to(wanted);
        } else if state.mode != wanted {
            state.switch_to(Mode::Unknown);
        }
        state.threads += 1;
    }

    pub fn unlock_mode(&self) {
        let mut state = self.state.lock();
        state.threads -= 1;
        if state.threads == 0 {
            self.all_left.notify_all();
        }
    }

    /// Runs `f` with a timeline of its own, which never waits for this one's threads. What it made
    /// without gradients is remembered here, for tensors that outlive it.
    pub fn with_child<R>(self: &Arc<Self>, is_enabled: bool, f: impl FnOnce(Arc<Self>) -> R) -> R {
        let mut state = self.state.lock();
        state.children_running += 1;
        state.children_started += 1;
        let running = RunningChild {
            child: Arc::new(Self::new(Some(self.clone()), is_enabled)),
            number: state.children_started,
            started_alone: state.children_running == 1,
        };
        drop(state);
        f(running.child.clone())
    }
}

/// Hands a child's spans to its parent when it ends.
struct RunningChild {
    child: Arc<Timeline>,
    /// How many children the parent had started, this one included.
    number: usize,
    /// Whether no other child was running when this one started.
    started_alone: bool,
}

impl Drop for RunningChild {
    fn drop(&mut self) {
        let mut child = self.child.state.lock();
        child.switch_to(Mode::Enabled);
        let mut parent = self.child.parent.as_ref().expect("it is a child").state.lock();
        parent.children_running -= 1;
        if parent.mode != Mode::Enabled {
            return;
        }
        // If another child ran at the same time, a tensor from one of these spans may be that one's.
        let ran_alone = self.started_alone && parent.children_started == self.number;
        for (start, span) in std::mem::take(&mut child.spans) {
            let mode = if ran_alone { span.mode } else { Mode::Unknown };
            parent.since = parent.since.max(span.end);
            parent.remember(start, Span { mode, ..span });
        }
    }
}

fn mode_for(is_enabled: bool) -> Mode {
    if is_enabled { Mode::Enabled } else { Mode::Disabled }
}

impl State {
    fn switch_to(&mut self, mode: Mode) {
        if mode == self.mode {
            return;
        }
        let now = Moment::now();
        if self.mode != Mode::Enabled {
            self.remember(self.since, Span { end: now, mode: self.mode, last_used: 0 });
        }
        self.mode = mode;
        self.since = now;
    }

    /// Adds a span, merged with those that it overlaps into one of unknown mode.
    fn remember(&mut self, mut start: Moment, mut span: Span) {
        while let Some((&other_start, other)) = self.spans.range(..span.end).next_back()
            && other.end > start
        {
            start = start.min(other_start);
            span.end = span.end.max(other.end);
            span.mode = Mode::Unknown;
            self.spans.remove(&other_start);
        }
        self.uses += 1;
        self.spans.insert(start, Span { last_used: self.uses, ..span });
        if self.merges_old_spans && self.spans.len() > 3 * REMEMBERED_SPANS {
            self.merge_old_spans();
        }
    }

    /// Makes each run of old spans one of unknown mode. To drop them would give their tensors gradients.
    fn merge_old_spans(&mut self) {
        let mut uses: Vec<_> = self.spans.values().map(|span| span.last_used).collect();
        let (_, &mut oldest_kept, _) =
            uses.select_nth_unstable_by(REMEMBERED_SPANS, |a, b| b.cmp(a));
        let is_old = |span: &Span| span.last_used < oldest_kept;
        let mut merged: Vec<(Moment, Span)> = Vec::new();
        for (start, span) in std::mem::take(&mut self.spans) {
            match merged.last_mut() {
                Some((_, previous)) if is_old(previous) && is_old(&span) => {
                    *previous = Span { mode: Mode::Unknown, ..span };
                }
                _ => merged.push((start, span)),
            }
        }
        self.spans = merged.into_iter().collect();
    }
}
