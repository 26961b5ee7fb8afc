//! Arrays, tables and series, from files that NumPy and PyArrow have written.

use std::path::PathBuf;

use candle_lightning::candle::Var;
use candle_lightning::data::{Collate, CsvDataset, IdxDataset, NpyDataset, Records, Series};
use candle_lightning::nn::Rng;
use candle_lightning::prelude::*;

use crate::readers::gzip;
use crate::support::*;

fn file(name: &str) -> PathBuf {
    fixture_path("tables").join(name)
}

#[test]
fn arrays_of_every_type_and_order_are_read() -> Result<()> {
    let from_archive = |name| NpyDataset::from_npz(file("types.npz"), name);
    let cases = [
        (&["f2", "f4", "f8", "big-endian"][..], DType::F32, -5.),
        (&["i1", "i2", "i4", "i8"], DType::I64, -5.),
        (&["u2", "u4", "u8"], DType::I64, 0.),
        (&["u1"], DType::U8, 0.),
    ];
    let counting = |first: f64| (0..24).map(|at| first + f64::from(at)).collect::<Vec<_>>();
    for (names, dtype, first) in cases {
        for name in names {
            let row = from_archive(name)?.get(2, &mut Rng::new(0))?;
            assert_eq!((row.dims(), row.dtype()), (&[3, 2][..], dtype), "{name}");
            assert_eq!(values(&row), counting(first)[12..18], "{name}");
        }
    }
    let times = from_archive("times")?.keep_f64().to_tensor()?;
    assert_eq!(times.to_vec1::<f64>()?, [1.7e9, 1.7e9 + 0.1]);
    assert_eq!(values(&from_archive("bool")?.to_tensor()?), [0., 1.].repeat(12));
    assert_eq!(values(&NpyDataset::open(file("fortran.npy"))?.to_tensor()?), counting(-5.));

    let [x, y] = ["x", "y"].map(|name| NpyDataset::from_npz(file("pairs.npz"), name));
    let (x, y) = DataLoader::new(x?.zip(y?)?, 4).batches()?.epoch().next().unwrap()?;
    assert_eq!((values(&x), y.to_vec1::<i64>()?), (counting(0.), vec![3, 1, 0, 2]));
    Ok(())
}

#[test]
fn arrays_that_cannot_be_read_are_named() -> Result<()> {
    let from_archive = |name| NpyDataset::from_npz(file("types.npz"), name);
    assert_fails(from_archive("text"), &["\"text\"", "not plain numbers"]);
    assert_fails(from_archive("objects"), &["not plain numbers", "save their lengths"]);
    assert_fails(from_archive("huge")?.to_tensor(), &["too large"]);
    assert_fails(from_archive("f4")?.zip(from_archive("huge")?), &["of 4 and of 1 samples"]);
    assert_fails(NpyDataset::from_npz(file("pairs.npz"), "z"), &["no array \"z\", only [x, y]"]);
    assert_fails(NpyDataset::open(file("pairs.npz")), &["from_npz"]);

    let dir = temp_dir();
    let damaged = dir.path().join("damaged");
    let whole = std::fs::read(file("fortran.npy")).unwrap();
    for len in 0..whole.len() {
        std::fs::write(&damaged, &whole[..len]).unwrap();
        assert_fails(NpyDataset::open(&damaged), &["damaged"]);
    }
    let mut archive = std::fs::read(file("pairs.npz")).unwrap();
    archive[200] ^= 1;
    std::fs::write(&damaged, archive).unwrap();
    assert_fails(NpyDataset::from_npz(&damaged, "x"), &["damaged", "checksum"]);
    Ok(())
}

#[test]
fn parquet_columns_become_features() -> Result<()> {
    let records = Records::open(file("people.parquet"))?;
    let columns: Vec<_> = records.columns().filter(|&name| name != "name").collect();
    let people = records.iter().collect::<Result<Vec<_>>>()?;
    assert_eq!(people[0].features(&columns)?, [30., 1.5, 1., 1.25, 1., 2.]);
    assert_eq!(people[1].features_or(&columns, 9.)?, [9., 1.75, 0., -0.05, 9., 9.]);
    assert_eq!(people[2].features_or(&columns, 9.)?, [50., 9., 1., 30., 5., 9.]);
    assert_eq!(people[1].optional_number("age")?, None);
    assert_eq!(people[1].field::<Option<Vec<f32>>>("place")?, None);
    assert_fails(people[1].field::<Option<String>>("palce"), &["no record", "place"]);
    assert_fails(people[1].features(&columns), &["row 2", "\"age\" is missing"]);
    assert_fails(people[0].features_or(&["hieght"], 0.), &["no record", "height"]);
    assert_fails(people[0].number("name"), &["row 1", "not a number"]);
    assert_fails(Records::open(file("brotli.parquet")), &["Brotli", "zstd"]);
    Ok(())
}

