//! The README's program is compiled as a test.

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
