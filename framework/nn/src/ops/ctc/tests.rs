use crate::loss::Ctc;
use crate::tests::prelude::*;

fn vector(values: &[u32]) -> Tensor {
    Tensor::new(values, &Device::Cpu).unwrap()
}

proptest! {
    #![proptest_config(cases(16))]

    #[test]
    fn sequences_of_any_lengths(seed: u64, frames in [0..=9u32, 0..=9], lengths in [0..=4u32, 0..=4], labels: [bool; 8]) {
        let labels = vector(&labels.map(|is_first| if is_first { 0 } else { 2 })).reshape((2, 4))?;
        let ctc = Ctc::new().blank(1).zero_infinity(true).reduction(Reduction::None);
        check(seed, &[&[2, 9, 3]], |x| ctc.forward(&x[0], &labels, &vector(&frames), &vector(&lengths)));
    }
}

#[test]
fn it_counts_paths_and_passes_over_padding_but_not_over_a_nan() -> Result<()> {
    let (half, nan) = (0.5f32.ln(), f32::NAN);
    let frames = [[half, half, f32::NEG_INFINITY], [half, half, f32::NEG_INFINITY], [nan; 3]];
    let x = Tensor::new(&[frames; 4], &Device::Cpu)?;
    let labels = Tensor::new(&[[1u32, 9], [1, 1], [2, 9], [1, 9]], &Device::Cpu)?;
    let ctc = Ctc::new().reduction(Reduction::None);
    let losses = || ctc.forward(&x, &labels, &vector(&[2, 2, 2, 3]), &vector(&[1, 2, 1, 1]));
    for losses in [values(&losses()?), values(&context::composed(losses)?)] {
        // Three of the four paths spell one label, and two frames cannot spell the same one twice.
        assert_close("loss", &losses[..1], &[-0.75f64.ln()], 1e-6);
        assert!(losses[1..3] == [f64::INFINITY; 2] && losses[3].is_nan(), "{losses:?}");
    }
    for (lengths, part) in
        [([1, 2, 2, 1], "label 9 of sequence 2"), ([3, 1, 1, 1], "has room for 2")]
    {
        let error = ctc.forward(&x, &labels, &vector(&[2; 4]), &vector(&lengths)).unwrap_err();
        assert!(error.to_string().contains(part), "{error}");
    }
    Ok(())
}