#[test]
fn missing_cells_of_a_table_are_an_option() -> Result<()> {
    let dir = temp_dir();
    let path = dir.path().join("table.csv");
    std::fs::write(&path, "a,b\n1,\n2, NA\n3,nan\n4,#N/A\n5,?\n6,2.5\n7,many\nTrue,FALSE\n")
        .unwrap();
    let rows = CsvDataset::open(&path, &["a", "b"])?.rows().collect::<Result<Vec<_>>>()?;
    for (row, a) in rows[..5].iter().zip(1u8..) {
        assert_eq!(row.features_or(&["a", "b"], -1.)?, [f32::from(a), -1.]);
        assert_fails(row.features(&["a", "b"]), &["column \"b\""]);
    }
    assert_eq!(rows[5].optional_number("b")?, Some(2.5));
    assert_fails(rows[6].optional_number("b"), &["line 8", "many"]);
    assert_eq!(rows[7].features(&["a", "b"])?, [1., 0.]);
    Ok(())
}

#[test]
fn a_rare_label_can_count_more() -> Result<()> {
    let logits = Var::new(&[[0.5f32, -2.], [90., 1.]], CPU)?;
    let labels = Tensor::new(&[[1f32, 1.], [0., 0.25]], CPU)?;
    let pos_weight = Tensor::new(&[3f32, 10.], CPU)?;
    let loss = nn::loss::binary_cross_entropy_with_pos_weight(&logits, &labels, &pos_weight)?;
    let gradients = nn::autograd::backward(&loss)?;
    // From torch.nn.BCEWithLogitsLoss(pos_weight=...).
    assert_close("loss", &values(&loss), &[28.614903], 1e-6);
    assert_close(
        "gradient",
        &values(gradients.get(&logits).unwrap()),
        &[-0.2831555, -2.2019927, 0.25, -0.0310149],
        1e-6,
    );
    Ok(())
}

#[test]
fn series_are_padded_with_their_lengths() -> Result<()> {
    let series = |steps: &[[f32; 2]]| {
        Series::new(Tensor::from_slice(steps.as_flattened(), (steps.len(), 2), CPU)?)
    };
    let batch = Series::collate(vec![series(&[[1., 2.]])?, series(&[[3., 4.], [5., 6.]])?])?;
    assert_eq!(batch.values.to_vec3::<f32>()?, [[[1., 2.], [0., 0.]], [[3., 4.], [5., 6.]]]);
    assert_eq!(batch.mask.to_vec2::<u8>()?, [[1, 0], [1, 1]]);
    assert_eq!((batch.lengths.to_vec1::<u32>()?, batch.steps), (vec![1, 2], 3));
    assert_fails(series(&[]), &["no steps"]);
    let channels_first = |len| Series::new(Tensor::zeros((3, len), DType::F32, CPU)?);
    assert_fails(Series::collate(vec![channels_first(5)?, channels_first(6)?]), &["time first"]);
    Ok(())
}

fn npy(dims: &str, numbers: &[f64]) -> Vec<u8> {
    let header = format!("{{'descr': '<f8', 'fortran_order': False, 'shape': ({dims}), }}\n");
    let mut bytes =
        [b"\x93NUMPY\x01\x00", &[header.len() as u8, 0][..], header.as_bytes()].concat();
    bytes.extend(numbers.iter().flat_map(|number| number.to_le_bytes()));
    bytes
}

