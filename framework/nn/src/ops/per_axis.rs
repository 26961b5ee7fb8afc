//! Sizes that are given for each spatial axis.

use candle_core::ToUsize2;

/// A size for each of `N` spatial axes: one number for all, (height, width) or (depth, height, width).
pub trait PerAxis<const N: usize> {
    /// From the outermost axis.
    fn per_axis(self) -> [usize; N];
}

impl PerAxis<1> for usize {
    fn per_axis(self) -> [usize; 1] {
        [self]
    }
}

impl<T: ToUsize2> PerAxis<2> for T {
    fn per_axis(self) -> [usize; 2] {
        self.to_usize2().into()
    }
}

impl PerAxis<3> for usize {
    fn per_axis(self) -> [usize; 3] {
        [self; 3]
    }
}

impl PerAxis<3> for (usize, usize, usize) {
    fn per_axis(self) -> [usize; 3] {
        self.into()
    }
}

/// The `sizes` as users write them.
pub(super) fn as_tuple(sizes: &[usize]) -> String {
    format!("({})", Vec::from_iter(sizes.iter().map(usize::to_string)).join(", "))
}
