//! Users' data files: plain text, or records in JSON, JSON Lines, CSV or Parquet.

mod table;

use std::io::Read;
use std::path::Path;

use ops::{Bytes, Error, Result, bail, error};
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use serde_json::{Map, Value};
use table::Table;

/// Also once a Parquet file is unpacked.
const MAX_BYTES: usize = 1 << 30;

const MAX_VALUES: usize = 16_000_000;

/// What a reader wants of a file.
pub struct Wanted {
    /// The columns that it reads, by which a table's header is found.
    pub columns: &'static [&'static str],
    pub takes_text: bool,
    pub keeps_blank_rows: bool,
}

pub enum Data {
    /// With `\n` at the ends of lines.
    Text(String),
    Records(Vec<Record>),
}

pub struct Record {
    /// Its line, or its place in a list or a Parquet file, from 1.
    pub number: usize,
    pub fields: Map<String, Value>,
    /// Whether a table held it, in which a space at a cell's end cannot be seen.
    pub is_row: bool,
}

impl Record {
    pub fn text(&self, key: &str) -> Option<&str> {
        self.fields.get(key)?.as_str()
    }

    /// A whole number, also as a spreadsheet or a column of floats has it: `2`, `2.0` or `2,00`.
    pub fn count(&self, key: &str) -> Option<usize> {
        let value = self.fields.get(key)?;
        let text = value
            .as_str()
            .map_or_else(|| value.to_string(), String::from);
        let (whole, decimals) = text
            .trim()
            .split_once(['.', ','])
            .unwrap_or((text.trim(), ""));
        // Three digits may be thousands.
        whole
            .parse()
            .ok()
            .filter(|_| decimals.len() != 3 && decimals.bytes().all(|digit| digit == b'0'))
    }

    /// Says what the record lacks.
    pub fn refusal(&self, path: &Path, needs: &str) -> Error {
        let keys: Vec<_> = self.fields.keys().take(12).collect();
        let place = if self.is_row { "line" } else { "record" };
        error!(
            "bad-data",
            "{}: {place} {} must have {needs}, and has the fields {keys:?}",
            path.display(),
            self.number
        )
    }
}

