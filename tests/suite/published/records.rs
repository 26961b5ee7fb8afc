//! Files of records, as people save them.

use std::io::Write;

use candle_lightning::data::Records;
use candle_lightning::prelude::*;

use crate::support::*;

const LINES: &str = "{\"text\": \"café\", \"n\": 1}\n{\"text\": \"a\\nb\", \"n\": 2}\n";

fn open(content: &[u8]) -> Result<Records> {
    let root = temp_dir();
    std::fs::write(root.path().join("data"), content).unwrap();
    Records::open(root.path().join("data"))
}

fn gzipped(content: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(content).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn every_way_of_saving_gives_the_same_records() -> Result<()> {
    let marked = format!("\u{feff}{LINES}");
    let files = [
        LINES.trim_end().into(),
        marked.clone().into_bytes(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        LINES.replace('\n', "\r\n\r\n").into_bytes(),
        LINES.replace('\n', "\r").into_bytes(),
        format!("[\n{}]", LINES.replacen('\n', ",\n", 1)).into_bytes(),
        gzipped(LINES.as_bytes()),
        LINES.split_inclusive('\n').flat_map(|line| gzipped(line.as_bytes())).collect(),
    ];
    for file in files {
        let records: Vec<_> = open(&file)?.iter().collect::<Result<_>>()?;
        let texts: Vec<String> =
            records.iter().map(|record| record.field("text")).collect::<Result<_>>()?;
        assert_eq!(texts, ["café", "a\nb"]);
        assert_eq!(records[1].field::<u32>("n")?, 2);
    }
    Ok(())
}

#[test]
fn damage_is_named() {
    let parquet = std::fs::read(fixture_path("models/chats.parquet")).unwrap();
    let packed = gzipped(LINES.as_bytes());
    assert_fails(open(b"{\"a\": 1}\n{\"a\": \"caf\xe9\"}\n"), &["line 2", "not UTF-8"]);
    assert_fails(open(b"{\"a\": 1}\n\n[1]\n"), &["line 3", "JSON object"]);
    assert_fails(open(b"\n"), &["no records"]);
    assert_fails(open(&packed[..packed.len() - 9]), &["data"]);
    assert_fails(open(&parquet[..parquet.len() / 2]), &["data", "Parquet"]);
    let record = open(LINES.as_bytes()).unwrap().iter().nth(1).unwrap().unwrap();
    assert_fails(record.field::<f32>("text"), &["line 2", "\"text\" does not fit"]);
}
