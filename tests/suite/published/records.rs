//! Files of records, as people save them.

use std::io::Write;
use std::path::PathBuf;

use candle_lightning::data::{FileSet, Record, Records};
use candle_lightning::files;
use candle_lightning::prelude::*;
use serde_json::{Value, json};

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

fn table(name: &str) -> PathBuf {
    fixture_path("tables").join(name)
}

/// A folder with these files.
fn folder_of<'a>(files: impl IntoIterator<Item = (&'a str, &'a str)>) -> tempfile::TempDir {
    let root = temp_dir();
    for (name, content) in files {
        let path = root.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content).unwrap();
    }
    root
}

/// All fields of all records, of which the null ones are left out.
fn rows_of(records: Result<Records>) -> Result<Value> {
    let row = |record: Record| -> Value {
        record.names().into_iter().map(|name| (name, record.get(name).cloned())).collect()
    };
    records?.iter().map(|record| record.map(row)).collect()
}

#[test]
fn what_datasets_pandas_and_polars_save_has_the_rows_of_the_json_lines() -> Result<()> {
    for name in ["chats", "pairs"] {
        let text = std::fs::read_to_string(table(&format!("{name}.jsonl"))).unwrap();
        let expected: Value =
            text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()).collect();
        for path in std::fs::read_dir(table(name)).unwrap().map(|entry| entry.unwrap().path()) {
            assert!(Records::recognises(&path)?, "{path:?}");
            if !path.ends_with("chats/pandas.csv") {
                assert_eq!(rows_of(Records::open(&path))?, expected, "{path:?}");
            }
        }
    }
    Ok(())
}

#[test]
fn a_null_that_the_user_wrote_stays() -> Result<()> {
    let always_null =
        json!([{ "f": { "default": null, "n": 1 } }, { "f": { "default": null, "n": 2 } }]);
    let other_keys =
        json!([{ "f": { "unit": null } }, { "f": { "unit": "c" } }, { "f": { "n": 1 } }]);
    for rows in [always_null, other_keys] {
        assert_eq!(rows_of(open(rows.to_string().as_bytes()))?, rows);
    }
    Ok(())
}

#[test]
fn pythons_nan_and_infinity_are_null() -> Result<()> {
    let row = r#"{"a": NaN, "b": [-Infinity, Infinity, -1], "c": "NaN \" ], NaN \\"}"#;
    let expected = json!({ "b": [null, null, -1], "c": "NaN \" ], NaN \\" });
    for file in [format!("{row}\n{row}"), format!("[{row}, {row}]"), format!("[{row}][{row}]")] {
        assert_eq!(rows_of(open(file.as_bytes()))?, json!([expected, expected]));
    }
    assert_fails(open(b"{\"a\": NaN}\n{\"a\": NaNa}"), &["line 2", "JSON object"]);
    assert_fails(open(b"{\"a\": 1}\n{\"a\": \"\\ud83d\"}"), &["line 2", "JSON object"]);
    assert_fails(open(b"[{\"a\": 1}, {\"a\": }]"), &["item 2", "JSON object"]);
    assert_fails(open(b"[{\"a\": 1}, {\"a\": 2}"), &["not a whole JSON array", "item 2"]);
    Ok(())
}

#[test]
fn every_logical_type_of_parquet_is_its_value() -> Result<()> {
    let expected = json!([{
        "json": { "a": [1, null], "b": null },
        "text": "café",
        "picture": { "base64": "iVBORw==" },
        "price": "-1.50",
        "count": "3",
        "day": "2024-03-04",
        "time": "05:06:07.008000",
        "moment": "2024-03-04 05:06:07.008 +00:00",
        "instant": "2024-03-04 05:06:07.008000009 +00:00",
        "id": "00112233-4455-6677-8899-aabbccddeeff",
        "half": 1.5,
        "map": { "1": "one", "2": null },
        "nested": [[{ "a": "x" }]],
    }]);
    assert_eq!(rows_of(Records::open(table("types.parquet")))?, expected);
    let record = Records::open(table("types.parquet"))?.record(0)?;
    assert!(record.has_field("nothing") && !record.has_field("other"));
    assert_eq!(record.field::<f64>("price")?, -1.5);
    assert_eq!(record.field::<i64>("instant")?, 1_709_528_767_008_000_009);
    assert_fails(record.field::<String>("picture"), &["row 1", "bytes that are not UTF-8"]);

    let expected = json!([{
        "time": "05:06:07.008000000",
        "moment": "2024-03-04 05:06:07.008000 +00:00",
        "kind": "tea",
        "pair": [1, 2],
    }]);
    assert_eq!(rows_of(Records::open(table("polars-types.parquet")))?, expected);
    Ok(())
}

