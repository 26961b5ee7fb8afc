use crate::tests::prelude::*;
use crate::{BagMode, EmbeddingBag};

proptest! {
    #![proptest_config(cases(48))]

    #[test]
    fn bags(seed: u64, rows in 2..9usize, width in 1..20usize, mode in 0..3usize, is_padded: bool) {
        let mode = [BagMode::Sum, BagMode::Mean, BagMode::Max][mode];
        let ids = (Rng::new(seed).rand((3, 4), &Device::Cpu)? * rows as f64)?.to_dtype(DType::I64)?.t()?;
        let layer = |table: &Tensor| EmbeddingBag::new(table.clone(), mode).padding_idx(is_padded.then_some(0));
        check_kernel(seed, &[&[rows, width]], |x| layer(&x[0]).forward(&ids));

        let (ids, offsets) = (ids.flatten_all()?, Tensor::new(&[0u32, 0, 5, 6, 12], &Device::Cpu)?);
        let shapes: [&[usize]; 2] = [&[rows, width], &[12]];
        check_kernel(seed, &shapes[..1 + usize::from(mode == BagMode::Sum)], |x| {
            layer(&x[0]).forward_bags(&ids, Some(&offsets), x.get(1))
        });
    }
}

#[test]
fn bad_bags_are_refused() -> Result<()> {
    let layer = EmbeddingBag::new(Tensor::ones((3, 2), DType::F32, &Device::Cpu)?, BagMode::Mean);
    let vector = |values: &[i64]| Tensor::new(values, &Device::Cpu).unwrap();
    let message = |ids: &[i64], offsets: Option<&[i64]>, weights: Option<&Tensor>| {
        layer
            .forward_bags(&vector(ids), offsets.map(vector).as_ref(), weights)
            .unwrap_err()
            .to_string()
    };
    for offsets in [&[1][..], &[0, 2, 1], &[0, 3], &[]] {
        assert!(message(&[0, 1], Some(offsets), None).contains("the offsets must start at 0"));
    }
    assert!(message(&[0, 1], None, None).contains("one of offsets"));
    assert!(message(&[0, 3], Some(&[0]), None).contains("id 3"));
    let weights = Tensor::ones(2, DType::F32, &Device::Cpu)?;
    assert!(message(&[0, 1], Some(&[0]), Some(&weights)).contains("BagMode::Sum"));
    Ok(())
}
