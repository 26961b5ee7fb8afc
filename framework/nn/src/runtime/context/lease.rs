//! Asking for sharded weights where they are used.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use candle_core::{Error, Result, Tensor, bail};

use super::Context;
use crate::runtime::storage::RELEASED;

/// Why a weight cannot be used, and what to do about it.
pub const ABSENT: &str = "a sharded weight was used where it is not gathered. Use a block's weights through that \
    block, in a step or a hook, and not in a task of nn::parallel; elsewhere, take a whole copy with Model::to_device";

/// Until a lease has been taken no weight is sharded, and an op need not look at its operands.
static HAS_LEASED: AtomicBool = AtomicBool::new(false);

/// One thread's use of the sharded weights of a model. Each method passes over all other tensors.
pub trait Lease: Send + Sync {
    /// Whether `tensor` is one of those weights, or a view of one.
    fn covers(&self, tensor: &Tensor) -> bool;

    /// Makes these `tensors` whole, at least until others have been needed twice.
    fn need(&self, tensors: &[&Tensor]) -> Result<()>;

    /// Makes a block's `weights` whole until the matching [`Self::leave`].
    fn enter(&self, weights: &[&Tensor]) -> Result<()>;

    /// Ends the latest block that has been entered.
    fn leave(&self);
}

/// Runs `f` with `lease` providing the weights that it uses.
pub(crate) fn with_lease<R>(lease: Arc<dyn Lease>, f: impl FnOnce() -> R) -> R {
    HAS_LEASED.store(true, Ordering::Relaxed);
    Context::with(|context| &mut context.step.lease, Some(lease), f)
}

fn current() -> Option<Arc<dyn Lease>> {
    Context::read(|context| context.step.lease.clone())
}

pub(crate) fn is_sharded(tensor: &Tensor) -> bool {
    HAS_LEASED.load(Ordering::Relaxed) && current().is_some_and(|lease| lease.covers(tensor))
}

/// Call it before the values of any of these `tensors` are read.
pub fn need<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<()> {
    if !HAS_LEASED.load(Ordering::Relaxed) {
        return Ok(());
    }
    let tensors = Vec::from_iter(tensors);
    if let Some(lease) = current() {
        lease.need(&tensors)?;
    }
    if tensors.iter().any(|tensor| tensor.storage_and_layout().0.dtype() == RELEASED) {
        bail!("{ABSENT}")
    }
    Ok(())
}

/// Runs the `forward` pass of a block that has these sharded `weights`.
pub(crate) fn holding<T>(weights: &[Tensor], forward: impl FnOnce() -> Result<T>) -> Result<T> {
    let Some(lease) = (!weights.is_empty()).then(current).flatten() else { return forward() };
    lease.enter(&Vec::from_iter(weights))?;
    let _leave = scopeguard::guard((), |()| lease.leave());
    forward()
}

/// Whether one of Candle's ops has failed because it has met a weight that is not gathered.
pub fn is_about_absent_weight(error: &Error) -> bool {
    match error {
        Error::Context { inner, .. } | Error::WithBacktrace { inner, .. } => {
            is_about_absent_weight(inner)
        }
        Error::DTypeMismatchBinaryOp { lhs, rhs, .. } => [*lhs, *rhs].contains(&RELEASED),
        Error::UnsupportedDTypeForOp(dtype, _) | Error::UnexpectedDType { got: dtype, .. } => {
            *dtype == RELEASED
        }
        _ => false,
    }
}