pub fn read(path: &Path, wanted: &Wanted) -> Result<Data> {
    let name = path.display().to_string();
    let mut bytes = Vec::new();
    let unreadable = |cause| error!("unreadable-file", "cannot read {name}: {cause}");
    let too_large = || {
        error!(
            "bad-data",
            "{name} holds more than the limit of {}; use a part of it",
            Bytes(MAX_BYTES as u64)
        )
    };
    let file = std::fs::File::open(path).map_err(unreadable)?;
    if file.metadata().map_err(unreadable)?.len() > MAX_BYTES as u64
        || (&file)
            .take(MAX_BYTES as u64 + 1)
            .read_to_end(&mut bytes)
            .map_err(unreadable)?
            > MAX_BYTES
    {
        return Err(too_large());
    }
    let extension = path
        .extension()
        .unwrap_or_default()
        .to_string_lossy()
        .to_lowercase();
    if bytes.starts_with(b"PAR1") || extension == "parquet" {
        drop(bytes);
        // The library panics on some damaged files.
        return match std::panic::catch_unwind(|| parquet_records(file)) {
            Ok(Ok(records)) => records.map(Data::Records).ok_or_else(too_large),
            Ok(Err(cause)) => bail!(
                "bad-data",
                "{name} cannot be read as Parquet ({cause}); download it again"
            ),
            Err(_) => bail!(
                "bad-data",
                "{name} is a damaged Parquet file; download it again"
            ),
        };
    }
    if bytes.starts_with(b"PK\x03\x04") || bytes.starts_with(b"\xd0\xcf\x11\xe0") {
        bail!(
            "bad-data",
            "{name} is a workbook or an archive; save the sheet as CSV in UTF-8, or unpack it"
        );
    }
    let text = checkpoint::decode_text(&name, bytes)?
        .replace("\r\n", "\n")
        .replace('\r', "\n");
    if text.starts_with("version https://git-lfs.") {
        bail!(
            "lfs-pointer",
            "{name} is a Git LFS pointer, and not the data; run `git lfs pull`"
        );
    }
    // UTF-16 with no byte order mark passes for UTF-8 with a zero beside each letter.
    if text.bytes().take(2).any(|byte| byte == 0) {
        bail!(
            "bad-data",
            "{name} is not UTF-8, nor UTF-16 with a byte order mark; save it as UTF-8"
        );
    }
    let is_named_table = matches!(&*extension, "csv" | "tsv" | "tab");
    let is_named_json = matches!(&*extension, "json" | "jsonl" | "ndjson");
    let may_be_json = extension != "txt" && text.trim_start().starts_with(['{', '[']);
    if !is_named_table && (is_named_json || may_be_json) {
        limit_values(&name, checkpoint::count_json_values(text.as_bytes()))?;
        match json_records(&text) {
            Ok(records) if is_named_json || !records.is_empty() => {
                return Ok(Data::Records(records));
            }
            Err(cause) if is_named_json => {
                bail!(
                    "bad-data",
                    "{name} must hold JSON objects, one to a line or in a list: {cause}"
                )
            }
            _ => {}
        }
    }
    // Excel saves a table with tabs as .txt, which is also the name of prose.
    let must_be_table = is_named_table || !wanted.takes_text;
    let first_line = text
        .lines()
        .find(|line| !line.is_empty())
        .unwrap_or_default();
    if must_be_table || first_line.contains('\t') {
        let cells = text.matches([',', ';', '\t', '|', '\n']).count();
        if must_be_table {
            limit_values(&name, cells)?;
        }
        let table = (cells <= MAX_VALUES)
            .then(|| Table::find(&text, wanted))
            .flatten();
        if let Some(table) = table.filter(|table| must_be_table || table.has_tabs()) {
            if table.line() > 1 {
                tracing::info!("{name} is read from its header on line {}", table.line());
            }
            let records = table
                .records()
                .map_err(|cause| error!("bad-data", "{name} is no sound table: {cause}"))?;
            return Ok(Data::Records(records));
        }
    }
    if is_named_table {
        let start: String = first_line.chars().take(80).collect();
        bail!(
            "bad-data",
            "{name} has no header with any of the columns {}; it begins with {start:?}. Name the \
             columns in its first row",
            wanted.columns.join(", ")
        );
    }
    Ok(Data::Text(text))
}

fn limit_values(name: &str, count: usize) -> Result<()> {
    if count > MAX_VALUES {
        bail!(
            "bad-data",
            "{name} has more than the limit of {MAX_VALUES} values; use a part of it"
        );
    }
    Ok(())
}

fn json_records(text: &str) -> std::result::Result<Vec<Record>, String> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter();
    let mut records = Vec::new();
    let mut line = 1;
    let mut counted = 0;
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
            records.push(Record {
                number,
                fields,
                is_row: false,
            });
        }
    }
    Ok(records)
}

/// Gives nothing past the limit of size.
fn parquet_records(file: std::fs::File) -> parquet::errors::Result<Option<Vec<Record>>> {
    let reader = SerializedFileReader::new(file)?;
    let mut records = Vec::new();
    let mut bytes = 0;
    for (row, number) in reader.get_row_iter(None)?.zip(1..) {
        let fields = row?
            .into_columns()
            .into_iter()
            .map(|(name, field)| (name, json(field, &mut bytes)))
            .collect();
        records.push(Record {
            number,
            fields,
            is_row: false,
        });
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
        Field::Float(number) => number.into(),
        Field::Double(number) => number.into(),
        Field::ListInternal(list) => list
            .elements()
            .iter()
            .map(|item| json(item.clone(), bytes))
            .collect(),
        Field::Group(row) => row
            .into_columns()
            .into_iter()
            .map(|(name, field)| (name, json(field, bytes)))
            .collect(),
        _ => Value::Null,
    }
}
