//! The three report files of a comparison. Each is overwritten only if it is an earlier report that
//! nobody has edited.

use std::io::{self, BufRead, Read};
use std::path::Path;

use ops::Result;
use output::{Inputs, Kind, OutputFile};

use super::{Comparison, html};
use crate::report_keys;

const MAX_BYTES: u64 = 16 << 20;

pub struct ReportFiles {
    json: OutputFile,
    markdown: OutputFile,
    html: OutputFile,
}

impl ReportFiles {
    pub fn claim(folder: &Path, inputs: &Inputs) -> Result<Self> {
        let claim = |name, recognizes| {
            let kind = Kind {
                name: "the report of a comparison",
                recognizes,
            };
            OutputFile::claim(&folder.join(name), kind, inputs)
        };
        Ok(Self {
            json: claim("results.json", is_json_report)?,
            markdown: claim("report.md", is_markdown_report)?,
            html: claim("report.html", is_html_report)?,
        })
    }

    pub fn write(self, comparison: &Comparison) -> Result<()> {
        self.json
            .write(format!("{:#}\n", comparison.json()).as_bytes())?;
        self.markdown.write(comparison.markdown().as_bytes())?;
        self.html.write(html::page(comparison).as_bytes())
    }
}

fn read_text(file: &mut dyn BufRead) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.take(MAX_BYTES).read_to_end(&mut bytes)?;
    Ok(String::from_utf8(bytes).unwrap_or_default())
}

fn is_json_report(file: &mut dyn BufRead) -> io::Result<bool> {
    Ok(report_keys(file)?
        .iter()
        .take(4)
        .eq(["format_version", "model", "machine", "workloads"]))
}

/// A title, the table and the list of notes, with nothing else.
fn is_markdown_report(file: &mut dyn BufRead) -> io::Result<bool> {
    let text = read_text(file)?;
    let lines: Vec<_> = text.lines().filter(|line| !line.is_empty()).collect();
    let [title, header, rest @ ..] = &lines[..] else {
        return Ok(false);
    };
    let is_generated = |line: &&str| match line.strip_prefix("- ") {
        Some(note) => is_note(note, &text),
        None => line.starts_with('|'),
    };
    Ok(title.starts_with("# ")
        && header.starts_with("| Recipe |")
        && rest.iter().all(is_generated)
        && rest.iter().any(|line| line.starts_with("- Speed counts")))
}

/// Whether [`Comparison::notes`] could have written this: a note on the method, or a row's error.
fn is_note(text: &str, table: &str) -> bool {
    let starts = [
        "Accuracy is on ",
        "Perplexity is per ",
        "KL and top-1 ",
        "Size and bits ",
        "Speed counts ",
    ];
    let label = text.split_once(": ").map(|(label, _)| label);
    starts.iter().any(|start| text.starts_with(start))
        || label.is_some_and(|label| table.contains(&format!("\n| {label} |")))
}

fn is_html_report(file: &mut dyn BufRead) -> io::Result<bool> {
    let text = read_text(file)?;
    Ok(text.contains(": quantization compared</title>") && text.trim_end().ends_with("</html>"))
}
