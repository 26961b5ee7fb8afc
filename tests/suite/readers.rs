//! Datasets in files, and what is done to images.

use std::fs;
use std::io::Write;
use std::path::Path;

use candle_lightning::data::*;
use candle_lightning::files;
use candle_lightning::nn::Rng;
use candle_lightning::prelude::*;
use proptest::prelude::{any, prop, proptest};

use crate::support::*;

fn get<D: Dataset>(dataset: &D, index: usize) -> Result<D::Item> {
    dataset.get(index, &mut Rng::new(0))
}

pub fn idx(dims: &[u32], content: &[u8]) -> Vec<u8> {
    [0, 0, 8, dims.len() as u8]
        .into_iter()
        .chain(dims.iter().flat_map(|dim| dim.to_be_bytes()))
        .chain(content.iter().copied())
        .collect()
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).and_then(|()| encoder.finish()).unwrap()
}

fn open_idx(dir: &Path, images: &[u8], labels: &[u8]) -> Result<IdxDataset> {
    fs::write(dir.join("images"), images).and(fs::write(dir.join("labels"), labels)).unwrap();
    IdxDataset::open(dir.join("images"), dir.join("labels"))
}

#[test]
fn idx_files_are_read_gzipped_or_not_and_refused_if_damaged() -> Result<()> {
    let (dir, images, labels) =
        (temp_dir(), idx(&[2, 1, 3], &[1, 2, 3, 4, 5, 6]), idx(&[2], &[7, 12]));
    let mut fingerprints = Vec::new();
    for pack in [<[u8]>::to_vec, gzip] {
        let open =
            |images: &[u8], labels: &[u8]| open_idx(dir.path(), &pack(images), &pack(labels));
        let dataset = open(&images, &labels)?;
        assert_eq!(
            (dataset.len(), get(&dataset, 1)?),
            (2, (Image::new(vec![4, 5, 6], 1, 3, 1)?, 12))
        );
        assert_fails(dataset.check_labels(10), &["labels", "label 12 of sample 1"]);
        fingerprints.push(dataset.fingerprint());
        assert_fails(open(&images[..20], &labels), &["images", "truncated"]);
        assert_fails(open(&images[..9], &labels), &["images", "header"]);
        assert_fails(open(&[&images[..], &[0]].concat(), &labels), &["images", "more data"]);
        assert_fails(open(&images, &idx(&[3], &[0; 3])), &["2 images", "3 labels"]);
        assert_fails(open(&labels, &images), &["not an IDX file of eight-bit images"]);
        assert_fails(open(&idx(&[u32::MAX; 3], &[0]), &labels), &["images", "4294967295"]);
    }
    assert_eq!(fingerprints[0], fingerprints[1]);
    let packed = gzip(&images);
    assert_fails(
        open_idx(dir.path(), &packed[..packed.len() - 3], &labels),
        &["cannot unpack", "images"],
    );
    Ok(())
}

#[test]
fn cifar_records_are_read_across_files() -> Result<()> {
    let dir = temp_dir();
    let record =
        |label: u8| [vec![label], vec![10; 1024], vec![20; 1024], vec![label; 1024]].concat();
    (1..=5).for_each(|file| {
        fs::write(
            dir.path().join(format!("data_batch_{file}.bin")),
            [record(file), record(file + 5)].concat(),
        )
        .unwrap()
    });
    let dataset = Cifar10::train(dir.path())?;
    let (image, label) = get(&dataset, 3)?;
    assert_eq!(
        (dataset.len(), label, image.dims(), &image.pixels()[..4]),
        (10, 7, [3, 32, 32], &[10, 20, 7, 10][..])
    );
    assert_fails(get(&dataset, 9), &["data_batch_5.bin", "label 10"]);
    fs::write(dir.path().join("test_batch.bin"), &record(0)[..3000]).unwrap();
    assert_fails(Cifar10::test(dir.path()), &["test_batch.bin", "truncated"]);
    Ok(())
}

