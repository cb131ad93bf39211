//! The methods of Python's strings that MiniJinja lacks, or has with fewer arguments.

use minijinja::value::{Tuple, Value};
use minijinja::{Error, State};

use super::arguments::{self, Argument, bind};
use super::{BYTES_PER_FUEL, ensure_fuel, failure, format, repr};

/// `None` leaves the method to MiniJinja.
pub fn call(state: &State, text: &str, name: &str, args: &[Value]) -> Result<Option<Value>, Error> {
    let is_all = |test: fn(char) -> bool| !text.is_empty() && text.chars().all(test);
    Ok(Some(match name {
        "strip" | "lstrip" | "rstrip" => strip(text, name, args)?.into(),
        "split" => list(state, split(text, false, args)?)?.into(),
        "rsplit" => list(state, split(text, true, args)?)?
            .into_iter()
            .rev()
            .collect(),
        "splitlines" => {
            let [keeps_ends] = bind(args, ["keepends"])?;
            list(state, lines(text, keeps_ends.is_true()))?.into()
        }
        "partition" | "rpartition" => partition(text, name == "rpartition", args)?,
        "removeprefix" => {
            let [prefix] = bind(args, ["prefix"])?;
            text.strip_prefix(prefix.text()?).unwrap_or(text).into()
        }
        "removesuffix" => {
            let [suffix] = bind(args, ["suffix"])?;
            text.strip_suffix(suffix.text()?).unwrap_or(text).into()
        }
        "find" | "rfind" | "index" | "rindex" | "count" | "startswith" | "endswith" => {
            search(text, name, args)?
        }
        "center" | "ljust" | "rjust" | "zfill" => pad(state, text, name, args)?.into(),
        "expandtabs" => expand_tabs(state, text, args)?.into(),
        "format" => {
            let (positional, named) = format::split_arguments(args)?;
            format::braces(state, text, positional, &named)?.into()
        }
        "format_map" => {
            let [named] = bind(args, ["mapping"])?;
            format::braces(state, text, &[], named.required()?)?.into()
        }
        "title" => title(text).into(),
        "swapcase" => swap_case(text).into(),
        "casefold" => text.to_uppercase().to_lowercase().into(),
        "encode" => Value::from_bytes(text.into()),
        "istitle" => (text.chars().any(is_cased) && title(text) == text).into(),
        "isspace" => is_all(is_space).into(),
        "isdigit" | "isdecimal" => is_all(|character| character.is_ascii_digit()).into(),
        "isprintable" => text.chars().all(repr::is_printable).into(),
        "isidentifier" => (is_all(is_word) && !text.starts_with(char::is_numeric)).into(),
        _ => return Ok(None),
    }))
}

/// Python counts the four ASCII separators too.
fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\x1c'..='\x1f').contains(&character)
}

pub fn is_word(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

fn is_cased(character: char) -> bool {
    character.is_lowercase() || character.is_uppercase()
}

/// Checks the fuel as it grows, since a piece takes more memory than its text.
fn list<'a>(state: &State, pieces: impl Iterator<Item = &'a str>) -> Result<Vec<Value>, Error> {
    let mut items = Vec::new();
    for piece in pieces {
        ensure_fuel(state, items.len() * BYTES_PER_FUEL)?;
        items.push(Value::from(piece));
    }
    Ok(items)
}

pub fn strip<'a>(text: &'a str, name: &str, args: &[Value]) -> Result<&'a str, Error> {
    let [chars] = bind(args, ["chars"])?;
    let chars = chars.optional_text()?;
    let is_stripped = |character| chars.map_or(is_space(character), |set| set.contains(character));
    Ok(match name {
        "lstrip" => text.trim_start_matches(is_stripped),
        "rstrip" => text.trim_end_matches(is_stripped),
        _ => text.trim_matches(is_stripped),
    })
}

/// With `from_end`, the last piece comes first.
fn split<'a>(
    text: &'a str,
    from_end: bool,
    args: &[Value],
) -> Result<impl Iterator<Item = &'a str> + use<'a>, Error> {
    let [separator, limit] = bind(args, ["sep", "maxsplit"])?;
    let separator = separator.optional_text()?.map(String::from);
    if separator.as_deref() == Some("") {
        return Err(failure("empty separator"));
    }
    let mut cuts_left = limit
        .integer()?
        .and_then(|limit| usize::try_from(limit).ok());
    let mut rest = Some(text);
    Ok(std::iter::from_fn(move || {
        let mut text = rest.take()?;
        if separator.is_none() {
            text = if from_end {
                text.trim_end_matches(is_space)
            } else {
                text.trim_start_matches(is_space)
            };
            if text.is_empty() {
                return None;
            }
        }
        let swap = |(before, after)| (after, before);
        let cut = match (separator.as_deref(), from_end) {
            _ if cuts_left == Some(0) => None,
            (Some(separator), false) => text.split_once(separator),
            (Some(separator), true) => text.rsplit_once(separator).map(swap),
            (None, false) => text.split_once(is_space),
            (None, true) => text.rsplit_once(is_space).map(swap),
        };
        cuts_left = cuts_left.map(|count| count.saturating_sub(1));
        rest = cut.map(|(_, rest)| rest);
        Some(cut.map_or(text, |(piece, _)| piece))
    }))
}

