use crate::tests::prelude::*;

fn batch_norm_of(x: &[Tensor], remove_mean: bool) -> Result<BatchNorm> {
    let channels = x[1].elem_count();
    let dtype = x[1].dtype();
    let tensors = [("weight", x[1].clone()), ("bias", x[2].clone())];
    let statistics = [("running_mean", 0.3), ("running_var", 1.7)].map(|(name, value)| {
        (name, Tensor::full(value, channels, &Device::Cpu).unwrap().contiguous().unwrap())
    });
    let vb = VarBuilder::from_tensors(
        tensors.into_iter().chain(statistics).map(|(name, t)| (name.into(), t)).collect(),
        dtype,
        &Device::Cpu,
    );
    batch_norm(channels, BatchNormConfig { remove_mean, ..Default::default() }, vb)
}

proptest! {
    #![proptest_config(cases(48))]

    #[test]
    fn norms(seed: u64, batch in 2..5usize, groups in 1..4usize, size in 2..8usize, side in 3..7usize, train: bool, centre: bool) {
        let channels = groups * size;
        let (image, vector): (&[usize], &[usize]) = (&[batch, channels, side, side + 1], &[channels]);
        for dims in [image, &[batch + 3, channels], &[batch, channels, side]] {
            check(seed, &[dims, vector, vector], |x| batch_norm_of(x, centre)?.forward_t(&x[0], train));
        }
        check_kernel(seed, &[image, vector, vector], |x| GroupNorm::new(x[1].clone(), x[2].clone(), channels, groups, 1e-5)?.forward(&x[0]));
    }

    #[test]
    fn fused_runs_equal_their_layers(seed: u64, channels in 1..20usize, size in 1..4usize, train: bool, relu: bool, pool: bool) {
        let shapes: &[&[usize]] = &[&[3, 2, 7, 6], &[channels], &[channels], &[channels, 2, 2, 2]];
        let pooling = MaxPool2d::new(size).stride(2).padding(size / 2);
        let layers = |x: &[Tensor]| Ok::<_, candle_core::Error>((Conv2d::new(x[3].clone(), None, Default::default()), batch_norm_of(x, true)?));
        check(seed, shapes, |x| {
            let (conv, norm) = layers(x)?;
            let net = seq_t().add(conv).add(norm);
            let net = if relu { net.add(Activation::Relu) } else { net };
            let fused = if pool { net.add(pooling) } else { net }.forward_t(&x[0], train)?;
            let (conv, norm) = layers(x)?;
            let by_hand = x[0].apply(&conv)?.apply_t(&norm, train)?.apply(&relu.then_some(&Activation::Relu))?.apply(&pool.then_some(&pooling))?;
            assert_close("fused", &values(&fused), &values(&by_hand), 1e-6);
            fused + (by_hand * 0.5)?
        });
    }
}

#[test]
fn a_second_derivative_neither_moves_the_running_statistics_nor_sees_them_move() -> Result<()> {
    let norm = ParamStore::new(0).build(|vb| batch_norm(1, 0., vb))?;
    let x = autograd::requires_grad(&Tensor::new(&[[5f32], [15.]], &Device::Cpu)?)?;
    let (evaluated, trained) = (norm.forward_t(&x, false)?, norm.forward_t(&x, true)?);
    let slopes = |y: &Tensor| autograd::Grad::of(y).create_graph(true).wrt([&x]);
    assert_eq!(values(&slopes(&evaluated)?[0]), [1., 1.]);
    slopes(&trained)?;
    assert_eq!(values(norm.running_mean()), [1.]);
    Ok(())
}
