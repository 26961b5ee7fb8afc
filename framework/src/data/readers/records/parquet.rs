//! Parquet files as JSON. A row can be read only with its whole page, which shuffling would make slow.

use parquet::basic::{Compression, ConvertedType, LogicalType, TimeUnit};
use parquet::file::metadata::FileMetaData;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::{Field, Row};
use parquet::schema::types::{Type, TypePtr};
use serde_json::{Value, json};

use super::index::Index;
use super::json::{self, Fields};
use super::packed::most_unpacked;
use super::source::{BASE64, Code, Meaning};
use crate::data::readers::bytes::Bytes;
use crate::error::catch;
use crate::{Error, Result};

/// JSON spells out each number, and repeats the names of the columns in each row.
const GROWTH_AS_JSON: u64 = 8;
/// The reader holds this many rows, and each may be a book.
const ROWS_AT_A_TIME: usize = 64;

fn children(of: &Type) -> &[TypePtr] {
    if of.is_group() { of.get_fields() } else { &[] }
}

/// A list or a map wraps its items in a repeated group, which older writers leave out.
fn item_type(of: &Type) -> &Type {
    let is_wrapped = matches!(
        of.get_basic_info().converted_type(),
        ConvertedType::LIST | ConvertedType::MAP | ConvertedType::MAP_KEY_VALUE
    );
    let Some(repeated) = children(of).first().filter(|_| is_wrapped) else { return of };
    match children(repeated) {
        [item] if repeated.name() != "array" && !repeated.name().ends_with("_tuple") => item,
        _ => repeated,
    }
}

/// Parquet gives each struct all the fields that any in its column has, so the null ones are left out.
fn fields_of(row: &Row, of: &Type) -> Fields {
    let fields = row.get_column_iter().enumerate().map(|(position, (name, field))| {
        (name.clone(), value_of(field, children(of).get(position).map_or(of, |child| child)))
    });
    fields.filter(|(_, value)| !value.is_null()).collect()
}

/// The crate's own conversion, apart from what that leaves as text or turns into base64.
fn value_of(field: &Field, of: &Type) -> Value {
    let info = of.get_basic_info();
    match field {
        Field::Group(row) => fields_of(row, of).into(),
        Field::ListInternal(list) => {
            list.elements().iter().map(|item| value_of(item, item_type(of))).collect()
        }
        Field::MapInternal(map) => {
            let part =
                |position: usize| children(item_type(of)).get(position).map_or(of, |part| &**part);
            let entry = |(key, value)| match (value_of(key, part(0)), value_of(value, part(1))) {
                (Value::String(key), value) => (key, value),
                (key, value) => (key.to_string(), value),
            };
            map.entries().iter().map(|(key, value)| entry((key, value))).collect()
        }
        Field::Str(text) if info.converted_type() == ConvertedType::JSON => {
            json::parse_value(text.as_bytes()).unwrap_or_else(|_| json!(text))
        }
        Field::Bytes(bytes) if info.logical_type_ref() == Some(&LogicalType::Uuid) => {
            let hex = |(position, byte): (usize, &u8)| {
                format!("{}{byte:02x}", if matches!(position, 4 | 6 | 8 | 10) { "-" } else { "" })
            };
            bytes.data().iter().enumerate().map(hex).collect::<String>().into()
        }
        Field::Bytes(bytes) => match str::from_utf8(bytes.data()) {
            Ok(text) if !text.contains('\0') => text.into(),
            _ => json!({ BASE64: field.to_json_value() }),
        },
        // Text keeps all of its digits.
        Field::Decimal(_) => field.to_string().trim_end_matches('.').into(),
        _ => field.to_json_value(),
    }
}

/// The crate writes times down to microseconds, and takes finer ones for plain numbers.
fn with_nanoseconds(coarse: fn(i64) -> Field, nanoseconds: i64) -> String {
    let mut text = coarse(nanoseconds.div_euclid(1000)).to_string();
    let end_of_digits = text.rfind(' ').unwrap_or(text.len());
    text.insert_str(end_of_digits, &format!("{:03}", nanoseconds.rem_euclid(1000)));
    text
}

fn within(path: &[String], name: &str) -> Vec<String> {
    [path, &[name.into()]].concat()
}

