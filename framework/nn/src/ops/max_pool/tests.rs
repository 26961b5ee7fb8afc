use crate::tests::prelude::*;

proptest! {
    #![proptest_config(cases(48))]

    #[test]
    fn max_pooling(
        seed: u64,
        dims in (1..4usize, 1..20usize, 4..9usize, 4..9usize),
        size in (1..5usize, 1..5usize),
        stride in (1..4usize, 1..4usize),
        target in (1..12usize, 1..12usize),
        flag: bool,
    ) {
        let shape = &[&<[usize; 4]>::from(dims)[..]];
        let padding = if flag { (size.0 / 2, size.1 / 2) } else { (0, 0) };
        check_kernel(seed, shape, |x| MaxPool2d::new(size).stride(stride).padding(padding).forward(&x[0]));
        check_kernel(seed, shape, |x| AdaptiveMaxPool2d::new(target).forward(&x[0]));
    }
}
