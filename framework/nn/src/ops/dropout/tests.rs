use crate::tests::prelude::*;

proptest! {
    #![proptest_config(cases(48))]

    #[test]
    fn dropout(seed: u64, rows in 1..5usize, cols in 1..40usize) {
        check_kernel(seed, &[&[rows, cols]], |x| ops::dropout(&x[0], 0.4));
    }
}
