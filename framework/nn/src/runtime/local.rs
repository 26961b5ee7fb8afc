//! Changing a thread's state for the length of a call.

use std::cell::RefCell;
use std::thread::LocalKey;

/// Runs `f` with one `field` of a thread's `state` set to `value`, and restores that field afterwards, on a
/// panic too. What `f` changes in the other fields stays.
pub(crate) fn with_field<S, T, R>(
    state: &'static LocalKey<RefCell<S>>,
    field: fn(&mut S) -> &mut T,
    value: T,
    f: impl FnOnce() -> R,
) -> R {
    let replace = |value| state.with_borrow_mut(|state| std::mem::replace(field(state), value));
    let _restore = scopeguard::guard(replace(value), |previous| drop(replace(previous)));
    f()
}
