//! CSV and TSV, as spreadsheets save them.

use serde_json::Map;

use super::{Record, Wanted};

const SEPARATORS: [u8; 4] = [b',', b';', b'\t', b'|'];
/// No text has it, so in a table of one column it lets each line be one cell.
const NO_SEPARATOR: u8 = 0;
/// The header is looked for among this many rows that are not blank.
const HEADER_ROWS: usize = 32;

#[derive(Clone, Copy)]
struct Dialect {
    separator: u8,
    has_quotes: bool,
}

struct Row {
    line: usize,
    cells: Vec<Cell>,
    /// A quote that opens a cell does not close it, so the cells are not those that were meant.
    is_misquoted: bool,
}

struct Cell {
    text: String,
    is_quoted: bool,
}

/// A table whose header has been found.
pub struct Table<'a> {
    /// From the header on.
    text: &'a str,
    /// The header's.
    line: usize,
    /// How many of the header's cells are not blank.
    headings: usize,
    dialect: Dialect,
    wanted: &'a Wanted,
}

impl Row {
    fn filled(&self) -> usize {
        self.cells
            .iter()
            .filter(|cell| !cell.text.trim().is_empty())
            .count()
    }

    fn known(&self, wanted: &Wanted) -> usize {
        self.cells
            .iter()
            .filter(|cell| column(&cell.text, wanted).is_some())
            .count()
    }
}

/// The column that a heading means, whatever its letter case, spaces and punctuation.
fn column(heading: &str, wanted: &Wanted) -> Option<&'static str> {
    fn letters(text: &str) -> impl Iterator<Item = char> {
        text.chars()
            .filter(|letter| letter.is_alphanumeric())
            .map(|letter| letter.to_ascii_lowercase())
    }
    wanted
        .columns
        .iter()
        .copied()
        .find(|name| letters(name).eq(letters(heading)))
}

/// Each row, and the byte at which it starts. `line` is the number of the text's first line.
fn rows(text: &str, mut line: usize, dialect: Dialect) -> impl Iterator<Item = (usize, Row)> {
    let mut builder = csv::ReaderBuilder::new();
    builder
        .has_headers(false)
        .flexible(true)
        .delimiter(dialect.separator)
        .quoting(dialect.has_quotes);
    let mut reader = builder.from_reader(text.as_bytes());
    let mut record = csv::StringRecord::new();
    let mut end = 0;
    std::iter::from_fn(move || {
        // The text is valid and in memory, and rows may have any length, so no read fails.
        reader
            .read_record(&mut record)
            .ok()
            .filter(|&has_read| has_read)?;
        let consumed = text.get(end..reader.position().byte() as usize)?;
        let mut raw = consumed.trim_start_matches(['\n', '\u{feff}']);
        let skipped = &consumed[..consumed.len() - raw.len()];
        let start = end + skipped.len();
        let mut row = Row {
            line: line + skipped.matches('\n').count(),
            cells: Vec::new(),
            is_misquoted: false,
        };
        end += consumed.len();
        line += consumed.matches('\n').count();
        // The library takes any quotes without complaint. Sound ones are those that it would write
        // itself.
        for cell in &record {
            let is_quoted = dialect.has_quotes && raw.starts_with('"');
            let written = if is_quoted {
                format!("\"{}\"", cell.replace('"', "\"\""))
            } else {
                cell.into()
            };
            match raw.strip_prefix(&written) {
                Some(rest) => raw = rest.get(1..).unwrap_or_default(),
                None => row.is_misquoted |= is_quoted,
            }
            row.cells.push(Cell {
                text: cell.into(),
                is_quoted,
            });
        }
        Some((start, row))
    })
}

/// Excel's way to state the separator: a first line such as `sep=;`.
fn stated_separator(text: &str) -> Option<(u8, &str)> {
    let (first, rest) = text.split_once('\n')?;
    let (word, value) = first.trim_matches('"').split_once('=')?;
    let separator = value.bytes().next().filter(u8::is_ascii)?;
    word.eq_ignore_ascii_case("sep")
        .then_some((separator, rest))
}