pub fn lines(mut text: &str, keeps_ends: bool) -> impl Iterator<Item = &str> {
    let is_break = |character| matches!(character, '\n'..='\r' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}');
    std::iter::from_fn(move || {
        if text.is_empty() {
            return None;
        }
        let (line, rest) = text.split_at(text.find(is_break).unwrap_or(text.len()));
        let break_len = match rest.chars().next() {
            _ if rest.starts_with("\r\n") => 2,
            character => character.map_or(0, char::len_utf8),
        };
        let (whole_line, rest) = text.split_at(line.len() + break_len);
        text = rest;
        Some(if keeps_ends { whole_line } else { line })
    })
}

fn partition(text: &str, from_end: bool, args: &[Value]) -> Result<Value, Error> {
    let [separator] = bind(args, ["sep"])?;
    let separator = separator.text()?;
    let found = |(before, after)| [before, separator, after];
    let pieces = if from_end {
        text.rsplit_once(separator).map_or(["", "", text], found)
    } else {
        text.split_once(separator).map_or([text, "", ""], found)
    };
    Ok(Tuple::from(pieces.map(Value::from)).into())
}

/// The methods that look for something in `text[start:end]`.
fn search(text: &str, name: &str, args: &[Value]) -> Result<Value, Error> {
    let [wanted, start, end] = bind(args, ["sub", "start", "end"])?;
    let window = window(text, &start, &end)?;
    if name.ends_with("with") {
        let affixes = match wanted.required()? {
            one if one.as_str().is_some() => vec![one.clone()],
            several => several.try_iter()?.collect(),
        };
        for affix in &affixes {
            let affix = arguments::text(affix)?;
            let has_affix = |(_, text): (usize, &str)| match name {
                "startswith" => text.starts_with(affix),
                _ => text.ends_with(affix),
            };
            if window.is_some_and(has_affix) {
                return Ok(true.into());
            }
        }
        return Ok(false.into());
    }
    let wanted = wanted.text()?;
    if name == "count" {
        return Ok(window
            .map_or(0, |(_, text)| text.matches(wanted).count())
            .into());
    }
    let index = window.and_then(|(start, text)| {
        let offset = if name.starts_with('r') {
            text.rfind(wanted)
        } else {
            text.find(wanted)
        };
        Some(start + text[..offset?].chars().count())
    });
    match index {
        Some(index) => Ok(index.into()),
        None if name.ends_with("find") => Ok((-1).into()),
        None => Err(failure("substring not found")),
    }
}

/// `text[start:end]`, after the index of its first character. `None` if it starts beyond its end.
fn window<'a>(
    text: &'a str,
    start: &Argument,
    end: &Argument,
) -> Result<Option<(usize, &'a str)>, Error> {
    let index = |index: i64| {
        let from_end = |_| {
            text.chars()
                .count()
                .saturating_sub(index.unsigned_abs() as usize)
        };
        usize::try_from(index).unwrap_or_else(from_end)
    };
    let offset = |index| {
        let offsets = text.char_indices().map(|(offset, _)| offset);
        offsets.chain([text.len()]).nth(index)
    };
    let start = start.integer()?.map_or(0, index);
    let end = end.integer()?.map(index).and_then(offset);
    let window = offset(start).and_then(|start| text.get(start..end.unwrap_or(text.len())));
    Ok(window.map(|window| (start, window)))
}

pub fn pad(state: &State, text: &str, name: &str, args: &[Value]) -> Result<String, Error> {
    let [width, fill] = bind(args, ["width", "fillchar"])?;
    // Only the filter `center` may leave it out.
    let width = width.size_or(80)?;
    let fill = fill.optional_text()?.unwrap_or(" ");
    let missing = width.saturating_sub(text.chars().count());
    ensure_fuel(state, missing.saturating_mul(fill.len().max(1)))?;
    let left = match name {
        "zfill" => {
            let (sign, digits) = text.split_at(text.starts_with(['+', '-']).into());
            return Ok([sign, &"0".repeat(missing), digits].concat());
        }
        "ljust" => 0,
        "rjust" => missing,
        _ => missing / 2 + (missing & width & 1),
    };
    Ok([&fill.repeat(left), text, &fill.repeat(missing - left)].concat())
}

fn expand_tabs(state: &State, text: &str, args: &[Value]) -> Result<String, Error> {
    let [size] = bind(args, ["tabsize"])?;
    let size = size.size_or(8)?;
    ensure_fuel(state, size.saturating_mul(text.matches('\t').count()))?;
    let mut out = String::new();
    let mut column = 0_usize;
    for character in text.chars() {
        let (written, count) = match character {
            '\t' => (' ', column.checked_rem(size).map_or(0, |used| size - used)),
            _ => (character, 1),
        };
        out.extend(std::iter::repeat_n(written, count));
        column = match character {
            '\n' | '\r' => 0,
            _ => column + count,
        };
    }
    Ok(out)
}

/// Unlike the filter, it starts a word after any character that has no case.
fn title(text: &str) -> String {
    let mut out = String::new();
    let mut is_in_word = false;
    for character in text.chars() {
        if is_in_word {
            out.extend(character.to_lowercase());
        } else {
            out.extend(character.to_uppercase());
        }
        is_in_word = is_cased(character);
    }
    out
}

fn swap_case(text: &str) -> String {
    let mut out = String::new();
    for character in text.chars() {
        if character.is_uppercase() {
            out.extend(character.to_lowercase());
        } else {
            out.extend(character.to_uppercase());
        }
    }
    out
}
