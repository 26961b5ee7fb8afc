use crate::tests::prelude::*;

proptest! {
    #![proptest_config(cases(48))]

    #[test]
    fn reductions(seed: u64, dims in (1..4usize, 1..20usize, 1..20usize), dim in 0..3usize) {
        let shape = &[&<[usize; 3]>::from(dims)[..]];
        check(seed, shape, |x| ops::sum(&x[0], dim)? + ops::mean(&x[0], dim)?);
        check(seed, shape, |x| ops::max(&x[0], dim)? - (ops::min(&x[0], dim)? * 0.5)?);
        check_kernel(seed, shape, |x| ops::mean(&x[0], dim));
        check(seed, shape, |x| ops::norm(&x[0]));
    }
}
