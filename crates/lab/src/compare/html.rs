//! The report as a self-contained HTML page, with no scripts.

use super::Comparison;
use super::columns::{DECODE, KL_DIVERGENCE, PERPLEXITY, PREFILL, SIZE, TableColumn};
use super::plot::{self, DataPoint};

const STYLE: &str = include_str!("report.css");

fn escape(text: &str) -> String {
    text.replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
}

fn table_rows(comparison: &Comparison) -> String {
    let mut html = String::new();
    for (number, cells) in comparison.cells().iter().enumerate() {
        let is_header = number == 0;
        let tag = if is_header { "th" } else { "td" };
        html += "<tr>";
        for (column, cell) in cells.iter().enumerate() {
            html += &format!("<{tag}>");
            if column == 0 && !is_header {
                let color = plot::color_index(number);
                html += &format!(r#"<span class="badge c{color}">{number}</span>"#);
            }
            html += &format!("{}</{tag}>", escape(cell));
        }
        html += "</tr>\n";
    }
    html
}

fn scatter_plot(comparison: &Comparison, cost: &TableColumn, quality: &TableColumn) -> String {
    let mut points = Vec::new();
    for (index, row) in comparison.rows.iter().enumerate() {
        if let Some(x) = comparison.value(row, cost)
            && let Some(y) = comparison.value(row, quality)
        {
            let tooltip = format!(
                "{}: {} {}, {} {}",
                row.label(),
                quality.title,
                quality.format(Some(y)),
                cost.title,
                cost.format(Some(x))
            );
            points.push(DataPoint {
                x,
                y,
                number: index + 1,
                tooltip: escape(&tooltip),
            });
        }
    }
    let y_title = format!("{} (lower is better)", quality.title);
    plot::scatter(&points, cost.title, &y_title)
}

pub fn page(comparison: &Comparison) -> String {
    let table = table_rows(comparison);
    let mut plots = String::new();
    for quality in [PERPLEXITY, KL_DIVERGENCE] {
        for cost in [SIZE, PREFILL, DECODE] {
            plots += &scatter_plot(comparison, &cost, &quality);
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
