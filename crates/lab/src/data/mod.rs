//! Reads datasets: plain text, or records in JSON, JSON Lines, CSV or Parquet.

mod csv;
mod parquet;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use ops::{Bytes, Error, Result, bail, error};
use serde_json::{Map, Value};

use self::csv::CsvTable;

/// The limit on a file's size, which also applies to a Parquet file after decompression.
const MAX_BYTES: usize = 1 << 30;
/// The limit on JSON values or table cells, each of which takes far more memory than its text.
const MAX_VALUES: usize = 16_000_000;

const PARQUET_MAGIC: &[u8] = b"PAR1";
const ZIP_MAGIC: &[u8] = b"PK\x03\x04";
const XLS_MAGIC: &[u8] = b"\xd0\xcf\x11\xe0";

/// What the caller expects in a file.
pub struct DataSpec {
    /// The columns to read. A table's header is found by these names.
    pub columns: &'static [&'static str],
    /// Whether plain text is accepted, as well as records.
    pub takes_text: bool,
    pub keeps_blank_rows: bool,
}

pub enum Data {
    /// With all line endings changed to `\n`.
    Text(String),
    Records(Vec<Record>),
}

pub struct Record {
    /// Its line, or its position in a JSON list or a Parquet file, counted from 1.
    pub number: usize,
    pub fields: Map<String, Value>,
    /// Whether it comes from CSV, where stray spaces around a cell are easy to miss.
    pub is_table_row: bool,
}

impl Record {
    pub fn text(&self, key: &str) -> Option<&str> {
        self.fields.get(key)?.as_str()
    }

    /// A non-negative integer, also as a spreadsheet or a float column writes it: `2.0` or `2,00`.
    pub fn integer(&self, key: &str) -> Option<usize> {
        let text = match self.fields.get(key)? {
            Value::String(text) => text.trim().to_owned(),
            other => other.to_string(),
        };
        let (whole, decimals) = text.split_once(['.', ',']).unwrap_or((&text, ""));
        // `2,000` may mean two thousand.
        if decimals.len() == 3 || decimals.bytes().any(|digit| digit != b'0') {
            return None;
        }
        whole.parse().ok()
    }

    /// The error for a record that lacks the `required` fields.
    pub fn missing_fields_error(&self, path: &Path, required: &str) -> Error {
        let keys: Vec<_> = self.fields.keys().take(12).collect();
        let unit = if self.is_table_row { "line" } else { "record" };
        error!(
            "bad-data",
            "{}: {unit} {} must have {required}, and has the fields {keys:?}",
            path.display(),
            self.number
        )
    }
}

/// Detects the format from the file's extension and contents.
pub fn read(path: &Path, wanted: &DataSpec) -> Result<Data> {
    let name = path.display().to_string();
    let extension = path.extension().unwrap_or_default();
    let extension = extension.to_string_lossy().to_lowercase();
    let file = File::open(path).map_err(|cause| unreadable(&name, cause))?;
    let bytes = read_bytes(&name, &file)?;
    if bytes.starts_with(PARQUET_MAGIC) || extension == "parquet" {
        drop(bytes);
        return parquet::read(&name, file).map(Data::Records);
    }
    let text = decode(&name, bytes)?;

    let has_table_extension = matches!(extension.as_str(), "csv" | "tsv" | "tab");
    if !has_table_extension && let Some(records) = read_json(&name, &text, &extension)? {
        return Ok(Data::Records(records));
    }
    let must_be_table = has_table_extension || !wanted.takes_text;
    if let Some(records) = read_table(&name, &text, wanted, must_be_table)? {
        return Ok(Data::Records(records));
    }
    if has_table_extension {
        let start: String = first_line(&text).chars().take(80).collect();
        bail!(
            "bad-data",
            "{name} has no header with any of the columns {}; it begins with {start:?}. Name the \
             columns in its first row",
            wanted.columns.join(", ")
        );
    }
    Ok(Data::Text(text))
}

fn unreadable(name: &str, cause: std::io::Error) -> Error {
    error!("unreadable-file", "cannot read {name}: {cause}")
}

fn too_large(name: &str) -> Error {
    error!(
        "bad-data",
        "{name} holds more than the limit of {}; use a part of it",
        Bytes(MAX_BYTES as u64)
    )
}

