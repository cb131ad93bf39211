//! JavaScript and Python write half a surrogate pair into JSON when a text was cut through an
//! emoji. serde_json refuses that.

/// The length of `\ud83d`.
const ESCAPE_LEN: usize = 6;

/// Rewrites each unpaired surrogate's escape as U+FFFD's, in place.
pub fn replace_lone_surrogates(mut json: String) -> String {
    let mut position = 0;
    while let Some(offset) = json[position..].find('\\') {
        let start = position + offset;
        let end = start + ESCAPE_LEN;
        position = match code_unit(&json, start) {
            Some(0xd800..=0xdbff) if matches!(code_unit(&json, end), Some(0xdc00..=0xdfff)) => {
                end + ESCAPE_LEN
            }
            Some(0xd800..=0xdfff) => {
                json.replace_range(start..end, "\\ufffd");
                end
            }
            _ if json[start + 1..].starts_with('\\') => start + 2,
            _ => start + 1,
        };
    }
    json
}

/// Of the `\u` escape at `start`, if one is there.
fn code_unit(json: &str, start: usize) -> Option<u16> {
    let digits = json.get(start..start + ESCAPE_LEN)?.strip_prefix("\\u")?;
    u16::from_str_radix(digits, 16).ok()
}
