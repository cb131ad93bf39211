//! WikiText (Merity et al., 2016): the perplexity of whole articles.

use std::f64::consts::LN_2;
use std::path::Path;
use std::sync::LazyLock;

use ops::Result;
use regex::Regex;

use super::metric::{Metric, RatioOfSums};
use super::task::{HubDataset, Item, TaskSpec};
use crate::data::{Data, DataSpec, Record};

pub const SPEC: TaskSpec = TaskSpec {
    name: "wikitext",
    dataset: HubDataset {
        repo: "EleutherAI/wikitext_document_level",
        config: "wikitext-2-raw-v1",
        split: "test",
    },
    // In a table with a row for each line, a blank row is part of the text.
    wanted: DataSpec {
        columns: &["page", "text"],
        takes_text: true,
        keeps_blank_rows: true,
    },
    parse_items,
    metrics,
};

fn parse_items(data: Data, path: &Path) -> Result<Vec<Item>> {
    let pages = match data {
        Data::Text(text) => articles(&text),
        Data::Records(records) if has_pages(&records) => column(&records, "page", path)?,
        Data::Records(records) => {
            let texts = column(&records, "text", path)?;
            // The original dataset has a record for each line, not for each article.
            let is_title_line = |text: &String| is_title(text) && !text.trim().contains('\n');
            if texts.iter().any(is_title_line) {
                articles(&join_lines(&texts))
            } else {
                texts
            }
        }
    };
    let pages = pages.into_iter().filter(|page| !page.trim().is_empty());
    Ok(pages.map(document).collect())
}

fn column(records: &[Record], key: &str, path: &Path) -> Result<Vec<String>> {
    let mut texts = Vec::new();
    for record in records {
        let text = record
            .text(key)
            .ok_or_else(|| record.missing_fields_error(path, "page or text"))?;
        texts.push(text.into());
    }
    Ok(texts)
}

fn join_lines(lines: &[String]) -> String {
    let mut text = String::new();
    for line in lines {
        // In the raw text, a blank line holds one space.
        text += if line.is_empty() { " " } else { line };
        if !line.ends_with('\n') {
            text.push('\n');
        }
    }
    text
}

fn document(page: String) -> Item {
    // The harness splits on `\s+`, which also counts an empty word at each end that has space.
    let mut words = page.split_whitespace().count();
    if page.starts_with(char::is_whitespace) {
        words += 1;
    }
    if page.ends_with(char::is_whitespace) {
        words += 1;
    }
    Item::Document {
        words,
        bytes: page.len(),
        text: detokenize(page),
    }
}

/// Whether the `page` column holds articles. It may instead hold page numbers, beside `text`.
fn has_pages(records: &[Record]) -> bool {
    let is_blank = |record: &Record| {
        record
            .text("page")
            .is_some_and(|page| page.trim().is_empty())
    };
    let Some(first) = records
        .iter()
        .find(|record| !is_blank(record))
        .or(records.first())
    else {
        return false;
    };
    let is_page_number = first.integer("page").is_some() && first.text("text").is_some();
    first.text("page").is_some() && !is_page_number
}

fn is_title(line: &str) -> bool {
    let line = line.trim();
    line.starts_with("= ")
        && line.ends_with(" =")
        && !line.starts_with("= =")
        && !line.ends_with("= =")
}

fn articles(text: &str) -> Vec<String> {
    let lines: Vec<&str> = text.split('\n').collect();
    lines
        .chunk_by(|_, next| !is_title(next))
        .map(|lines| lines.join("\n"))
        .collect()
}

/// Removes the spaces that WikiText's tokenization added. lm-evaluation-harness makes the same
/// changes in the same order.
fn detokenize(page: String) -> String {
    static ENCLOSED: LazyLock<Vec<Regex>> = LazyLock::new(|| {
        let pairs = [
            [r"\(", r"\)"],
            [r"\[", r"\]"],
            [r"\{", r"\}"],
            ["\""; 2],
            ["'"; 2],
        ];
        let compile = |[open, close]: [&str; 2]| {
            Regex::new(&format!(r"({open})\s*([^{close}]*?)\s*({close})"))
        };
        pairs
            .into_iter()
            .map(|pair| compile(pair).expect("the patterns are fixed"))
            .collect()
    });
    let mut text = page.replace("s '", "s'");
    for mark in ["-", ",", "."] {
        text = text.replace(&format!(" @{mark}@ "), mark);
    }
    for mark in ":;.!?,".chars() {
        text = text.replace(&format!(" {mark} "), &format!("{mark} "));
    }
    for pattern in ENCLOSED.iter() {
        text = pattern.replace_all(&text, "${1}${2}${3}").into_owned();
    }
    for (from, to) in [
        ("= = = =", "===="),
        ("= = =", "==="),
        ("= =", "=="),
        (" ° ", "°"),
        (" \n", "\n"),
        ("\n ", "\n"),
        (" N ", " 1 "),
        (" 's", "'s"),
    ] {
        text = text.replace(from, to);
    }
    text
}

fn metrics(items: &[Item], logprobs: &[Vec<f64>]) -> Vec<Metric> {
    let mut loss_per_word = RatioOfSums::new(items.len());
    let mut loss_per_byte = RatioOfSums::new(items.len());
    for (index, item) in items.iter().enumerate() {
        if let Item::Document { words, bytes, .. } = *item {
            let loss = -logprobs[index][0];
            loss_per_word.add(index, loss, words as f64);
            loss_per_byte.add(index, loss, bytes as f64);
        }
    }
    vec![
        to_perplexity(loss_per_word.metric("word_perplexity")),
        to_perplexity(loss_per_byte.metric("byte_perplexity")),
        to_bits(loss_per_byte.metric("bits_per_byte")),
    ]
}

fn to_perplexity(loss: Metric) -> Metric {
    let value = loss.value.exp();
    Metric {
        value,
        stderr: loss.stderr.map(|stderr| stderr * value),
        ..loss
    }
}

fn to_bits(nats: Metric) -> Metric {
    Metric {
        value: nats.value / LN_2,
        stderr: nats.stderr.map(|stderr| stderr / LN_2),
        ..nats
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn articles_begin_at_top_level_titles_and_lose_their_extra_spaces() {
        let text = " \n = Mills = \n A 3 @.@ 5 m wheel ( \" big \" ) , Ann 's . \n = = Uses = = \
                    \n = Dams = \n Two \n";
        let items = parse_items(Data::Text(text.into()), Path::new("")).unwrap();
        let [Item::Document { text, words, .. }, _] = &items[..] else {
            panic!("{items:?}")
        };
        assert_eq!(
            text,
            " = Mills =\nA 3.5 m wheel (\"big\"), Ann's.\n== Uses == "
        );
        assert_eq!(*words, 25);
    }
}
