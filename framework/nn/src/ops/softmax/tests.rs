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

#[test]
fn a_gradient_with_a_history_keeps_the_bits_that_bf16_lacks() -> Result<()> {
    // The second log-probability is -8.344, which bf16 would round by 0.03.
    let logits = Tensor::new(&[0.343_75_f32, -8., f32::NEG_INFINITY], &Device::Cpu)?;
    let logits = autograd::requires_grad(&logits.to_dtype(DType::BF16)?)?;
    let first = ops::log_softmax(&logits, 0)?.get(0)?;
    let [slopes] = autograd::Grad::of(&first).create_graph(true).wrt([&logits])?;
    let slope = slopes.get(1)?.to_dtype(DType::F64)?.to_scalar::<f64>()?;
    let expected = -1. / (1. + 8.343_75f64.exp());
    assert!((slope / expected - 1.).abs() < 4e-3, "{slope} is not {expected}");
    Ok(())
}