#[test]
fn image_folders_take_what_people_put_in_them() -> Result<()> {
    let dir = temp_dir();
    let path = |name: &str| {
        let path = dir.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    };
    image::GrayImage::from_pixel(3, 2, [9].into()).save(path("cat/grey.png")).unwrap();
    image::RgbaImage::from_pixel(3, 2, [1, 2, 3, 0].into())
        .save_with_format(path("cat/nested/really_png.jpg"), image::ImageFormat::Png)
        .unwrap();
    image::RgbImage::from_fn(64, 64, |x, _| [200, 100, x as u8].into())
        .save_with_format(path("dog/LOUD.JPEG"), image::ImageFormat::Jpeg)
        .unwrap();
    for stray in [
        "README.md",
        "cat/notes.txt",
        "cat/._grey.png",
        ".ipynb_checkpoints/x.png",
        "__MACOSX/cat/x.png",
    ] {
        fs::write(path(stray), "stray").unwrap();
    }
    let folder = ImageFolder::open(dir.path())?;
    assert_eq!((folder.classes(), folder.len()), (&["cat".to_owned(), "dog".to_owned()][..], 3));
    assert_eq!(
        [get(&folder, 0)?, get(&folder, 1)?],
        [(Image::new(vec![9; 18], 2, 3, 3)?, 0), (Image::new([1, 2, 3].repeat(6), 2, 3, 3)?, 0)]
    );
    let (dog, label) = get(&folder, 2)?;
    assert!(label == 1 && dog.pixels()[0].abs_diff(200) < 4 && dog.pixels()[1].abs_diff(100) < 4);

    let jpeg = fs::read(path("dog/LOUD.JPEG")).unwrap();
    fs::write(path("dog/LOUD.JPEG"), &jpeg[..jpeg.len() - 20]).unwrap();
    assert_fails(
        DataLoader::new(folder, 1).batches()?.epoch().last().unwrap(),
        &["sample 2", "LOUD.JPEG", "cut short"],
    );
    let mut huge = jpeg;
    let size = huge.windows(2).position(|marker| marker == [0xff, 0xc0]).unwrap() + 5;
    huge[size..size + 4].fill(0xf0);
    fs::write(path("huge.jpg"), huge).unwrap();
    assert_fails(Image::open(path("huge.jpg")), &["huge.jpg"]);
    path("emu/nothing");
    assert_fails(ImageFolder::open(dir.path()), &["emu", "no JPEG, PNG"]);
    assert_fails(ImageFolder::open(path("dog")), &["has no folders"]);
    Ok(())
}

fn read_table(content: &[u8]) -> Result<Vec<(String, f64)>> {
    let (file, columns) = (tempfile::NamedTempFile::new().unwrap(), &["text", "unit_price"]);
    fs::write(&file, content).unwrap();
    let parse = |row: Row| Ok((row.text("text")?.to_owned(), row.number("unit_price")?));
    let dataset = CsvDataset::open(&file, columns)?.map(parse);
    let rows = (0..dataset.len()).map(|index| get(&dataset, index)).collect::<Result<Vec<_>>>()?;
    let (texts, numbers) =
        DataLoader::from_stream(CsvDataset::stream(&file, columns)?.map(parse), 1 << 20)
            .workers(0)
            .batches()?
            .epoch()
            .next()
            .unwrap()?;
    assert_eq!(texts.into_iter().zip(values(&numbers)).collect::<Vec<_>>(), rows);
    Ok(rows)
}

#[test]
fn tables_as_people_save_them_read_alike() -> Result<()> {
    let variants = [
        "text,unit_price\n\"a, \"\"b\"\"\nc\",1.5\ncafé,-20\n",
        "\u{feff}text,unit_price\r\n\"a, \"\"b\"\"\r\nc\",1.5\r\ncafé,-20",
        "text,unit_price\r\"a, \"\"b\"\"\rc\",1.5\rcafé,-2e1\r",
        "Prices; 2026, final;\n\n\"Unit Price\";TEXT;other\n1,5;\"a, \"\"b\"\"\nc\";\n;;\n\n-20;café;x\n;;\n",
        "sep=\t\ntext\tunit-price\t\n\"a, \"\"b\"\"\nc\"\t1.5\t\ncafé\t-20\t\n",
        "text , unit_price\n \"a, \"\"b\"\"\nc\" , \"1.5\"\n café , -20 \n",
    ];
    for variant in variants {
        assert_eq!(
            read_table(variant.as_bytes())?,
            [("a, \"b\"\nc".to_owned(), 1.5), ("café".to_owned(), -20.)],
            "{variant:?}"
        );
    }
    Ok(())
}

fn utf16(text: &str, to_bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(to_bytes).collect()
}

#[test]
fn utf16_tables_read_like_utf8() -> Result<()> {
    let table = "\u{feff}text\tunit_price\r\n\"a\r\n🙂\"\t1.5\r\ncafé\t-20\r\n";
    for to_bytes in [u16::to_le_bytes, u16::to_be_bytes] {
        let rows = read_table(&utf16(table, to_bytes))?;
        assert_eq!(rows, [("a\n🙂".to_owned(), 1.5), ("café".to_owned(), -20.)]);
        let ragged = utf16(&format!("{table}alone"), to_bytes);
        assert_fails(read_table(&ragged), &["line 5", "1 cells"]);
        let unmarked = utf16(table.trim_start_matches('\u{feff}'), to_bytes);
        assert_fails(read_table(&unmarked), &["UTF-16", "byte order mark"]);
    }
    Ok(())
}

