//! WikiText: the perplexity of whole articles.

use std::f64::consts::LN_2;
use std::path::Path;
use std::sync::LazyLock;

use ops::Result;
use regex::Regex;

use super::task::{Item, Kind, Metric, ratio};
use crate::data::{Data, Record, Wanted};

pub const KIND: Kind = Kind {
    name: "wikitext",
    hub: [
        "EleutherAI/wikitext_document_level",
        "wikitext-2-raw-v1",
        "test",
    ],
    // With a row for each line, a blank one is part of the text.
    wanted: Wanted {
        columns: &["page", "text"],
        takes_text: true,
        keeps_blank_rows: true,
    },
    items,
    metrics,
};

fn items(data: Data, path: &Path) -> Result<Vec<Item>> {
    let column = |records: &[Record], key| -> Result<Vec<String>> {
        records
            .iter()
            .map(|record| {
                record
                    .text(key)
                    .map(String::from)
                    .ok_or_else(|| record.refusal(path, "page or text"))
            })
            .collect()
    };
    let pages = match data {
        Data::Text(text) => articles(&text),
        Data::Records(records) if has_pages(&records) => column(&records, "page")?,
        Data::Records(records) => match column(&records, "text")? {
            // The original data set has a record for each line, and an empty one for each blank
            // line.
            lines
                if lines
                    .iter()
                    .any(|line| is_title(line) && !line.trim().contains('\n')) =>
            {
                let whole = |line: &String| {
                    if line.is_empty() {
                        " \n".into()
                    } else {
                        format!("{}\n", line.strip_suffix('\n').unwrap_or(line))
                    }
                };
                articles(&lines.iter().map(whole).collect::<String>())
            }
            pages => pages,
        },
    };
    let document = |page: String| {
        // The harness counts the pieces between runs of space, empty ones at the ends included.
        let ends = usize::from(page.starts_with(char::is_whitespace))
            + usize::from(page.ends_with(char::is_whitespace));
        Item::Document {
            words: page.split_whitespace().count() + ends,
            bytes: page.len(),
            text: detokenize(page),
        }
    };
    Ok(pages
        .into_iter()
        .filter(|page| !page.trim().is_empty())
        .map(document)
        .collect())
}

/// A table may have the numbers of pages under that name, beside their text.
fn has_pages(records: &[Record]) -> bool {
    let first = records.iter().find(|record| {
        record
            .text("page")
            .is_none_or(|page| !page.trim().is_empty())
    });
    let first = first.or(records.first());
    first.is_some_and(|first| {
        first.text("page").is_some() && first.count("page").and(first.text("text")).is_none()
    })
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

/// Takes out the spaces that WikiText's own tokenization put in. The harness makes the same changes
/// in the same order.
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
    text = ["-", ",", "."].iter().fold(text, |text, mark| {
        text.replace(&format!(" @{mark}@ "), mark)
    });
    text = ":;.!?,".chars().fold(text, |text, mark| {
        text.replace(&format!(" {mark} "), &format!("{mark} "))
    });
    text = ENCLOSED.iter().fold(text, |text, pair| {
        pair.replace_all(&text, "${1}${2}${3}").into_owned()
    });
    text = [4, 3, 2].iter().fold(text, |text, &depth| {
        text.replace(&vec!["="; depth].join(" "), &"=".repeat(depth))
    });
    let rest = [
        (" ° ", "°"),
        (" \n", "\n"),
        ("\n ", "\n"),
        (" N ", " 1 "),
        (" 's", "'s"),
    ];
    rest.iter()
        .fold(text, |text, (spaced, plain)| text.replace(spaced, plain))
}

fn metrics(items: &[Item], logprobs: &[Vec<f64>]) -> Vec<Metric> {
    let [by_word, by_byte] = [0, 1].map(|unit| {
        let pairs = items
            .iter()
            .zip(logprobs)
            .filter_map(|(item, logprobs)| match *item {
                Item::Document { words, bytes, .. } => {
                    Some((-logprobs[0], [words, bytes][unit] as f64))
                }
                Item::Choice { .. } => None,
            });
        ratio(&pairs.collect::<Vec<_>>())
    });
    let perplexity = |name, (loss, stderr): (f64, Option<f64>)| Metric {
        name,
        value: loss.exp(),
        stderr: stderr.map(|stderr| stderr * loss.exp()),
    };
    let bits = Metric {
        name: "bits_per_byte",
        value: by_byte.0 / LN_2,
        stderr: by_byte.1.map(|stderr| stderr / LN_2),
    };
    vec![
        perplexity("word_perplexity", by_word),
        perplexity("byte_perplexity", by_byte),
        bits,
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn articles_begin_at_top_level_titles_and_lose_their_extra_spaces() {
        let text = " \n = Mills = \n A 3 @.@ 5 m wheel ( \" big \" ) , Ann 's . \n = = Uses = = \
                    \n = Dams = \n Two \n";
        let items = items(Data::Text(text.into()), Path::new("")).unwrap();
        let [Item::Document { text, words, .. }, _] = &items[..] else {
            panic!("{items:?}")
        };
        assert_eq!(
            (text.as_str(), *words),
            (
                " = Mills =\nA 3.5 m wheel (\"big\"), Ann's.\n== Uses == ",
                25
            )
        );
    }
}