#[test]
fn a_class_label_is_its_name_or_its_number_as_asked() -> Result<()> {
    let records = Records::open(table("classes.parquet"))?;
    let (first, unlabelled) = (records.record(0)?, records.record(2)?);
    assert_eq!(first.get("label"), Some(&json!("bad")));
    assert_eq!(first.field::<Vec<String>>("tags")?, ["dull", "good"]);
    assert_eq!(first.get("spans"), Some(&json!([{ "kind": "bad" }])));
    assert_eq!(first.classes("class|label").unwrap(), ["good", "bad", "dull"]);
    assert_eq!(first.classes("text"), None);
    assert_eq!((first.field::<u32>("label")?, first.number("label")?), (1, 1.));
    assert_eq!(first.field::<Vec<u32>>("tags")?, [2, 0]);
    assert_eq!(first.features(&["label", "tags"])?, [1., 2., 0.]);
    assert_eq!((unlabelled.get("label"), unlabelled.optional_number("label")?), (None, None));
    assert_eq!(unlabelled.field::<i64>("label")?, -1);
    Ok(())
}

#[test]
fn a_csv_file_is_read_without_knowing_its_columns() -> Result<()> {
    let two = json!([{ "a": "1", "B c": "x" }, { "a": "2,5", "B c": "" }]);
    let files = [
        ("a;B c\r\n1;x\r\n2,5;\r\n", &two),
        ("\u{feff}a, B c\n1, x\n\"2,5\", \n", &two),
        ("Report of March\n\na,B c,\n1,x,\n,,\n\"2,5\",,\n", &two),
        ("text\na; b\nc; d\n", &json!([{ "text": "a; b" }, { "text": "c; d" }])),
    ];
    let open = |text| Records::open(folder_of([("t.CSV", text)]).path().join("t.CSV"));
    for (text, expected) in files {
        assert_eq!(rows_of(open(text))?, *expected, "{text:?}");
    }
    let second = open(files[0].0)?.record(1)?;
    assert_eq!((second.line(), second.features_or(&["A", "b_c"], 9.)?), (3, vec![2.5, 9.]));
    assert_eq!(open("n,l\n7,\"[1, 2]\"")?.record(0)?.field::<Vec<u8>>("l")?, [1, 2]);
    assert_fails(open("a;b\n1.234;x")?.record(0)?.number("a"), &["line 2", "thousands"]);
    assert_fails(open("a,b\n1,2\n3,4,5\n6,7"), &["line 3", "3 cells"]);
    assert_fails(open("a,a\n1,2"), &["more than one column \"a\""]);
    assert_fails(open("a,b\n"), &["no records"]);
    Ok(())
}

#[test]
fn formats_that_are_not_read_are_named_with_their_remedy() {
    let cases = [
        ("saved/data-00000-of-00001.arrow", ["Arrow", "from_file"]),
        ("rows.feather", ["Arrow", "read_feather"]),
        ("rows.jsonl.bz2", ["bzip2", "bzip2 -d"]),
        ("rows.jsonl.xz", ["with xz", "xz -d"]),
        ("rows.jsonl.zst", ["zstd", "zstd -d"]),
        ("rows.zip", ["zip archive", "unzip"]),
    ];
    for (name, parts) in cases {
        let path = table("unread").join(name);
        assert_fails(Records::open(&path), &parts);
        assert_fails(files::read_text(&path), &parts);
    }
    assert_fails(Records::recognises(table("unread/saved")), &["save_to_disk", "to_parquet"]);

    let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n";
    let root = folder_of([("a.parquet", pointer), ("a.txt", pointer), ("failed.parquet", "")]);
    assert_fails(Records::open(root.path().join("a.parquet")), &["git lfs pull"]);
    assert_fails(files::read_text(&root.path().join("a.txt")), &["git lfs pull"]);
    assert_fails(Records::open(root.path().join("failed.parquet")), &["Parquet file", "failed"]);
}