#[test]
fn text_files_are_decoded_or_refused_with_their_line() -> Result<()> {
    let dir = temp_dir();
    let read = |bytes: &[u8]| {
        fs::write(dir.path().join("notes.txt"), bytes).unwrap();
        files::read_text(&dir.path().join("notes.txt"))
    };
    let marked = "\u{feff}é\u{fffd}\r\n🙂\rend";
    let little_endian = utf16(marked, u16::to_le_bytes);
    for bytes in [marked.as_bytes(), &little_endian, &utf16(marked, u16::to_be_bytes)] {
        assert_eq!(read(bytes)?, "é\u{fffd}\n🙂\nend");
    }
    assert_eq!(read("\u{feff}\u{feff}twice".as_bytes())?, "twice");
    assert_eq!(read(b"")?, "");

    let latin1 = [marked.as_bytes(), b"\xe9"].concat();
    assert_fails(read(&latin1), &["notes.txt", "line 3", "not UTF-8"]);
    assert_fails(read(&little_endian[..little_endian.len() - 1]), &["line 3"]);
    assert_fails(read(&utf16("no mark", u16::to_le_bytes)), &["line 1", "not UTF-8"]);
    Ok(())
}

#[test]
fn stray_quotes_are_refused_with_any_line_end() {
    for line_end in ["\n", "\r\n", "\r"] {
        for cell in ["\"5\" nails", "\"5\" nails\"", "\"a\" \"b\"", "\"open,1\n\"next\""] {
            let table =
                format!("text,unit_price\n\n\"a\nb\",1\n{cell},2\n").replace('\n', line_end);
            assert_fails(read_table(table.as_bytes()), &["line 5", "follows a closing quote"]);
        }
    }
}

#[test]
fn an_error_says_each_cause_once() {
    /// As a report of the whole chain prints it.
    fn report(error: &dyn std::error::Error) -> String {
        match error.source() {
            Some(source) => format!("{error}: {}", report(source)),
            None => error.to_string(),
        }
    }
    let unreadable =
        || Error::io("read", Path::new("a.png"))(std::io::Error::other("disk is gone"));
    let sample = Error::Sample { index: 3, source: Box::new(unreadable()) };
    let replica = Error::Replica { replica: 1, step: "training_step", source: Box::new(sample) };
    let expected = "replica 1 failed in training_step: cannot load sample 3: cannot read \"a.png\": disk is gone";
    assert_eq!(replica.to_string(), expected);
    assert_eq!(report(&replica), expected);

    /// A user's error that leaves its cause to the chain.
    #[derive(Debug)]
    struct NoPicture(Error);

    impl std::fmt::Display for NoPicture {
        fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
            f.write_str("no picture")
        }
    }

    impl std::error::Error for NoPicture {
        fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
            Some(&self.0)
        }
    }
    let sample =
        Error::Sample { index: 3, source: Box::new(Error::other(NoPicture(unreadable()))) };
    assert_eq!(
        report(&sample),
        "cannot load sample 3: no picture: cannot read \"a.png\": disk is gone"
    );
}

fn open_table(content: impl AsRef<[u8]>, columns: &[&str]) -> Result<Vec<Row>> {
    let dir = temp_dir();
    let path = dir.path().join("table.csv");
    fs::write(&path, content).unwrap();
    CsvDataset::open(path, columns)?.rows().collect()
}

#[test]
fn a_row_of_data_is_never_taken_for_the_header() {
    let table = "type,body\npost,good film\npost,bad film\ncomment,dull book\nreply,very bad\n";
    assert_fails(open_table(table, &["text|comment"]), &["no column", "type", "body"]);
}

#[test]
fn joined_tables_lose_their_repeated_headers() -> Result<()> {
    let rows = open_table("text,label\na,1\n\u{feff}text,label\nb,2\n", &["text", "label"])?;
    assert_eq!(rows.iter().map(Row::line).collect::<Vec<_>>(), [2, 4]);
    Ok(())
}

#[test]
fn a_point_beside_decimal_commas_is_ambiguous() -> Result<()> {
    let rows = open_table("area\tprice\n85,5\t215.000\n", &["area", "price"])?;
    assert_eq!(rows[0].number("area")?, 85.5);
    assert_fails(rows[0].number("price"), &["line 2", "215.000", "thousands"]);
    let plain = open_table("area\tprice\n85.5\t215.000\n", &["area", "price"])?;
    assert_eq!(plain[0].number("price")?, 215.);
    Ok(())
}

