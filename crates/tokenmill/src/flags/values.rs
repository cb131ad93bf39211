//! Parsers for flag values.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use checkpoint::Config;
use ops::Bytes;

const MAX_FILE_BYTES: u64 = 4 << 20;

/// A number with an optional unit. As in vLLM, `k`, `m` and `g` are powers of 1,000 and their
/// capitals of 1,024.
pub fn size(text: &str) -> Result<u64, String> {
    parse_size(text).ok_or_else(|| {
        "expected a positive whole number, or one with a unit such as 32K or 11.3GiB".into()
    })
}

fn parse_size(text: &str) -> Option<u64> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let exponent = match unit.to_ascii_lowercase().chars().next() {
        Some('k') => 1,
        Some('m') => 2,
        Some('g') => 3,
        Some('t') => 4,
        _ => 0,
    };
    let has_prefix = exponent > 0;
    let suffix = if has_prefix { &unit[1..] } else { unit };
    let base: f64 = match suffix {
        "iB" | "i" => 1024.0,
        "" if unit.starts_with(char::is_uppercase) => 1024.0,
        "" | "B" | "b" => 1000.0,
        _ => return None,
    };
    let size = number.trim().parse::<f64>().ok()? * base.powi(exponent);
    let is_valid = (1.0..1e18).contains(&size) && (has_prefix || size.fract() == 0.0);
    is_valid.then_some(size.round() as u64)
}

/// A [`size`] from 1 to `MAX`.
pub fn count<const MAX: u64>(text: &str) -> Result<usize, String> {
    match parse_size(text) {
        Some(count) if count <= MAX => Ok(count as usize),
        _ => Err(format!("expected a whole number from 1 to {MAX}")),
    }
}

/// A number of tokens, or 0 for `auto`.
pub fn max_model_len(text: &str) -> Result<usize, String> {
    if matches!(text, "auto" | "-1") {
        Ok(0)
    } else {
        count::<{ 1 << 24 }>(text).map_err(|expected| expected + ", or auto")
    }
}

pub fn fraction(text: &str) -> Result<f64, String> {
    match text.parse() {
        Ok(fraction) if fraction > 0.0 && fraction <= 1.0 => Ok(fraction),
        _ => Err("expected a number above 0 and at most 1".into()),
    }
}

pub fn positive(text: &str) -> Result<f64, String> {
    match text.parse() {
        Ok(number) if (1e-3..=1e6).contains(&number) => Ok(number),
        _ => Err("expected a number from 0.001 to 1000000".into()),
    }
}

/// The value of `--random-range-ratio`.
pub fn range_ratio(text: &str) -> Result<f64, String> {
    match text.parse() {
        Ok(ratio) if (0.0..1.0).contains(&ratio) => Ok(ratio),
        _ => Err("expected a number from 0 to below 1".into()),
    }
}

/// A number of GiB, as bytes.
pub fn gibibytes(text: &str) -> Result<u64, String> {
    match text.parse::<f64>() {
        Ok(gib) if (0.0..1e6).contains(&gib) => Ok((gib * f64::from(1 << 30)) as u64),
        _ => Err("expected a number of GiB".into()),
    }
}

pub fn json_object(text: &str) -> Result<Config, String> {
    let value =
        serde_json::from_str(text).map_err(|cause| format!("expected a JSON object ({cause})"))?;
    Config::new("the command line", value).map_err(|_| "expected a JSON object".into())
}

/// Reads a small text file that a flag names.
pub fn read_text(path: &str) -> Result<String, String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|cause| format!("cannot read {path}: {cause}"))?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(format!(
            "{path} is over the limit of {}",
            Bytes(MAX_FILE_BYTES)
        ));
    }
    checkpoint::decode_text(path, bytes).map_err(|error| error.message)
}

/// A chat template, or the path of a file that holds one.
pub fn chat_template(text: &str) -> Result<String, String> {
    if text.contains(['{', '\n']) && !Path::new(text).exists() {
        Ok(text.into())
    } else {
        read_text(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_units() {
        let sizes = ["4096", "25.6k", "32K", "2GB", "1.5GiB", "512 MiB", "7B"]
            .map(|text| size(text).unwrap());
        assert_eq!(
            sizes,
            [4096, 25_600, 32_768, 2_000_000_000, 3 << 29, 512 << 20, 7]
        );
        let invalid = ["", "0", "-1", "1.5", "1x", "k", "1e3", "1é", "1Gé"];
        for text in invalid {
            assert!(size(text).is_err(), "{text}");
        }
        assert!(size("99999999T").is_err());
    }
}
