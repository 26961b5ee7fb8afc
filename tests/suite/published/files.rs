//! Tokenizers and PyTorch's files, from `tests/fixtures/adapted.py`.

use std::collections::BTreeMap;

use candle_lightning::prelude::*;
use candle_lightning::weights::Pretrained;
use candle_lightning_models::text::Formatter;
use serde::Deserialize;

use crate::support::*;

#[test]
fn a_tokenizer_has_its_settings_as_in_transformers() -> Result<()> {
    #[derive(Deserialize)]
    struct Case {
        files: BTreeMap<String, String>,
        text: String,
        ids: Vec<u32>,
        eos: Option<u32>,
    }
    let cases = std::fs::read_to_string(fixture_path("adapters/tokenizers.json")).unwrap();
    for Case { files, text, ids, eos } in serde_json::from_str::<Vec<Case>>(&cases).unwrap() {
        let folder = temp_dir();
        for (name, content) in &files {
            std::fs::write(folder.path().join(name), content).unwrap();
        }
        let formatter = Formatter::of(folder.path())?;
        let encoded = formatter.tokenizer().encode(text.as_str(), true).unwrap();
        let settings = &files["tokenizer_config.json"];
        assert_eq!((encoded.get_ids(), formatter.end_of_text()), (&ids[..], eos), "{settings}");
    }
    Ok(())
}

#[test]
fn a_pickle_is_read_in_any_layout_and_type() -> Result<()> {
    let tensors = Pretrained::open(fixture_path("adapters/types.bin"))?.tensors()?;
    assert_eq!(tensors["channels_last"].dims(), [3, 2, 2, 2]);
    assert_eq!(values(&tensors["channels_last"]), Vec::from_iter((0..24).map(f64::from)));
    assert_eq!(values(&tensors["bool"]), [1., 0., 1.]);
    assert_eq!(values(&tensors["i8"]), [-128., 127.]);
    assert_eq!(values(&tensors["i16"]), [-300., 300.]);
    assert_eq!(values(&tensors["i32"]), [-70_000., 70_000.]);
    Ok(())
}
