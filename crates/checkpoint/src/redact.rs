//! Keeps the secrets in URLs out of errors and logs.

/// Replaces the user, password and query of each URL in `text` with `***`.
///
/// It uses no URL parser, since the URLs in errors are often malformed. In doubt it hides too much.
pub fn redact(text: &str) -> String {
    text.split_inclusive(char::is_whitespace)
        .map(redact_word)
        .collect()
}

fn redact_word(word: &str) -> String {
    let (scheme, rest) = word.split_at(word.find("://").map_or(0, |index| index + 3));
    let is_url = !scheme.is_empty();
    let mut shown = String::from(scheme);
    let rest = match rest.rsplit_once('@') {
        // A password may hold a slash, and a token may stand alone.
        Some((user, host)) if user.contains(':') || (is_url && !user.contains('/')) => {
            shown += "***@";
            host
        }
        _ => rest,
    };
    match rest.split_once('?') {
        Some((path, query)) if is_url => {
            let value = query.trim_end_matches(|character: char| {
                character.is_whitespace() || "\"'`),;:".contains(character)
            });
            shown + path + "?***" + &query[value.len()..]
        }
        _ => shown + rest,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_secrets_are_hidden() {
        for (text, expected) in [
            (
                "from http://me:p@ss/w@a.test:1/b (why)",
                "from http://***@a.test:1/b (why)",
            ),
            ("https://token@a.test", "https://***@a.test"),
            ("me:password@a.test", "***@a.test"),
            (
                "\"https://a.test/b?signature=c\", and",
                "\"https://a.test/b?***\", and",
            ),
            (
                "is me@a.test at https://a.test/@me?",
                "is me@a.test at https://a.test/@me?***",
            ),
            ("what? a: b\n", "what? a: b\n"),
        ] {
            assert_eq!(redact(text), expected);
        }
    }
}