#[test]
fn a_streamed_table_reads_its_points_and_commas_alike_in_every_epoch() -> Result<()> {
    let dir = temp_dir();
    let path = dir.path().join("table.tsv");
    let cases =
        [("215.000\n85,5\n1.234", "215 refused refused"), ("85,5\n215.000", "85.5 refused")];
    for (numbers, expected) in cases {
        fs::write(&path, format!("x\tn\n{}\t0\n", numbers.replace('\n', "\t0\n"))).unwrap();
        let read = |row: Row| Ok(row.number("x").map_or("refused".into(), |x| x.to_string()));
        let rows = CsvDataset::stream(&path, &["x", "n"])?.map(read);
        let mut batches = DataLoader::from_stream(rows, 9).batches()?;
        for _ in 0..3 {
            assert_eq!(batches.epoch().collect::<Result<Vec<_>>>()?[0].join(" "), expected);
        }
    }
    Ok(())
}

#[test]
fn a_file_of_another_format_is_named() {
    assert_fails(open_table(b"PAR1\x15\x04\x15\0", &["text"]), &["Parquet"]);
    assert_fails(open_table("{\"text\": \"a\"}\n", &["text"]), &["JSON"]);
    assert_fails(open_table(gzip(b"text\na\n"), &["text"]), &["gzip"]);
}

#[test]
fn a_users_error_gets_its_rows_line() -> Result<()> {
    let dir = temp_dir();
    fs::write(dir.path().join("cities.csv"), "city\n\nbonn\n").unwrap();
    let cities = CsvDataset::open(dir.path().join("cities.csv"), &["city"])?
        .map(|_| Err::<(), _>(Error::other("unknown city")));
    assert_fails(get(&cities, 0), &["cities.csv", "line 3", "unknown city"]);
    Ok(())
}

#[test]
fn a_table_that_cannot_be_read_says_where_and_why() {
    let cases: [(&[u8], &[&str]); 11] = [
        (b"", &["no header"]),
        (b"text,unit_price\n", &["no rows"]),
        (b"text,cost\na,1\n", &["no column \"unit_price\"", "\"cost\""]),
        (b"text,Text,unit_price\na,b,1\n", &["more than one column \"text\""]),
        (b"text,unit_price\na,1\nb,c,2\n", &["line 3", "3 cells", "quotes"]),
        (b"text,unit_price\n\"a,1\nb,2\n", &["line 2", "never closed"]),
        (b"text,unit_price\ncaf\xe9,1\n", &["line 2", "not UTF-8"]),
        (b"\xff\xfet\0e\0", &["UTF-16"]),
        (b"text,unit_price\na,\"1,234\"\n", &["line 2", "\"1,234\"", "thousands"]),
        (b"text;unit_price\na;1.234\n", &["line 2", "\"1.234\"", "thousands"]),
        (b"text,unit_price\na,\n", &["line 2", "unit_price", "not a plain number"]),
    ];
    cases.into_iter().for_each(|(content, parts)| drop(assert_fails(read_table(content), parts)));
}

proptest! {
    #![proptest_config(cases(300))]

    #[test]
    fn written_tables_are_read_back(
        texts in prop::collection::vec("[ab\",; \n\u{feff}é]{0,6}", 1..6),
        padding in " {0,2}",
        line_end in "\n|\r\n|\r",
    ) {
        let mut table = "text,unit_price\n".to_owned();
        let mut expected = Vec::new();
        for (price, text) in (0..).zip(&texts) {
            let needs_quotes = text.contains([',', '\n']) || text.trim_start().starts_with('"');
            let cell = if needs_quotes { format!("\"{}\"", text.replace('"', "\"\"")) } else { text.clone() };
            table += &format!("{padding}{cell}{padding},{price}\n");
            expected.push((text.trim().to_owned(), f64::from(price)));
        }
        assert_eq!(read_table(table.replace('\n', &line_end).as_bytes())?, expected);
    }

    #[test]
    fn damaged_tables_never_cause_a_panic(damage in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..4)) {
        let spoil = |mut bytes: Vec<u8>| {
            damage.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
            bytes
        };
        if let Ok(rows) = read_table(&spoil(b"text,unit_price\n\"a,\"\"b\",1\nc,2\n".to_vec())) {
            assert!(rows.len() <= 3);
        }
    }
}

