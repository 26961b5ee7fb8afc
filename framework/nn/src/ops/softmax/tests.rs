use crate::tests::prelude::*;

proptest! {
    #![proptest_config(cases(48))]

    #[test]
    fn softmaxes(seed: u64, dims in (1..4usize, 1..20usize, 1..20usize), dim in 0..3usize) {
        let shape = &[&<[usize; 3]>::from(dims)[..]];
        check_kernel(seed, shape, |x| ops::softmax(&x[0], dim));
        check_kernel(seed, shape, |x| ops::log_softmax(&x[0], dim));
    }
}
