//! Damaged bytes for every parser of ours: never a panic or a huge allocation, and an error wherever
//! the format can tell.

use std::fs;

use candle_lightning::checkpoint::Checkpoint;
use candle_lightning::data::{Cifar10, IdxDataset};
use candle_lightning::nn::Rng;
use candle_lightning::prelude::*;
use candle_lightning::weights::Pretrained;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::configuration::resolve;
use crate::readers::{gzip, idx};
use crate::support::*;

#[global_allocator]
pub static MEMORY: peak_alloc::PeakAlloc = peak_alloc::PeakAlloc;

/// All tests together stay far below this.
fn assert_no_huge_allocation() {
    assert!(MEMORY.peak_usage() < 1 << 30, "{} bytes were allocated", MEMORY.peak_usage());
}

#[derive(Clone, Debug)]
enum Damage {
    Cut(Index),
    Flip(Index, u8),
    Insert(Index, Vec<u8>),
}

impl Damage {
    /// A flip stays within the first `checked` bytes.
    fn apply(&self, whole: &[u8], checked: usize) -> Vec<u8> {
        let mut bytes = whole.to_vec();
        match self {
            Self::Cut(at) => bytes.truncate(at.index(whole.len())),
            Self::Flip(at, bits) => bytes[at.index(checked)] ^= bits,
            Self::Insert(at, extra) => drop(
                bytes.splice(at.index(whole.len())..at.index(whole.len()), extra.iter().copied()),
            ),
        }
        bytes
    }
}

fn damage() -> impl Strategy<Value = Damage> {
    prop_oneof![
        any::<Index>().prop_map(Damage::Cut),
        (any::<Index>(), 1..=255u8).prop_map(|(at, bits)| Damage::Flip(at, bits)),
        (any::<Index>(), prop::collection::vec(any::<u8>(), 1..9))
            .prop_map(|(at, extra)| Damage::Insert(at, extra)),
    ]
}

fn read_all<D: Dataset>(dataset: Result<D>) -> Result<Vec<D::Item>> {
    let dataset = dataset?;
    (0..dataset.len()).map(|index| dataset.get(index, &mut Rng::new(0))).collect()
}

proptest! {
    #![proptest_config(cases(300))]

    #[test]
    fn idx_files(damage in damage()) {
        let (images, labels) = (idx(&[2, 2, 3], &[7; 12]), idx(&[2], &[0, 1]));
        let read = |images: &[u8], labels: &[u8]| read_all(IdxDataset::from_bytes("damaged", images, labels));
        assert_fails(read(&damage.apply(&images, 16), &labels), &["damaged"]);
        assert_fails(read(&images, &damage.apply(&labels, 8)), &["damaged"]);
        // A gzip header has bytes that mean nothing.
        let packed = gzip(&images);
        if let Ok(samples) = read(&damage.apply(&packed, packed.len()), &labels) {
            assert_eq!(samples, read(&images, &labels)?);
        }
        assert_no_huge_allocation();
    }

    #[test]
    fn cifar_files(damage in damage()) {
        let (dir, bytes) = (temp_dir(), damage.apply(&[0; 3073], 1));
        fs::write(dir.path().join("test_batch.bin"), &bytes)?;
        // Nothing tells one label from another.
        prop_assume!(bytes.len() != 3073 || bytes[0] >= 10);
        assert_fails(read_all(Cifar10::test(dir.path())), &["test_batch.bin"]);
    }

    #[test]
    fn checkpoints_and_weights(damage in damage()) {
        let (dir, whole) = (temp_dir(), fs::read(fixture_path("format-1.ckpt"))?);
        let path = dir.path().join("damaged");
        fs::write(&path, damage.apply(&whole, whole.len()))?;
        assert_fails(Checkpoint::read(&path), &["damaged"]);
        // Plain weights have no checksum, so only their length and its prefix are sure to tell.
        fs::write(&path, damage.apply(&fs::read(fixture_path("pretrained/distilbert/model.safetensors"))?, 8))?;
        assert_fails(Pretrained::open(&path)?.tensors(), &["damaged"]);
        assert_no_huge_allocation();
    }

    #[test]
    fn key_overrides(damage in damage(), flag in select(&[
        "--trainer.callbacks+={type:early_stopping,monitor:loss}",
        "--trainer.loggers.1.type=text",
        "--strategy={type:ipu,stages:[{ipu:0,blocks:[a]}],replicas:2}",
        "--trainer.max_time=00:01:30:00",
        "--param_groups=[{names:['*'],lr_scale:1e-1}]",
    ][..])) {
        let flag = String::from_utf8_lossy(&damage.apply(flag.as_bytes(), flag.len())).into_owned();
        if let Err(error) = resolve("", &flag) {
            assert!(matches!(error, Error::Config(_)), "{error}");
        }
        assert_no_huge_allocation();
    }
}

proptest! {
    #![proptest_config(cases(40))]

    #[test]
    fn cached_plans(damage in damage()) {
        let dir = temp_dir();
        let compile = || crate::plans::mlp(crate::plans::two_stages().cache_dir(dir.path()));
        let fresh = compile()?;
        let path = dir.path().join(&file_names(dir.path())[0]);
        let whole = fs::read(&path)?;
        fs::write(&path, damage.apply(&whole, whole.len()))?;
        assert_eq!(compile()?, fresh);
    }
}
