use crate::tests::prelude::*;

proptest! {
    #![proptest_config(cases(48))]

    #[test]
    fn sums(seed: u64, rows in 1..5usize, cols in 1..40usize) {
        check_kernel(seed, &[&[rows, cols], &[rows, cols]], |x| ops::add(&x[0], &x[1]));
        check_kernel(seed, &[&[rows, cols], &[cols]], |x| ops::add(&x[0], &x[1]));
    }
}
