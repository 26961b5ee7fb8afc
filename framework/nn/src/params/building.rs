//! What a thread knows while it builds a model. A `VarBuilder` has no way to carry it, and layers are made
//! without one too.

use std::cell::RefCell;
use std::sync::Arc;

use candle_core::Tensor;

use super::adapters::Search;
use super::frozen::Format;
use super::request::Request;
use super::resize::Resize;
use super::sharding::Unclaimed;
use super::ties::Uses;
use crate::runtime::with_field;

thread_local! {
    static BUILDING: RefCell<Building> = RefCell::default();
}

#[derive(Default)]
pub(super) struct Building {
    /// What the tensor that is being asked for is to its layer.
    pub request: Request,
    /// Its initial values, which an `Init` cannot hold.
    pub start: Option<Tensor>,
    /// Set inside [`hold`](super::frozen::hold).
    pub format: Option<Format>,
    /// Set inside [`resizing_vocabulary`](super::resizing_vocabulary).
    pub resize: Option<Resize>,
    /// Set inside [`Adapters::add_to`](super::adapters::Adapters::add_to).
    pub search: Option<Search>,
    /// Set while a store builds a model.
    pub uses: Option<Arc<Uses>>,
    /// Set while a store builds a model that it shards.
    pub unclaimed: Option<Arc<Unclaimed>>,
}

impl Building {
    pub fn access<R>(f: impl FnOnce(&mut Self) -> R) -> R {
        BUILDING.with_borrow_mut(f)
    }

    /// Runs `f` with one `field` set to `value`.
    pub fn with<T, R>(field: fn(&mut Self) -> &mut T, value: T, f: impl FnOnce() -> R) -> R {
        with_field(&BUILDING, field, value, f)
    }
}
