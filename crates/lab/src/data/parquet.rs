//! Parquet files, as records.

use std::fs::File;

use ops::{Result, bail};
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::{Field, Row};
use serde_json::{Map, Value};

use super::{MAX_BYTES, Record, too_large};

pub fn read(name: &str, file: File) -> Result<Vec<Record>> {
    // The library panics on some damaged files.
    match std::panic::catch_unwind(|| read_records(file)) {
        Ok(Ok(Some(records))) => Ok(records),
        Ok(Ok(None)) => Err(too_large(name)),
        Ok(Err(cause)) => bail!(
            "bad-data",
            "{name} cannot be read as Parquet ({cause}); download it again"
        ),
        Err(_) => bail!(
            "bad-data",
            "{name} is a damaged Parquet file; download it again"
        ),
    }
}

/// `None` if the records take more than [`MAX_BYTES`].
fn read_records(file: File) -> parquet::errors::Result<Option<Vec<Record>>> {
    let reader = SerializedFileReader::new(file)?;
    let mut records = Vec::new();
    let mut used_bytes = 0;
    for (index, row) in reader.get_row_iter(None)?.enumerate() {
        let fields = row_to_json(row?, &mut used_bytes);
        if used_bytes > MAX_BYTES {
            return Ok(None);
        }
        records.push(Record {
            number: index + 1,
            fields,
            is_table_row: false,
        });
    }
    Ok(Some(records))
}

fn row_to_json(row: Row, used_bytes: &mut usize) -> Map<String, Value> {
    let columns = row.into_columns().into_iter();
    columns
        .map(|(name, field)| (name, field_to_json(field, used_bytes)))
        .collect()
}

fn field_to_json(field: Field, used_bytes: &mut usize) -> Value {
    *used_bytes += size_of::<Value>();
    match field {
        Field::Str(text) => {
            *used_bytes += text.len();
            text.into()
        }
        Field::Int(number) => number.into(),
        Field::Long(number) => number.into(),
        Field::Float(number) => number.into(),
        Field::Double(number) => number.into(),
        Field::ListInternal(list) => list
            .elements()
            .iter()
            .map(|item| field_to_json(item.clone(), used_bytes))
            .collect(),
        Field::Group(row) => row_to_json(row, used_bytes).into(),
        _ => Value::Null,
    }
}