fn find_nanoseconds(of: &Type, path: Vec<String>, codes: &mut Vec<Code>) {
    let as_text: fn(i64) -> String = match of.get_basic_info().logical_type_ref() {
        Some(LogicalType::Timestamp(time)) if time.unit == TimeUnit::NANOS => {
            |number| with_nanoseconds(Field::TimestampMicros, number)
        }
        Some(LogicalType::Time(time)) if time.unit == TimeUnit::NANOS => {
            |number| with_nanoseconds(Field::TimeMicros, number)
        }
        Some(LogicalType::List) if !children(of).is_empty() => {
            return find_nanoseconds(item_type(of), path, codes);
        }
        _ => {
            for child in children(of) {
                find_nanoseconds(child, within(&path, child.name()), codes);
            }
            return;
        }
    };
    codes.push(Code { path, meaning: Meaning::Nanoseconds(as_text) });
}

/// `feature` is as `datasets` describes it: a type, the fields of a struct, or a list of one feature.
fn find_classes(feature: &Value, path: Vec<String>, codes: &mut Vec<Code>) {
    match (feature, feature["_type"].as_str()) {
        (_, Some("ClassLabel")) => {
            if let Ok(names) = serde_json::from_value(feature["names"].clone()) {
                codes.push(Code { path, meaning: Meaning::Classes(names) });
            }
        }
        (_, Some(_)) => find_classes(&feature["feature"], path, codes),
        (Value::Array(_), None) => find_classes(&feature[0], path, codes),
        (Value::Object(fields), None) => {
            for (name, field) in fields {
                find_classes(field, within(&path, name), codes);
            }
        }
        _ => {}
    }
}

fn codes_in(metadata: &FileMetaData) -> Vec<Code> {
    let mut codes = Vec::new();
    find_nanoseconds(metadata.schema(), Vec::new(), &mut codes);
    let mut entries = metadata.key_value_metadata().into_iter().flatten();
    let described = entries.find(|entry| entry.key == "huggingface");
    let described =
        described.and_then(|entry| json::parse_value(entry.value.as_ref()?.as_bytes()).ok());
    find_classes(&described.unwrap_or_default()["info"]["features"], Vec::new(), &mut codes);
    codes.retain(|code| !code.path.is_empty());
    codes
}

fn read_rows(bytes: &Bytes, index: &mut Index) -> Result<()> {
    let reader = SerializedFileReader::new(bytes.to_file()?).map_err(Error::other)?;
    let (metadata, groups) = (reader.metadata().file_metadata(), reader.metadata().row_groups());
    let mut chunks = groups.iter().flat_map(|group| group.columns());
    if chunks.any(|chunk| matches!(chunk.compression(), Compression::BROTLI(_))) {
        return Err(Error::other(
            "it is compressed with Brotli; save it with snappy, zstd, gzip or lz4",
        ));
    }
    let most = most_unpacked(bytes.len).saturating_mul(GROWTH_AS_JSON);
    let too_large = || {
        Error::other(format!(
            "it has {} bytes and unpacks to more than {most}; if it really holds records, save it as JSON Lines",
            bytes.len
        ))
    };
    // A page is unpacked in memory, so what the file admits to is refused unread.
    let claimed =
        groups.iter().map(|group| group.total_byte_size().max(group.num_rows()).unsigned_abs());
    if claimed.fold(0, u64::saturating_add) > most {
        return Err(too_large());
    }
    let schema = metadata.schema();
    let source = index.begin(&bytes.path, "row");
    source.codes = codes_in(metadata);
    // The nulls that are left are in maps and in JSON, where the user put them.
    source.is_padded = false.into();
    index.declare(children(schema).iter().map(|column| column.name().into()).collect());
    let rows = reader.get_row_iter(None).map_err(Error::other)?.with_batch_size(ROWS_AT_A_TIME);
    let mut written = 0;
    for (number, row) in (1..).zip(rows) {
        written +=
            index.push_fields(number, fields_of(&row.map_err(Error::other)?, schema))? as u64;
        if written > most {
            return Err(too_large());
        }
        index.meter.reach(number, metadata.num_rows().unsigned_abs());
    }
    Ok(())
}

pub(super) fn read(bytes: &Bytes, index: &mut Index) -> Result<()> {
    // The reader panics on some types of columns.
    catch(|| read_rows(bytes, index)).map_err(|error| match error {
        Error::Io { .. } => error,
        _ => Error::Data(format!("cannot read the Parquet file {:?}: {error}", bytes.path)),
    })
}