fn read_bytes(name: &str, file: &File) -> Result<Vec<u8>> {
    let metadata = file.metadata().map_err(|cause| unreadable(name, cause))?;
    if metadata.len() > MAX_BYTES as u64 {
        return Err(too_large(name));
    }
    // A pipe has no size, so the read is limited too.
    let mut bytes = Vec::new();
    file.take(MAX_BYTES as u64 + 1)
        .read_to_end(&mut bytes)
        .map_err(|cause| unreadable(name, cause))?;
    if bytes.len() > MAX_BYTES {
        return Err(too_large(name));
    }
    Ok(bytes)
}

/// Decodes a text file, and refuses the files that are often mistaken for one.
fn decode(name: &str, bytes: Vec<u8>) -> Result<String> {
    if bytes.starts_with(ZIP_MAGIC) || bytes.starts_with(XLS_MAGIC) {
        bail!(
            "bad-data",
            "{name} is a workbook or an archive; save the sheet as CSV in UTF-8, or unpack it"
        );
    }
    let text = checkpoint::decode_text(name, bytes)?
        .replace("\r\n", "\n")
        .replace('\r', "\n");
    if text.starts_with("version https://git-lfs.") {
        bail!(
            "lfs-pointer",
            "{name} is a Git LFS pointer, and not the data; run `git lfs pull`"
        );
    }
    // ASCII in UTF-16 with no byte order mark is valid UTF-8, with a NUL beside each letter.
    if text.bytes().take(2).any(|byte| byte == 0) {
        bail!(
            "bad-data",
            "{name} is not UTF-8, nor UTF-16 with a byte order mark; save it as UTF-8"
        );
    }
    Ok(text)
}

fn first_line(text: &str) -> &str {
    text.lines()
        .find(|line| !line.is_empty())
        .unwrap_or_default()
}

fn check_num_values(name: &str, count: usize) -> Result<()> {
    if count > MAX_VALUES {
        bail!(
            "bad-data",
            "{name} has more than the limit of {MAX_VALUES} values; use a part of it"
        );
    }
    Ok(())
}

/// `None` if the text is not a table.
fn read_table(
    name: &str,
    text: &str,
    wanted: &DataSpec,
    must_be_table: bool,
) -> Result<Option<Vec<Record>>> {
    // A file that may be prose is a table only if it has tabs, which is how Excel saves .txt.
    if !must_be_table && !first_line(text).contains('\t') {
        return Ok(None);
    }
    let max_cells = text.matches([',', ';', '\t', '|', '\n']).count();
    if !must_be_table && max_cells > MAX_VALUES {
        return Ok(None);
    }
    check_num_values(name, max_cells)?;
    let table = match CsvTable::find(text, wanted) {
        Some(table) if must_be_table || table.is_tab_separated() => table,
        _ => return Ok(None),
    };
    if table.header_line > 1 {
        tracing::info!(
            "{name} is read from its header on line {}",
            table.header_line
        );
    }
    match table.records() {
        Ok(records) => Ok(Some(records)),
        Err(cause) => bail!("bad-data", "{name} is not a valid table: {cause}"),
    }
}

/// `None` if the text is not JSON, and its extension does not say that it must be.
fn read_json(name: &str, text: &str, extension: &str) -> Result<Option<Vec<Record>>> {
    let must_be_json = matches!(extension, "json" | "jsonl" | "ndjson");
    let may_be_json = extension != "txt" && text.trim_start().starts_with(['{', '[']);
    if !must_be_json && !may_be_json {
        return Ok(None);
    }
    check_num_values(name, checkpoint::count_json_values(text.as_bytes()))?;
    match parse_json_records(text) {
        Ok(records) if must_be_json || !records.is_empty() => Ok(Some(records)),
        Err(cause) if must_be_json => {
            bail!(
                "bad-data",
                "{name} must hold JSON objects, one to a line or in a list: {cause}"
            )
        }
        _ => Ok(None),
    }
}

fn parse_json_records(text: &str) -> std::result::Result<Vec<Record>, String> {
    let to_record = |value, number| match value {
        Value::Object(fields) => Ok(Record {
            number,
            fields,
            is_table_row: false,
        }),
        _ => Err(format!("record {number} is not an object")),
    };
    let mut values = serde_json::Deserializer::from_str(text).into_iter();
    let mut records = Vec::new();
    let mut line = 1;
    let mut offset = 0;
    while let Some(value) = values.next() {
        line += text[offset..values.byte_offset()].matches('\n').count();
        offset = values.byte_offset();
        match value.map_err(|cause| cause.to_string())? {
            Value::Array(items) => {
                for (index, item) in items.into_iter().enumerate() {
                    records.push(to_record(item, index + 1)?);
                }
            }
            value => records.push(to_record(value, line)?),
        }
    }
    Ok(records)
}
