//! The work on pixels behind `candle_lightning::data::Image`, which is the API to use. This crate's own may
//! change in any release.
//!
//! It is a crate of its own so that it compiles beside Candle, and is optimised in a user's debug build.
#![doc(hidden)]

mod change;
mod colour;
mod decode;
mod geometry;
mod picture;
mod resample;

pub use change::Change;
pub use colour::Adjustment;
pub use fast_image_resize::FilterType;
pub use geometry::{Move, Region, Size};
pub use picture::{Labels, Picture, pixel_count, to_floats};

/// An error is a message for the user.
pub type Result<T> = std::result::Result<T, String>;

fn message(error: impl std::fmt::Display) -> String {
    error.to_string()
}