/// The last of these `numbers` as a feature from a .npy file, a table, a streamed table and JSON Lines.
fn last_as_f32(numbers: &[f64]) -> [Result<f32>; 4] {
    let dir = temp_dir();
    let [array, table, records] = ["a.npy", "a.csv", "a.jsonl"].map(|name| dir.path().join(name));
    let lines = |line: fn(&f64) -> String| numbers.iter().map(line).collect::<String>();
    std::fs::write(&array, npy(&format!("{},", numbers.len()), numbers)).unwrap();
    std::fs::write(&table, "x\n".to_owned() + &lines(|x| format!("{x}\n"))).unwrap();
    std::fs::write(&records, lines(|x| format!("{{\"x\": {x}}}\n"))).unwrap();
    let (last, rng) = (numbers.len() - 1, &mut Rng::new(0));
    let stream = CsvDataset::stream(&table, &["x"]).unwrap().map(|row| row.features(&["x"]));
    let streamed = DataLoader::from_stream(stream, numbers.len()).batches().unwrap().epoch().next();
    [
        NpyDataset::open(array).unwrap().get(last, rng).map(|x| x.to_scalar().unwrap()),
        CsvDataset::open(table, &["x"])
            .unwrap()
            .get(last, rng)
            .unwrap()
            .features(&["x"])
            .map(|x| x[0]),
        streamed.unwrap().map(|batch| values(&batch)[last] as f32),
        Records::open(records)
            .unwrap()
            .get(last, rng)
            .unwrap()
            .features_or(&["x"], 0.)
            .map(|x| x[0]),
    ]
}

#[test]
fn numbers_that_f32_would_spoil_are_refused() {
    for found in last_as_f32(&[1.7e9, 1.7e9 + 1., 1.7e9 + 2.]) {
        assert_fails(found, &["a.", "1700000000 and 1700000001", "shift or scale"]);
    }
    for found in last_as_f32(&[1., 1e300]) {
        assert_fails(found, &["e300", "too large"]);
    }
    let hourly: Vec<_> = (0..2000).map(|hour| 1.7e9 + 3600. * f64::from(hour)).collect();
    // Two of them happen to be close.
    let prices = (0..500).map(|house| 17_000_001. + 9973. * f64::from(house)).chain([17_000_000.]);
    for numbers in [hourly, prices.collect(), vec![0.1, 0.1 + 1e-12]] {
        let expected = numbers[numbers.len() - 1] as f32;
        assert_eq!(last_as_f32(&numbers).map(Result::unwrap), [expected; 4]);
    }
}

#[test]
fn a_whole_hash_covers_what_a_fingerprint_misses() -> Result<()> {
    fn assert_only_whole_hashes_differ<D: Dataset>([first, second]: [D; 2]) {
        assert_eq!(first.fingerprint(), second.fingerprint());
        assert_ne!(first.whole_hash(), second.whole_hash());
    }
    let dir = temp_dir();
    let write = |name: &str, content: &[u8]| {
        std::fs::write(dir.path().join(name), content).unwrap();
        dir.path().join(name)
    };
    assert_only_whole_hashes_differ([0., 1.].map(|changed| {
        let mut numbers = vec![0.; 1 << 16];
        numbers[700] = changed;
        let array =
            NpyDataset::open(write(&changed.to_string(), &npy("65536,", &numbers))).unwrap();
        array.zip(InMemory::from(vec![0; 1 << 16])).unwrap().subset(0..1000).unwrap()
    }));
    assert_only_whole_hashes_differ(
        ["a,b\n1,23", "a,b\n12,3"]
            .map(|text| CsvDataset::open(write("table", text.as_bytes()), &["a"]).unwrap()),
    );
    Ok(())
}

#[test]
fn a_small_file_cannot_claim_gigabytes() {
    let dir = temp_dir();
    let path = dir.path().join("bomb");
    // Gzip files may be joined, so this is 256 MiB of zeros.
    std::fs::write(&path, gzip(&[0; 1 << 20]).repeat(256)).unwrap();
    assert_fails(Records::open(&path), &["bomb", "unpacks to more than"]);
    assert_fails(IdxDataset::open(&path, &path), &["bomb", "not an IDX file"]);
    assert_fails(CsvDataset::open(&path, &["x"]), &["bomb", "gzip"]);
    std::fs::write(&path, b"\x93NUMPY\x02\x00\xff\xff\xff\xff{}").unwrap();
    assert_fails(NpyDataset::open(&path), &["bomb", "header"]);
    assert_fails(Records::open(file("bomb.parquet")), &["bomb", "unpacks to more than"]);
}
