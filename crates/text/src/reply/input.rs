//! The text of a reply so far, and how much of it has been read.

pub struct Input<'a> {
    pub text: &'a str,
    pub position: usize,
    /// Whether the reply ends here.
    pub is_last: bool,
}

/// How far a reader of arguments got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Done,
    /// It needs more text.
    Pending,
    /// The text cannot be read as arguments.
    Broken,
}

impl<'a> Input<'a> {
    pub fn new(text: &'a str, is_last: bool) -> Self {
        Self {
            text,
            position: 0,
            is_last,
        }
    }

    pub fn rest(&self) -> &'a str {
        &self.text[self.position..]
    }

    pub fn peek(&self) -> Option<char> {
        self.rest().chars().next()
    }

    pub fn take(&mut self, len: usize) -> &'a str {
        let taken = &self.rest()[..len];
        self.position += len;
        taken
    }

    pub fn take_character(&mut self) -> &'a str {
        self.take(self.peek().map_or(0, char::len_utf8))
    }

    pub fn take_whitespace(&mut self) -> &'a str {
        self.take(self.rest().len() - self.rest().trim_start().len())
    }
}

/// Appends text as it stands within a JSON string.
pub fn push_escaped(json: &mut String, text: &str) {
    let is_plain = |byte| byte >= b' ' && byte != b'"' && byte != b'\\';
    if text.bytes().all(is_plain) {
        json.push_str(text);
    } else {
        let quoted = quoted(text);
        json.push_str(&quoted[1..quoted.len() - 1]);
    }
}

pub fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}
