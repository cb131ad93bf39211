//! The report as one page that needs no script and no other file.

use super::plot::{self, Point};
use super::table::{Comparison, DECODE, DIVERGENCE, PERPLEXITY, PREFILL, SIZE};

const STYLE: &str = include_str!("report.css");

pub fn escape(text: &str) -> String {
    text.replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
}

pub fn page(comparison: &Comparison) -> String {
    let rows = &comparison.rows;
    let mut table = String::new();
    let mut plots = String::new();
    for (index, cells) in comparison.cells().iter().enumerate() {
        let (tag, badge) = match index {
            0 => ("th", String::new()),
            _ => (
                "td",
                format!(
                    r#"<span class="badge c{}">{index}</span>"#,
                    plot::colour(index)
                ),
            ),
        };
        let figures: String = cells[1..]
            .iter()
            .map(|cell| format!("<{tag}>{}</{tag}>", escape(cell)))
            .collect();
        table += &format!(
            "<tr><{tag}>{badge}{}</{tag}>{figures}</tr>\n",
            escape(&cells[0])
        );
    }
    for quality in [PERPLEXITY, DIVERGENCE] {
        for cost in [SIZE, PREFILL, DECODE] {
            let points = rows.iter().zip(1..).filter_map(|(row, number)| {
                let x = (cost.value)(row, &rows[0]);
                let y = (quality.value)(row, &rows[0]);
                let title = format!(
                    "{}: {} {}, {} {}",
                    row.label(),
                    quality.title,
                    quality.show(y),
                    cost.title,
                    cost.show(x)
                );
                Some(Point {
                    x: x?,
                    y: y?,
                    number,
                    title: escape(&title),
                })
            });
            plots += &plot::scatter(
                &points.collect::<Vec<_>>(),
                cost.title,
                &format!("{} (lower is better)", quality.title),
            );
        }
    }
    let model = escape(&comparison.model);
    let notes = comparison.notes();
    let notes: String = notes
        .iter()
        .map(|note| format!("<li>{}</li>\n", escape(note)))
        .collect();
    format!(
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{model}: quantization compared</title>
<style>{STYLE}</style>
<h1>Quantization compared</h1>
<p class="model">{model}</p>
<div class="scroll"><table>
{table}</table></div>
<h2>Quality against size and speed</h2>
<div class="plots">
{plots}</div>
<h2>Method</h2>
<ul>
{notes}</ul>
</html>
"#
    )
}
