//! What the framework knows of the strategies that a program is linked with.

use super::Accelerator;

/// Lets settings choose a strategy, and error messages recommend it. A strategy works without.
///
/// ```
/// use candle_lightning::strategy::Registration;
///
/// candle_lightning::register_strategy!(Registration::new("gossip").spanning_processes());
/// ```
#[derive(Debug)]
pub struct Registration {
    name: &'static str,
    pub(crate) spans_processes: bool,
    default_for: Option<DefaultFor>,
}

/// Settings that choose a strategy when none is given.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum DefaultFor {
    /// `trainer.devices` above 1.
    SeveralDevices,
    /// This `trainer.accelerator`.
    Accelerator(Accelerator),
}

inventory::collect!(Registration);

/// Submits a [`Registration`](crate::strategy::Registration).
#[macro_export]
macro_rules! register_strategy {
    ($registration:expr) => {
        $crate::internal::inventory::submit! { $registration }
    };
}

impl Registration {
    /// For the strategy whose `type` is `name`.
    pub const fn new(name: &'static str) -> Self {
        Self { name, spans_processes: false, default_for: None }
    }

    /// Says that it can run in several processes.
    pub const fn spanning_processes(self) -> Self {
        Self { spans_processes: true, ..self }
    }

    /// Has it replace `single_device` under these settings. It must have that strategy's keys.
    pub const fn default_for(self, settings: DefaultFor) -> Self {
        Self { default_for: Some(settings), ..self }
    }

    /// The name of the strategy that these settings choose.
    pub(crate) fn chosen_by(settings: DefaultFor) -> Option<&'static str> {
        Self::names(|known| known.default_for == Some(settings)).first().copied()
    }

    /// The `wanted` strategies in words, such as "a, b or c".
    pub(crate) fn list(wanted: impl Fn(&Self) -> bool) -> String {
        match Self::names(wanted).split_last() {
            None => "a strategy of candle-lightning-strategies".into(),
            Some((only, [])) => (*only).into(),
            Some((last, others)) => format!("{} or {last}", others.join(", ")),
        }
    }

    /// Sorted, since the linker decides the order of registration.
    fn names(wanted: impl Fn(&Self) -> bool) -> Vec<&'static str> {
        let all = inventory::iter::<Self>.into_iter();
        let mut names: Vec<_> = all.filter(|known| wanted(known)).map(|known| known.name).collect();
        names.sort_unstable();
        names
    }
}
