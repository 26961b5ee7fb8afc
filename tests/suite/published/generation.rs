//! Letting decoders write.

use candle_lightning::prelude::*;
use candle_lightning_models::Tokens;
use candle_lightning_models::decoder::{Decoder, Generation};

use super::networks::*;
use crate::support::*;

fn with_decoder(name: &str, test: impl FnOnce(&Decoder) -> Result<()>) -> Result<()> {
    match &*Model::<Network>::new(&name.into(), 0)? {
        Network::Decoder(decoder) => test(decoder),
        _ => unreachable!("{name} is a decoder"),
    }
}

#[test]
fn the_likeliest_tokens_are_those_of_transformers_alone_and_in_a_ragged_batch() -> Result<()> {
    for name in DECODERS {
        let text: Vec<u32> = expected(name)["written"].to_dtype(DType::U32)?.to_vec1()?;
        with_decoder(name, |decoder| {
            let endless = |tokens| Generation::new(tokens).stop_tokens([]);
            assert_eq!(decoder.generate(&[&text[..3]], &endless(5))?, [&text[3..]], "{name}");
            let written = decoder.generate(&[&text[..3], &text[..6]], &endless(2))?;
            assert_eq!(written, [&text[3..5], &text[6..]], "{name}");

            let stopping =
                decoder.generate(&[&text[..3]], &Generation::new(5).stop_tokens([text[4]]))?;
            let len = if text[3] == text[4] { 1 } else { 2 };
            assert_eq!(stopping, [&text[3..3 + len]], "{name}");
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn draws_follow_the_seed_and_the_softmax_of_the_tokens_that_are_kept() -> Result<()> {
    const DRAWS: usize = 2000;
    with_decoder("qwen3", |decoder| {
        let logits = values(&decoder.logits(&Tokens::new(&Tensor::new(&[[7u32]], CPU)?), false)?);
        let mut ranked: Vec<_> = (0..logits.len()).collect();
        ranked.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
        let weights: Vec<_> = ranked.iter().map(|&id| (logits[id] / 2.).exp()).collect();
        let top_three: f64 = weights[..3].iter().sum();
        // Just under what the three likeliest have together.
        let share = (0.999 * top_three / weights.iter().sum::<f64>()) as f32;
        let warm = || Generation::new(1).temperature(2.);
        let draw = |generation: Generation| {
            decoder.generate(&[[7]; DRAWS], &generation).map(|ids| ids.concat())
        };
        for generation in [warm().top_k(3), warm().top_p(share)] {
            let drawn = draw(generation)?;
            assert!(drawn.iter().all(|&id| ranked[..3].contains(&(id as usize))));
            for (&id, weight) in ranked[..3].iter().zip(&weights) {
                let count = drawn.iter().filter(|&&drawn| drawn as usize == id).count();
                assert_close("share", &[count as f64 / DRAWS as f64], &[weight / top_three], 0.04);
            }
        }
        assert_eq!(draw(warm().seed(1))?, draw(warm().seed(1))?);
        assert_ne!(draw(warm().seed(1))?, draw(warm().seed(2))?);
        Ok(())
    })
}

#[test]
fn writing_ends_with_the_positions_and_bad_settings_are_refused() -> Result<()> {
    with_decoder("gpt2", |decoder| {
        let written =
            decoder.generate(&[vec![1; 14], vec![1; 2]], &Generation::new(6).stop_tokens([]))?;
        assert_eq!([written[0].len(), written[1].len()], [3, 6]);
        assert_fails(decoder.generate(&[[1; 17]], &Generation::new(1)), &["17 tokens", "16"]);
        assert_fails(decoder.generate(&[[0; 0]], &Generation::new(1)), &["0 tokens"]);
        assert_fails(decoder.generate(&[[1]], &Generation::new(1).top_k(5)), &["temperature"]);
        Ok(())
    })
}