impl<'a> Table<'a> {
    /// Finds the first row that names the most wanted columns, under any separator.
    pub fn find(text: &'a str, wanted: &'a Wanted) -> Option<Self> {
        let (separators, text, line) = match stated_separator(text) {
            Some((separator, rest)) => (vec![separator], rest, 2),
            None => (SEPARATORS.into(), text, 1),
        };
        let headers = separators.into_iter().rev().filter_map(|separator| {
            let dialect = Dialect {
                separator,
                has_quotes: true,
            };
            let top = Vec::from_iter(
                rows(text, line, dialect)
                    .filter(|(_, row)| row.filled() > 0)
                    .take(HEADER_ROWS),
            );
            let most = top
                .iter()
                .map(|(_, row)| row.known(wanted))
                .max()
                .filter(|&most| most > 0)?;
            let mut at = top.iter().position(|(_, row)| row.known(wanted) == most)?;
            // The title may itself be a word such as "Prompt".
            let is_better = |next: &Row| next.known(wanted) > 0 && next.filled() > 1;
            if top[at].1.filled() == 1 && top.get(at + 1).is_some_and(|(_, next)| is_better(next)) {
                at += 1;
            }
            let (start, header) = &top[at];
            // What is as wide as the header is data, and no title.
            let is_title = |row: &Row| row.filled() == 1 || row.filled() < header.filled();
            let table = Self {
                text: &text[*start..],
                line: header.line,
                headings: header.filled(),
                dialect,
                wanted,
            };
            top[..at].iter().all(|(_, row)| is_title(row)).then_some((
                header.known(wanted),
                header.cells.len(),
                table,
            ))
        });
        let (_, width, mut table) = headers.max_by_key(|&(known, width, _)| (known, width))?;
        if width == 1 {
            table.dialect.separator = NO_SEPARATOR;
        }
        // Spreadsheets quote the cells of a TSV, and most programs do not. Only those leave quotes
        // that do not pair.
        if table.dialect.separator == b'\t'
            && rows(table.text, table.line, table.dialect).any(|(_, row)| row.is_misquoted)
        {
            table.dialect.has_quotes = false;
        }
        Some(table)
    }

    /// Whether tabs part several headings, as they do not in prose that is indented with them.
    pub fn has_tabs(&self) -> bool {
        self.dialect.separator == b'\t' && self.headings > 1
    }

    /// The line of the header.
    pub fn line(&self) -> usize {
        self.line
    }

    pub fn records(&self) -> Result<Vec<Record>, String> {
        let mut rows = rows(self.text, self.line, self.dialect).map(|(_, row)| row);
        let headings = Vec::from_iter(
            rows.next()
                .into_iter()
                .flat_map(|header| header.cells)
                .map(|cell| cell.text),
        );
        let mut columns: Vec<(usize, &str)> = Vec::new();
        for (at, heading) in headings.iter().enumerate() {
            let Some(name) = column(heading, self.wanted) else {
                continue;
            };
            if columns.iter().any(|&(_, known)| known == name) {
                return Err(format!(
                    "its header has two columns named {name}; rename one"
                ));
            }
            columns.push((at, name));
        }
        // A cell's own spaces count, unless the header shows that they only set the columns apart.
        let is_spaced =
            headings.len() > 1 && headings[1..].iter().all(|heading| heading.starts_with(' '));
        let mut records = Vec::new();
        for row in rows {
            let line = row.line;
            let is_blank = row.filled() == 0;
            let repeats_header =
                headings.len() > 1 && row.cells.iter().map(|cell| &cell.text).eq(&headings);
            if repeats_header || is_blank && !self.wanted.keeps_blank_rows {
                continue;
            }
            if row.is_misquoted {
                return Err(format!(
                    "line {line} has a quote that opens a cell and does not close it; put the \
                     cell in quotes, and double those within"
                ));
            }
            if is_spaced
                && row
                    .cells
                    .iter()
                    .any(|cell| cell.text.starts_with(' ') && cell.text.trim().starts_with('"'))
            {
                return Err(format!(
                    "line {line} has a space before a quote; remove the spaces after the \
                     separators"
                ));
            }
            let is_long = row
                .cells
                .iter()
                .skip(headings.len())
                .any(|cell| !cell.text.trim().is_empty());
            let is_short = !is_blank && columns.iter().any(|&(at, _)| at >= row.cells.len());
            if is_long || is_short {
                return Err(format!(
                    "line {line} has {} cells, and the header has {}; put quotes around a cell \
                     that holds {:?} or a line break",
                    row.cells.len(),
                    headings.len(),
                    char::from(self.dialect.separator)
                ));
            }
            let mut fields = Map::new();
            for &(at, name) in &columns {
                let text = match row.cells.get(at) {
                    Some(cell) if is_spaced && !cell.is_quoted => cell.text.trim(),
                    Some(cell) => &cell.text,
                    None => "",
                };
                fields.insert(name.into(), text.into());
            }
            records.push(Record {
                number: line,
                fields,
                is_row: true,
            });
        }
        Ok(records)
    }
}
