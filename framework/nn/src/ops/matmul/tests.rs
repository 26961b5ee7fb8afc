use crate::tests::prelude::*;

proptest! {
    #![proptest_config(cases(48))]

    #[test]
    fn products(seed: u64, batch in 1..4usize, rows in 1..9usize, inputs in 1..40usize, outputs in 1..70usize) {
        check(seed, &[&[batch, 1, rows, inputs], &[2, inputs, outputs]], |x| ops::matmul(&x[0], &x[1]));
        check_mixed(seed, &[&[batch, 1, inputs, rows], &[2, outputs, inputs]], |x| ops::matmul(&x[0].t()?, &x[1].t()?));
        check(seed, &[&[batch, rows, inputs], &[inputs, outputs]], |x| ops::matmul(&x[0], &x[1]));
    }
}