#[test]
fn a_set_is_its_data_files_in_the_order_of_their_names() -> Result<()> {
    let root = folder_of([
        ("set [1]/README.md", "# Rows"),
        ("set [1]/.gitattributes", "*"),
        ("set [1]/dataset_info.json", "{\"n\": 0}"),
        ("set [1]/.cache/train-0.jsonl", "{\"n\": 0}"),
        ("set [1]/data/train-2.csv", "n\n3"),
        ("set [1]/data/train-1.jsonl", ""),
        ("set [1]/data/train-0.jsonl", "{\"n\": 1}\n{\"n\": 2}"),
        ("[a].jsonl", "{\"n\": 4}"),
        ("a.jsonl", "{\"n\": 5}"),
    ]);
    let open = |entries: &[&str]| {
        Records::open_all(
            &FileSet::of(entries.iter().map(|entry| root.path().join(entry))).unwrap(),
        )
    };
    let numbers = |entries: &[&str]| -> Result<Vec<u8>> {
        open(entries)?.iter().map(|record| record?.field("n")).collect()
    };
    for entry in ["set [1]", "set [1]/*", "set [1]/data/train-[0-2].*", "**/train-?.*"] {
        assert_eq!(numbers(&[entry])?, [1, 2, 3], "{entry}");
        assert!(Records::recognises(root.path().join(entry))?);
    }
    assert_eq!(numbers(&["set [1]", "[a].jsonl", "./a.jsonl", "a.jsonl"])?, [4, 5, 1, 2, 3]);
    assert_eq!(numbers(&["[a].jsonl"])?, [4]);
    assert_fails(open(&["set [1]"])?.record(2)?.field::<bool>("n"), &["train-2.csv\", line 2"]);
    assert_fails(open(&["a.jsonl", "test-*.jsonl"]), &["test-*.jsonl", "matches none"]);
    Ok(())
}

#[test]
fn a_folder_that_would_mislead_is_refused() -> Result<()> {
    let files_in = |names: &[&str], entry: &str| {
        let root = folder_of(names.iter().map(|name| (*name, "")));
        FileSet::from(root.path().join(entry)).paths().map(|paths| paths.len())
    };
    let splits = ["data/train-0.parquet", "data/train-1.parquet", "data/test-0.parquet"];
    for entry in ["", "data/*.parquet"] {
        assert_fails(files_in(&splits, entry), &["mixes splits", "train-0", "test-0"]);
    }
    assert_eq!(files_in(&splits, "data/train-*")?, 2);
    assert_fails(files_in(&["chats.jsonl", "val/0.jsonl"], ""), &["mixes splits"]);
    assert_fails(files_in(&["wiki.train.txt", "wiki.valid.txt"], ""), &["mixes splits"]);
    assert_eq!(files_in(&["night-train.txt", "the-test.txt", "sea.txt", "README.md"], "")?, 3);
    assert_eq!(files_in(&["test/a.jsonl", "test/b.jsonl", "test/notes.txt"], "test")?, 2);
    assert_fails(files_in(&["rows.csv", "rows.parquet"], ""), &["the same rows"]);
    assert_fails(files_in(&["a.txt", "b.txt", "index.csv"], ""), &["both plain text"]);
    assert_fails(files_in(&["README.md"], ""), &["no data files"]);
    Ok(())
}

#[test]
fn a_file_that_changes_while_it_is_in_use_is_named() -> Result<()> {
    let root = folder_of([("a.jsonl", "{\"n\": 1}")]);
    let records = Records::open(root.path())?;
    std::fs::write(root.path().join("a.jsonl"), "{\"n\": 2}").unwrap();
    assert_fails(records.record(0), &["a.jsonl", "has changed"]);
    Ok(())
}
