//! CSV and TSV as spreadsheets save them: with any delimiter, and title rows above the header.

use serde_json::Map;

use super::{DataSpec, Record};

const DELIMITERS: [u8; 4] = [b',', b';', b'\t', b'|'];
/// NUL occurs in no text, so with this delimiter each row is one cell.
const NO_DELIMITER: u8 = 0;
/// The header must be within this many non-blank rows.
const MAX_HEADER_ROW: usize = 32;

#[derive(Clone, Copy)]
struct Dialect {
    delimiter: u8,
    has_quotes: bool,
}

struct CsvRow {
    /// The byte offset in the text.
    start: usize,
    line: usize,
    cells: Vec<CsvCell>,
    /// A cell opens a quote and does not close it, so the cells are split wrongly.
    is_misquoted: bool,
}

struct CsvCell {
    text: String,
    is_quoted: bool,
}

/// A wanted column that the header has.
struct NamedColumn {
    index: usize,
    name: &'static str,
}

/// A table whose header has been found.
pub struct CsvTable<'a> {
    /// Starts at the header.
    text: &'a str,
    pub header_line: usize,
    header: CsvRow,
    dialect: Dialect,
    wanted: &'a DataSpec,
}

impl CsvCell {
    fn is_blank(&self) -> bool {
        self.text.trim().is_empty()
    }
}

impl CsvRow {
    fn texts(&self) -> impl Iterator<Item = &str> {
        self.cells.iter().map(|cell| cell.text.as_str())
    }

    fn num_filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.is_blank()).count()
    }

    /// How many cells name a wanted column.
    fn num_wanted(&self, wanted: &DataSpec) -> usize {
        self.texts()
            .filter(|text| column_name(text, wanted).is_some())
            .count()
    }

    /// The `csv` crate accepts any quoting, so each cell is written back and compared with `raw`,
    /// the row's text.
    fn push_cells(&mut self, record: &csv::StringRecord, mut raw: &str, dialect: Dialect) {
        for text in record {
            let is_quoted = dialect.has_quotes && raw.starts_with('"');
            let written = if is_quoted {
                format!("\"{}\"", text.replace('"', "\"\""))
            } else {
                text.into()
            };
            match raw.strip_prefix(&written) {
                // Skip the delimiter too.
                Some(rest) => raw = rest.get(1..).unwrap_or_default(),
                None => self.is_misquoted |= is_quoted,
            }
            self.cells.push(CsvCell {
                text: text.into(),
                is_quoted,
            });
        }
    }
}

/// The wanted column that a heading names, ignoring case, spaces and punctuation.
fn column_name(heading: &str, wanted: &DataSpec) -> Option<&'static str> {
    fn normalized(text: &str) -> impl Iterator<Item = char> {
        text.chars()
            .filter(|c| c.is_alphanumeric())
            .map(|c| c.to_ascii_lowercase())
    }
    let mut names = wanted.columns.iter().copied();
    names.find(|name| normalized(name).eq(normalized(heading)))
}

/// `line` is the number of the text's first line.
fn rows(text: &str, mut line: usize, dialect: Dialect) -> impl Iterator<Item = CsvRow> {
    let mut reader = csv::ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(dialect.delimiter)
        .quoting(dialect.has_quotes)
        .from_reader(text.as_bytes());
    let mut record = csv::StringRecord::new();
    let mut offset = 0;
    std::iter::from_fn(move || {
        // The text is valid and in memory, and rows may have any length, so no read fails.
        if !reader.read_record(&mut record).ok()? {
            return None;
        }
        let consumed = text.get(offset..reader.position().byte() as usize)?;
        let raw = consumed.trim_start_matches('\n');
        let empty_lines = consumed.len() - raw.len();
        let mut row = CsvRow {
            start: offset + empty_lines,
            line: line + empty_lines,
            cells: Vec::new(),
            is_misquoted: false,
        };
        row.push_cells(&record, raw, dialect);
        offset += consumed.len();
        line += consumed.matches('\n').count();
        Some(row)
    })
}

/// The delimiter that a first line such as Excel's `sep=;` declares, and the text after it.
fn declared_delimiter(text: &str) -> Option<(u8, &str)> {
    let (first_line, rest) = text.split_once('\n')?;
    let (key, value) = first_line.trim_matches('"').split_once('=')?;
    let delimiter = value.bytes().next().filter(u8::is_ascii)?;
    key.eq_ignore_ascii_case("sep").then_some((delimiter, rest))
}

/// The first row that names the most wanted columns, provided that only titles are above it.
fn find_header(rows: impl Iterator<Item = CsvRow>, wanted: &DataSpec) -> Option<CsvRow> {
    let mut rows: Vec<_> = rows
        .filter(|row| row.num_filled() > 0)
        .take(MAX_HEADER_ROW)
        .collect();
    let max_wanted = rows.iter().map(|row| row.num_wanted(wanted)).max()?;
    if max_wanted == 0 {
        return None;
    }
    let mut index = rows
        .iter()
        .position(|row| row.num_wanted(wanted) == max_wanted)?;
    // A title may itself be a column's name, such as "Prompt".
    if rows[index].num_filled() == 1
        && let Some(next) = rows.get(index + 1)
        && next.num_wanted(wanted) > 0
        && next.num_filled() > 1
    {
        index += 1;
    }
    let header = rows.remove(index);
    // A row that is as wide as the header is data.
    let is_title = |row: &CsvRow| row.num_filled() == 1 || row.num_filled() < header.num_filled();
    let has_only_titles_above = rows[..index].iter().all(is_title);
    has_only_titles_above.then_some(header)
}

