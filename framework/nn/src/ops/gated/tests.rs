use crate::tests::prelude::*;

proptest! {
    #![proptest_config(cases(48))]

    #[test]
    fn gates(seed: u64, rows in 1..5usize, cols in 1..40usize, function in prop_oneof![Just(Activation::Silu), Just(Activation::Gelu), Just(Activation::Relu2)]) {
        check_kernel(seed, &[&[rows, cols], &[rows, cols]], |x| function.gated(&x[0], &x[1]));
    }
}
