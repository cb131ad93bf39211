//! Users' data files: plain text, or records in JSON, JSON Lines, CSV or Parquet.

use std::io::Read;
use std::path::Path;

use ops::{Bytes, Error, Result, bail, error};
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use serde_json::{Map, Value};

/// Also once a Parquet file is unpacked.
const MAX_BYTES: usize = 1 << 30;

const MAX_VALUES: usize = 16_000_000;

pub enum Data {
    /// With `\n` at the ends of lines.
    Text(String),
    Records(Vec<Record>),
}

pub struct Record {
    /// Its line, or its place in a list or table, from 1.
    pub number: usize,
    pub fields: Map<String, Value>,
}

impl Record {
    pub fn text(&self, key: &str) -> Option<&str> {
        self.fields.get(key)?.as_str()
    }

    /// Says what the record lacks.
    pub fn refusal(&self, path: &Path, needs: &str) -> Error {
        let keys: Vec<_> = self.fields.keys().take(12).collect();
        error!("bad-data", "{}: record {} must have {needs}, and has the fields {keys:?}", path.display(), self.number)
    }
}

pub fn read(path: &Path) -> Result<Data> {
    let (name, mut bytes) = (path.display().to_string(), Vec::new());
    let unreadable = |cause| error!("unreadable-file", "cannot read {name}: {cause}");
    let too_large =
        || error!("bad-data", "{name} holds more than the limit of {}; use a part of it", Bytes(MAX_BYTES as u64));
    let file = std::fs::File::open(path).map_err(unreadable)?;
    if file.metadata().map_err(unreadable)?.len() > MAX_BYTES as u64
        || (&file).take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes).map_err(unreadable)? > MAX_BYTES
    {
        return Err(too_large());
    }
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    if bytes.starts_with(b"PAR1") || extension == "parquet" {
        drop(bytes);
        // The library panics on some damaged files.
        return match std::panic::catch_unwind(|| parquet_records(file)) {
            Ok(Ok(records)) => records.map(Data::Records).ok_or_else(too_large),
            Ok(Err(cause)) => bail!("bad-data", "{name} cannot be read as Parquet ({cause}); download it again"),
            Err(_) => bail!("bad-data", "{name} is a damaged Parquet file; download it again"),
        };
    }
    let text = checkpoint::decode_text(&name, bytes)?.replace("\r\n", "\n").replace('\r', "\n");
    if text.starts_with("version https://git-lfs.") {
        bail!("lfs-pointer", "{name} is a Git LFS pointer, and not the data; run `git lfs pull`");
    }
    let (is_table, is_named_json) =
        (matches!(&*extension, "csv" | "tsv"), matches!(&*extension, "json" | "jsonl" | "ndjson"));
    let may_be_json = extension != "txt" && text.trim_start().starts_with(['{', '[']);
    let marks = if is_table { text.matches([';', '\t', '\n']).count() } else { 0 };
    if (is_table || is_named_json || may_be_json) && checkpoint::count_json_values(text.as_bytes()) + marks > MAX_VALUES
    {
        bail!("bad-data", "{name} has more than the limit of {MAX_VALUES} values; use a part of it");
    }
    if is_table {
        return table_records(&text)
            .map(Data::Records)
            .map_err(|cause| error!("bad-data", "{name} must be a table with a header: {cause}"));
    }
    match (is_named_json || may_be_json).then(|| json_records(&text)) {
        Some(Ok(records)) if is_named_json || !records.is_empty() => Ok(Data::Records(records)),
        Some(Err(cause)) if is_named_json => {
            bail!("bad-data", "{name} must hold JSON objects, one to a line or in a list: {cause}")
        }
        _ => Ok(Data::Text(text)),
    }
}

/// Spreadsheets separate by commas, semicolons or tabs, and the header shows which.
fn table_records(text: &str) -> csv::Result<Vec<Record>> {
    let header = text.trim_start().lines().next().unwrap_or_default();
    let delimiter = [b';', b'\t', b','].into_iter().max_by_key(|&mark| header.matches(char::from(mark)).count());
    let mut reader = csv::ReaderBuilder::new().delimiter(delimiter.unwrap_or(b',')).from_reader(text.as_bytes());
    let names = reader.headers()?.clone();
    let record = |(row, number): (csv::Result<csv::StringRecord>, usize)| {
        Ok(Record {
            number,
            fields: names.iter().zip(&row?).map(|(name, value)| (name.trim().into(), value.into())).collect(),
        })
    };
    reader.records().zip(1..).map(record).collect()
}

fn json_records(text: &str) -> std::result::Result<Vec<Record>, String> {
    let (mut values, mut records) = (serde_json::Deserializer::from_str(text).into_iter(), Vec::new());
    let (mut line, mut counted) = (1, 0);
    while let Some(value) = values.next() {
        line += text[counted..values.byte_offset()].matches('\n').count();
        counted = values.byte_offset();
        let items = match value.map_err(|cause| cause.to_string())? {
            Value::Array(items) => items.into_iter().zip(1..).collect(),
            single => vec![(single, line)],
        };
        for (item, number) in items {
            let Value::Object(fields) = item else {
                return Err(format!("record {number} is not an object"));
            };
            records.push(Record { number, fields });
        }
    }
    Ok(records)
}

/// Gives nothing past the limit of size.
fn parquet_records(file: std::fs::File) -> parquet::errors::Result<Option<Vec<Record>>> {
    let (reader, mut records, mut bytes) = (SerializedFileReader::new(file)?, Vec::new(), 0);
    for (row, number) in reader.get_row_iter(None)?.zip(1..) {
        let fields = row?.into_columns().into_iter().map(|(name, field)| (name, json(field, &mut bytes))).collect();
        records.push(Record { number, fields });
        if bytes > MAX_BYTES {
            return Ok(None);
        }
    }
    Ok(Some(records))
}

fn json(field: Field, bytes: &mut usize) -> Value {
    *bytes += size_of::<Value>();
    match field {
        Field::Str(text) => {
            *bytes += text.len();
            text.into()
        }
        Field::Int(number) => number.into(),
        Field::Long(number) => number.into(),
        Field::ListInternal(list) => list.elements().iter().map(|item| json(item.clone(), bytes)).collect(),
        Field::Group(row) => row.into_columns().into_iter().map(|(name, field)| (name, json(field, bytes))).collect(),
        _ => Value::Null,
    }
}
