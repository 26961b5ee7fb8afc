//! Finding the tensors in what [`no_grad`](super::no_grad) returns.
//!
//! A thread of the user's has a timeline that no step knows. Publishing it would not help: a step that computes
//! meanwhile has tensors among the same numbers, and nothing in a tensor tells which thread made it. So such a
//! result is a constant only if it is detached. `no_grad` takes a closure of any type, which leaves recognising
//! the usual types as the only way to find it.

#![allow(unsafe_code)]

use std::any::TypeId;
use std::marker::PhantomData;
use std::sync::LazyLock;

use candle_core::Tensor;
use candle_nn::rnn::{GRUState, LSTMState};
use parking_lot::RwLock;
use rustc_hash::FxHashMap;

/// Calls its second argument on each tensor of a value, which must be of the type that it is registered for.
type Visitor = unsafe fn(*mut (), &mut dyn FnMut(&mut Tensor));

static VISITORS: LazyLock<RwLock<FxHashMap<TypeId, Visitor>>> =
    LazyLock::new(|| RwLock::new(visitors::<candle_core::Error>().collect()));

/// Has `no_grad` look into results with errors of type `E` too, as it does into Candle's.
pub fn recognise_results_of<E: 'static>() {
    VISITORS.write().extend(visitors::<E>());
}

/// Calls `visit` on the tensors in `value`, if its type is one of the usual ones.
pub(super) fn visit_tensors<R>(value: &mut R, visit: &mut dyn FnMut(&mut Tensor)) {
    let Some(visitor) = VISITORS.read().get(&type_id::<R>()).copied() else { return };
    // SAFETY: the visitor is the one for this type.
    unsafe { visitor(std::ptr::from_mut(value).cast(), visit) }
}

fn visitors<E: 'static>() -> impl Iterator<Item = (TypeId, Visitor)> {
    let usual = [
        plain_and_fallible::<Tensor, E>(),
        plain_and_fallible::<(Tensor, Tensor), E>(),
        plain_and_fallible::<(Tensor, Tensor, Tensor), E>(),
        plain_and_fallible::<Option<Tensor>, E>(),
        plain_and_fallible::<Vec<Tensor>, E>(),
        plain_and_fallible::<LSTMState, E>(),
        plain_and_fallible::<GRUState, E>(),
    ];
    usual.into_iter().flatten()
}

fn plain_and_fallible<T: Holder, E: 'static>() -> [(TypeId, Visitor); 2] {
    unsafe fn visitor<T: Holder>(value: *mut (), visit: &mut dyn FnMut(&mut Tensor)) {
        // SAFETY: as the caller promised.
        unsafe { &mut *value.cast::<T>() }.tensors().into_iter().for_each(visit);
    }
    [(TypeId::of::<T>(), visitor::<T>), (TypeId::of::<Result<T, E>>(), visitor::<Result<T, E>>)]
}

/// `TypeId::of` for a type that may borrow. It takes any lifetime for `'static`, which does no harm here: only
/// an error can have one, and errors are never read.
fn type_id<T>() -> TypeId {
    trait Marker {
        fn id(&self) -> TypeId
        where
            Self: 'static;
    }
    impl<T> Marker for PhantomData<T> {
        fn id(&self) -> TypeId
        where
            Self: 'static,
        {
            TypeId::of::<T>()
        }
    }
    // SAFETY: only the lifetime changes, and a `PhantomData` has nothing that could outlive it.
    unsafe { std::mem::transmute::<&dyn Marker, &(dyn Marker + 'static)>(&PhantomData::<T>) }.id()
}

trait Holder: 'static {
    fn tensors(&mut self) -> Vec<&mut Tensor>;
}

macro_rules! holders {
    ($($type:ty => |$value:pat_param| $tensors:expr),+) => {$(
        impl Holder for $type {
            fn tensors(&mut self) -> Vec<&mut Tensor> {
                let $value = self;
                Vec::from_iter($tensors)
            }
        }
    )+};
}

holders!(
    Tensor => |x| [x],
    (Tensor, Tensor) => |(a, b)| [a, b],
    (Tensor, Tensor, Tensor) => |(a, b, c)| [a, b, c],
    Option<Tensor> => |x| x,
    Vec<Tensor> => |all| all,
    LSTMState => |state| [&mut state.h, &mut state.c],
    GRUState => |state| [&mut state.h]
);

impl<T: Holder, E: 'static> Holder for Result<T, E> {
    fn tensors(&mut self) -> Vec<&mut Tensor> {
        self.as_mut().map(T::tensors).unwrap_or_default()
    }
}
