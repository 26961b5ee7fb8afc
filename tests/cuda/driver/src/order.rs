//! Which work on a device is known to come after which, by vector clocks.

/// For each stream, how many of its operations are known to be over.
#[derive(Clone, Default)]
pub struct Clock(Vec<u64>);

/// One operation on a stream.
#[derive(Clone, Copy, PartialEq)]
pub struct Stamp {
    pub stream: usize,
    tick: u64,
}

impl Clock {
    /// Takes in what `other` knows.
    pub fn join(&mut self, other: &Self) {
        if self.0.len() < other.0.len() {
            self.0.resize(other.0.len(), 0);
        }
        for (own, &other) in self.0.iter_mut().zip(&other.0) {
            *own = other.max(*own);
        }
    }

    /// Whether it knows all that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        other
            .0
            .iter()
            .enumerate()
            .all(|(stream, &tick)| tick <= self.0.get(stream).copied().unwrap_or(0))
    }

    /// How many operations it knows of.
    pub fn ticks(&self) -> u64 {
        self.0.iter().sum()
    }

    pub fn is_after(&self, stamp: Stamp) -> bool {
        self.0.get(stamp.stream).is_some_and(|&tick| tick >= stamp.tick)
    }
}

pub struct Stream {
    pub device: usize,
    pub clock: Clock,
}

/// A launch, a copy, an allocation or a release.
pub struct Operation {
    pub name: String,
    pub device: usize,
    pub stamp: Stamp,
    /// What it comes after.
    pub clock: Clock,
}

impl Stream {
    /// The next operation on this stream, whose number is `index`. It follows all that the `host` has
    /// waited for.
    pub fn enqueue(&mut self, index: usize, host: &Clock, name: &str) -> Operation {
        self.clock.join(host);
        let ticks = &mut self.clock.0;
        ticks.resize(ticks.len().max(index + 1), 0);
        ticks[index] += 1;
        let stamp = Stamp { stream: index, tick: ticks[index] };
        Operation { name: name.to_owned(), device: self.device, stamp, clock: self.clock.clone() }
    }
}
