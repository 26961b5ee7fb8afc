//! The axes of a copy between two layouts.

/// An axis, with its strides in the destination and in the source.
#[derive(Clone, Copy, Default)]
pub(super) struct Axis {
    pub len: usize,
    pub to: usize,
    pub from: usize,
}

impl Axis {
    /// As few axes as describe the copy and at least one, from the outermost in the destination.
    pub fn merged(dims: &[usize], to: &[usize], from: &[usize]) -> Vec<Self> {
        let all = (0..dims.len()).map(|at| Self { len: dims[at], to: to[at], from: from[at] });
        let mut axes: Vec<_> = all.filter(|axis| axis.len != 1).collect();
        axes.sort_by_key(|axis| std::cmp::Reverse(axis.to));
        axes.dedup_by(|inner, outer| {
            let follows = outer.to == inner.len * inner.to && outer.from == inner.len * inner.from;
            if follows {
                *outer = Self { len: outer.len * inner.len, ..*inner };
            }
            follows
        });
        if axes.is_empty() { vec![Self { len: 1, to: 1, from: 1 }] } else { axes }
    }
}
