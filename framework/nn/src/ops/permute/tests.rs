use crate::tests::prelude::*;

proptest! {
    #![proptest_config(cases(48))]

    #[test]
    fn transposes(seed: u64, dims in (1..4usize, 1..20usize, 1..20usize)) {
        let shape = &[&<[usize; 3]>::from(dims)[..]];
        check_kernel(seed, &[&[dims.0, dims.1, 6 * dims.2]], |x| ops::merge_heads(&ops::split_heads::<3>(&x[0], 2)?[seed as usize % 3]));
        check_kernel(seed, shape, |x| ops::flatten_from(&ops::transpose(&x[0])?, 1));
    }
}
