//! The C functions, as NVIDIA documents them. A program that needs another fails to load.
//!
//! Where a function takes a pointer to the host's memory it takes a reference here, and handles are
//! boxes or numbers.

#![allow(non_snake_case, reason = "the names are NVIDIA's")]

/// Exports functions that return success unless their body returns an error code.
macro_rules! export {
    ($($(#[$doc:meta])* fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        $(#[$doc])*
        #[unsafe(no_mangle)]
        #[allow(unreachable_code, reason = "some only fault")]
        unsafe extern "C" fn $name($($argument: $type),*) -> i32 {
            $body;
            0
        }
    )*};
}

mod blas;
mod devices;
mod kernels;
mod nccl;
mod random;
mod streams;
mod transfers;

/// What a function writes its result to. The caller need not have initialised it.
type Out<'a, T> = &'a mut std::mem::MaybeUninit<T>;

const ERROR_OUT_OF_MEMORY: i32 = 2;
const ERROR_NO_DEVICE: i32 = 100;
const ERROR_INVALID_DEVICE: i32 = 101;
const ERROR_NOT_FOUND: i32 = 500;
const ERROR_NOT_READY: i32 = 600;