#[test]
fn transforms_match_torchvision() -> Result<()> {
    let expected = fixture("transforms");
    let picture =
        Image::new(expected["picture"].permute((1, 2, 0))?.flatten_all()?.to_vec1()?, 21, 30, 3)?;
    let cases = [
        ("resize", Transform::Resize(8, 40), 1.),
        ("resize_shorter", Transform::ResizeShorter(10), 1.),
        ("center_crop", Transform::CenterCrop(10, 33), 0.),
        ("grayscale", Transform::Grayscale, 1.),
    ];
    for (name, transform, levels) in cases {
        let found = Image::collate(vec![transform.apply(picture.clone(), &mut Rng::new(0))?])?
            .squeeze(0)?;
        assert_eq!(found.dims(), expected[name].dims(), "{name}");
        assert!(
            values(&found)
                .iter()
                .zip(values(&expected[name]))
                .all(|(a, b)| (a - b).abs() <= levels),
            "{name}"
        );
    }
    let mut rng = Rng::new(0);
    let mut flip = || {
        values(
            &Image::collate(vec![
                Transform::RandomHorizontalFlip.apply(picture.clone(), &mut rng).unwrap(),
            ])
            .unwrap(),
        )
    };
    let flips: Vec<_> =
        (0..200).map(|_| flip()).filter(|found| *found != values(&expected["picture"])).collect();
    assert!(
        (70..130).contains(&flips.len())
            && flips.iter().all(|found| *found == values(&expected["flip"]))
    );
    let batch = Image::collate(vec![picture])?;
    for pixels in [batch.clone(), batch.to_dtype(DType::F16)?] {
        assert_close(
            "normalized",
            &values(&Normalize::imagenet().forward(&pixels)?),
            &values(&expected["normalized"]),
            1e-6,
        );
    }
    Ok(())
}

#[test]
fn random_crops_reach_every_offset_and_every_scale() -> Result<()> {
    let (mut rng, dot) = (Rng::new(0), Image::new(vec![0, 0, 0, 0, 1, 0, 0, 0, 0], 3, 3, 1)?);
    let mut place = || {
        Transform::RandomCrop { size: (3, 3), padding: 1 }
            .apply(dot.clone(), &mut rng)
            .unwrap()
            .pixels()
            .iter()
            .position(|&p| p == 1)
    };
    assert_eq!(
        (0..200).map(|_| place()).collect::<std::collections::BTreeSet<_>>(),
        (0..9).map(Some).collect()
    );
    assert_fails(
        Transform::RandomCrop { size: (9, 1), padding: 1 }.apply(dot, &mut rng),
        &["3 × 3", "(9, 1)"],
    );

    // Red grows to the right and green downwards, so their ranges give a crop's sides.
    let ramps = Image::new(
        (0..200 * 200).flat_map(|at| [(at % 200) as u8, (at / 200) as u8, 0]).collect(),
        200,
        200,
        3,
    )?;
    let mut sides = || {
        let crop = Transform::random_resized_crop(50).apply(ramps.clone(), &mut rng).unwrap();
        [0, 1].map(|channel| {
            f64::from(crop.pixels()[crop.pixels().len() - 3 + channel] - crop.pixels()[channel])
                / 196.
        })
    };
    let (areas, ratios): (Vec<_>, Vec<_>) =
        (0..2000).map(|_| sides()).map(|[width, height]| (width * height, width / height)).unzip();
    let range =
        |all: &[f64]| [f64::min, f64::max].map(|pick| all.iter().copied().reduce(pick).unwrap());
    assert_close(
        "areas and ratios",
        &[range(&areas), range(&ratios)].concat(),
        &[0.08, 1., 0.75, 4. / 3.],
        0.05,
    );
    Ok(())
}

#[test]
fn synthetic_data_covers_every_class_and_can_skip_loading() -> Result<()> {
    let (images, labels) = DataLoader::new(SyntheticImages::new(7, [3, 32, 32], 3)?, 7)
        .batches()?
        .epoch()
        .next()
        .unwrap()?;
    assert_eq!(
        (images.dims(), values(&labels)),
        (&[7, 3, 32, 32][..], vec![0., 1., 2., 0., 1., 2., 0.])
    );
    let standard = values(&Normalize::per_image().forward(&images)?.get(0)?);
    assert_close(
        "moments",
        &[1, 2].map(|power| standard.iter().map(|x| x.powi(power)).sum::<f64>() / 3072.),
        &[0., 1.],
        1e-5,
    );
    let ids: Vec<_> = DataLoader::repeating(images.clone(), 3)
        .batches()?
        .epoch()
        .map(|batch| batch.unwrap().id())
        .collect();
    assert_eq!(ids, [images.id(); 3]);
    Ok(())
}