impl<'a> CsvTable<'a> {
    /// Tries each delimiter, and takes the one whose header names the most wanted columns.
    pub fn find(text: &'a str, wanted: &'a DataSpec) -> Option<Self> {
        let mut table = match declared_delimiter(text) {
            Some((delimiter, rest)) => Self::with_delimiter(rest, 2, delimiter, wanted)?,
            // Reversed, because `max_by_key` gives a tie to the last.
            None => DELIMITERS
                .into_iter()
                .rev()
                .filter_map(|delimiter| Self::with_delimiter(text, 1, delimiter, wanted))
                .max_by_key(|table| (table.header.num_wanted(wanted), table.header.cells.len()))?,
        };
        if table.header.cells.len() == 1 {
            table.dialect.delimiter = NO_DELIMITER;
        }
        // Spreadsheets quote the cells of a TSV, and most programs do not. An unpaired quote shows
        // that quotes are plain text in this file.
        if table.dialect.delimiter == b'\t' && table.rows().any(|row| row.is_misquoted) {
            table.dialect.has_quotes = false;
        }
        Some(table)
    }

    fn with_delimiter(
        text: &'a str,
        first_line: usize,
        delimiter: u8,
        wanted: &'a DataSpec,
    ) -> Option<Self> {
        let dialect = Dialect {
            delimiter,
            has_quotes: true,
        };
        let header = find_header(rows(text, first_line, dialect), wanted)?;
        Some(Self {
            text: &text[header.start..],
            header_line: header.line,
            header,
            dialect,
            wanted,
        })
    }

    /// Starts with the header.
    fn rows(&self) -> impl Iterator<Item = CsvRow> {
        rows(self.text, self.header_line, self.dialect)
    }

    /// Whether tabs separate several headings. Prose that is indented with tabs has only one.
    pub fn is_tab_separated(&self) -> bool {
        self.dialect.delimiter == b'\t' && self.header.num_filled() > 1
    }

    pub fn records(&self) -> Result<Vec<Record>, String> {
        let mut rows = self.rows();
        // Parsed again, since the dialect may have changed after the header was found.
        let Some(header) = rows.next() else {
            return Ok(Vec::new());
        };
        let layout = CsvLayout::new(&header, self.wanted, self.dialect)?;
        let mut records = Vec::new();
        for row in rows {
            let repeats_header = header.cells.len() > 1 && row.texts().eq(header.texts());
            let is_skipped_blank = row.num_filled() == 0 && !self.wanted.keeps_blank_rows;
            if !repeats_header && !is_skipped_blank {
                layout.check(&row)?;
                records.push(layout.record(&row));
            }
        }
        Ok(records)
    }
}

/// What the header says about the rows below it.
struct CsvLayout {
    columns: Vec<NamedColumn>,
    width: usize,
    /// A space follows each delimiter, so the spaces around a cell are not part of it.
    is_padded: bool,
    delimiter: char,
}

impl CsvLayout {
    fn new(header: &CsvRow, wanted: &DataSpec, dialect: Dialect) -> Result<Self, String> {
        let mut columns: Vec<NamedColumn> = Vec::new();
        for (index, heading) in header.texts().enumerate() {
            let Some(name) = column_name(heading, wanted) else {
                continue;
            };
            if columns.iter().any(|column| column.name == name) {
                return Err(format!(
                    "its header has two columns named {name}; rename one"
                ));
            }
            columns.push(NamedColumn { index, name });
        }
        let width = header.cells.len();
        let is_padded = width > 1 && header.texts().skip(1).all(|text| text.starts_with(' '));
        Ok(Self {
            columns,
            width,
            is_padded,
            delimiter: dialect.delimiter.into(),
        })
    }

    fn check(&self, row: &CsvRow) -> Result<(), String> {
        let line = row.line;
        if row.is_misquoted {
            return Err(format!(
                "line {line} has a quote that opens a cell and does not close it; put the cell in \
                 quotes, and double those within"
            ));
        }
        let is_padded_quote = |text: &str| text.starts_with(' ') && text.trim().starts_with('"');
        if self.is_padded && row.texts().any(is_padded_quote) {
            return Err(format!(
                "line {line} has a space before a quote; remove the spaces after the separators"
            ));
        }
        let num_cells = row.cells.len();
        let is_long = row
            .cells
            .iter()
            .skip(self.width)
            .any(|cell| !cell.is_blank());
        let is_short =
            row.num_filled() > 0 && self.columns.iter().any(|column| column.index >= num_cells);
        if is_long || is_short {
            return Err(format!(
                "line {line} has {num_cells} cells, and the header has {}; put quotes around a \
                 cell that holds {:?} or a line break",
                self.width, self.delimiter
            ));
        }
        Ok(())
    }

    fn record(&self, row: &CsvRow) -> Record {
        let mut fields = Map::new();
        for column in &self.columns {
            let text = match row.cells.get(column.index) {
                Some(cell) if self.is_padded && !cell.is_quoted => cell.text.trim(),
                Some(cell) => &cell.text,
                None => "",
            };
            fields.insert(column.name.into(), text.into());
        }
        Record {
            number: row.line,
            fields,
            is_table_row: true,
        }
    }
}
