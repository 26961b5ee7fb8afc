use crate::tests::prelude::*;

proptest! {
    #![proptest_config(cases(48))]

    #[test]
    fn reductions(seed: u64, dims in (1..4usize, 1..20usize, 1..20usize), dim in 0..3usize) {
        let shape = &[&<[usize; 3]>::from(dims)[..]];
        check(seed, shape, |x| ops::sum(&x[0], dim)? + ops::mean(&x[0], dim)?);
        check(seed, shape, |x| ops::sum_keepdim(&x[0], dim)? * ops::mean_keepdim(&x[0], dim)?);
        check(seed, shape, |x| ops::log_sum_exp(&x[0], dim));
        check(seed, &[&[dims.0, 1 + dims.1]], |x| ops::var(&x[0], 1));
        check_kernel(seed, shape, |x| ops::mean(&x[0], dim));
        check(seed, shape, |x| ops::norm(&x[0]));
    }
}
