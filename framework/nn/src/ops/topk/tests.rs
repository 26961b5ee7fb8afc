use crate::tests::prelude::*;

proptest! {
    #![proptest_config(cases(48))]

    #[test]
    fn it_is_the_start_of_a_stable_sort(row in prop::collection::vec(-9..9i64, 0..200), k in 0..200usize) {
        let k = k % (row.len() + 1);
        // The largest number stands for a NaN.
        let floats = row.iter().map(|&value| if value == 8 { f32::NAN } else { value as f32 });
        let mut expected = Vec::from_iter(0..row.len() as u32);
        expected.sort_by_key(|&position| -row[position as usize]);
        for x in [Tensor::new(&row[..], &Device::Cpu)?, Tensor::from_iter(floats, &Device::Cpu)?] {
            prop_assert_eq!(&ops::topk(&x, k, 0)?.indices.to_vec1::<u32>()?, &expected[..k]);
        }
    }

    #[test]
    fn values_along_any_axis(seed: u64, dims in (2..4usize, 2..20usize, 2..40usize), dim in 0..3usize) {
        check(seed, &[&<[usize; 3]>::from(dims)], |x| Ok(ops::topk(&x[0], 2, dim)?.values));
    }
}
