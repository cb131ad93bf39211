//! The three files that a comparison ends with.

use std::io::{self, BufRead, Read};
use std::path::Path;

use ops::Result;
use output::{Inputs, Kind, OutputFile};

use super::{Comparison, html};
use crate::report_keys;

const MAX_BYTES: u64 = 16 << 20;

pub struct Reports {
    json: OutputFile,
    markdown: OutputFile,
    html: OutputFile,
}

impl Reports {
    pub fn claim(folder: &Path, inputs: &Inputs) -> Result<Self> {
        let claim = |name, recognizes| {
            OutputFile::claim(
                &folder.join(name),
                Kind {
                    name: "the report of a comparison",
                    recognizes,
                },
                inputs,
            )
        };
        Ok(Self {
            json: claim("results.json", is_json)?,
            markdown: claim("report.md", is_markdown)?,
            html: claim("report.html", is_html)?,
        })
    }

    pub fn write(self, comparison: &Comparison) -> Result<()> {
        self.json
            .write(format!("{:#}\n", comparison.json()).as_bytes())?;
        self.markdown.write(comparison.markdown().as_bytes())?;
        self.html.write(html::page(comparison).as_bytes())
    }
}

fn text(file: &mut dyn BufRead) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.take(MAX_BYTES).read_to_end(&mut bytes)?;
    Ok(String::from_utf8(bytes).unwrap_or_default())
}

fn is_json(file: &mut dyn BufRead) -> io::Result<bool> {
    Ok(report_keys(file)?
        .iter()
        .take(4)
        .eq(["format_version", "model", "machine", "workloads"]))
}

/// A title, the table and the list of notes. With any prose, it has become the user's.
fn is_markdown(file: &mut dyn BufRead) -> io::Result<bool> {
    let text = text(file)?;
    let lines = Vec::from_iter(text.lines().filter(|line| !line.is_empty()));
    Ok(
        matches!(&lines[..], [title, header, rest @ ..] if title.starts_with("# ")
        && header.starts_with("| Recipe |")
        && rest.iter().all(|line| line.starts_with('|') || line.strip_prefix("- ").is_some_and(|note| is_note(note, &text)))
        && rest.iter().any(|line| line.starts_with("- Speed counts"))),
    )
}

/// One that says how the figures were found, or why a recipe failed.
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

fn is_html(file: &mut dyn BufRead) -> io::Result<bool> {
    let text = text(file)?;
    Ok(text.contains(": quantization compared</title>") && text.trim_end().ends_with("</html>"))
}
