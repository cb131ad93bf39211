//! Parsers for flags' values.

use checkpoint::Config;

/// A number with an optional unit. As in vLLM, `k`, `m` and `g` are powers of 1,000 and their
/// capitals of 1,024.
pub fn size(text: &str) -> Result<u64, String> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let power = unit
        .chars()
        .next()
        .and_then(|first| "kmgt".find(first.to_ascii_lowercase()))
        .map_or(0, |at| at + 1);
    let base = match &unit[power.min(1)..] {
        "iB" | "i" => Some(1024.0),
        "" if unit.starts_with(char::is_uppercase) => Some(1024.0),
        "" | "B" | "b" => Some(1000.0f64),
        _ => None,
    };
    let size = base
        .zip(number.trim().parse::<f64>().ok())
        .map(|(base, number)| number * base.powi(power as i32));
    size.filter(|size| (1.0..1e18).contains(size) && (power > 0 || size.fract() == 0.0))
        .map(|size| size.round() as u64)
        .ok_or_else(|| {
            "expected a positive whole number, or one with a unit such as 32K or 11.3GiB".into()
        })
}

/// A size from 1 to `MOST`.
pub fn count<const MOST: u64>(text: &str) -> Result<usize, String> {
    size(text)
        .ok()
        .filter(|&count| count <= MOST)
        .map(|count| count as usize)
        .ok_or_else(|| format!("expected a whole number from 1 to {MOST}"))
}

/// 0 stands for `auto`.
pub fn length(text: &str) -> Result<usize, String> {
    if matches!(text, "auto" | "-1") {
        Ok(0)
    } else {
        count::<{ 1 << 24 }>(text).map_err(|expected| expected + ", or auto")
    }
}

pub fn share(text: &str) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|&share| share > 0.0 && share <= 1.0)
        .ok_or_else(|| "expected a number above 0 and at most 1".into())
}

pub fn gibibytes(text: &str) -> Result<u64, String> {
    let size = text
        .parse::<f64>()
        .ok()
        .filter(|size| (0.0..1e6).contains(size));
    size.map(|size| (size * f64::from(1 << 30)) as u64)
        .ok_or_else(|| "expected a number of GiB".into())
}

pub fn object(text: &str) -> Result<Config, String> {
    let value =
        serde_json::from_str(text).map_err(|cause| format!("expected a JSON object ({cause})"))?;
    Config::new("the command line", value).map_err(|_| "expected a JSON object".into())
}

/// The text of a file that a user wrote.
pub fn read_text(path: &str) -> Result<String, String> {
    use std::io::Read;
    const MOST: u64 = 4 << 20;
    let mut bytes = Vec::new();
    let read =
        std::fs::File::open(path).and_then(|file| file.take(MOST + 1).read_to_end(&mut bytes));
    if read.map_err(|cause| format!("cannot read {path}: {cause}"))? as u64 > MOST {
        return Err(format!("{path} is over the limit of {}", ops::Bytes(MOST)));
    }
    checkpoint::decode_text(path, bytes).map_err(|error| error.message)
}

/// A template, or the name of a file that holds one.
pub fn template(text: &str) -> Result<String, String> {
    if text.contains(['{', '\n']) && !std::path::Path::new(text).exists() {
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
        assert!(
            [
                "",
                "0",
                "-1",
                "1.5",
                "1x",
                "k",
                "1e3",
                "1é",
                "1Gé",
                "99999999T"
            ]
            .iter()
            .all(|text| size(text).is_err())
        );
    }
}
