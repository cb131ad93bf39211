//! gpt-oss's replies: a run of messages, each with a header that names its channel and perhaps a
//! tool.

use super::{Piece, begun_marker, is_json};

const CHANNEL: &str = "<|channel|>";
const MESSAGE: &str = "<|message|>";
/// What ends a message's text. The last also belongs to the next header.
const ENDS: [&str; 5] = ["<|end|>", "<|call|>", "<|return|>", "<|start|>", CHANNEL];
/// More than this is text from a model that does not keep to the format.
const MOST_HEADER_BYTES: usize = 512;

#[derive(Clone)]
pub struct Harmony {
    buffer: String,
    /// What the current message's text is. Absent within a header.
    body: Option<fn(String) -> Piece>,
    /// Whether a message has ended, so that the format is known to be kept.
    has_begun: bool,
    may_call: bool,
    is_eager: bool,
    /// The name of a call that is held back until its arguments prove to be JSON.
    held_call: Option<String>,
    pub has_cut_call: bool,
}

impl Harmony {
    pub fn new(is_at_header: bool, may_call: bool, is_eager: bool) -> Self {
        Self {
            buffer: String::new(),
            body: (!is_at_header).then_some(Piece::Text),
            has_begun: false,
            may_call,
            is_eager,
            held_call: None,
            has_cut_call: false,
        }
    }

    pub fn push(&mut self, text: &str, is_last: bool, pieces: &mut Vec<Piece>) {
        self.buffer.push_str(text);
        loop {
            let Some(piece) = self.body.or_else(|| self.header(is_last, pieces)) else {
                return;
            };
            let Some((at, end)) = ENDS
                .iter()
                .filter_map(|end| Some((self.buffer.find(end)?, *end)))
                .min()
            else {
                self.body = Some(piece);
                if self.held_call.is_some() && !is_last {
                    return;
                }
                let held = ENDS
                    .iter()
                    .filter(|_| !is_last)
                    .map(|end| begun_marker(&self.buffer, end))
                    .max()
                    .unwrap_or(0);
                return self.pass_on(piece, self.buffer.len() - held, pieces);
            };
            self.pass_on(piece, at, pieces);
            self.buffer
                .drain(..if end == CHANNEL { 0 } else { end.len() });
            self.body = None;
            self.has_begun = true;
        }
    }

    fn pass_on(&mut self, piece: fn(String) -> Piece, len: usize, pieces: &mut Vec<Piece>) {
        let text: String = self.buffer.drain(..len).collect();
        match self.held_call.take() {
            None => pieces.push(piece(text)),
            Some(name) if is_json(&text) => {
                pieces.extend([Piece::Call(name), Piece::Arguments(text)])
            }
            Some(_) => {
                self.has_cut_call = true;
                pieces.push(Piece::Text(text));
            }
        }
    }

    /// Takes a header, if it is whole, and says what follows it.
    fn header(&mut self, is_last: bool, pieces: &mut Vec<Piece>) -> Option<fn(String) -> Piece> {
        let Some(end) = self
            .buffer
            .find(MESSAGE)
            .filter(|&end| end <= MOST_HEADER_BYTES)
        else {
            let is_text = self.buffer.len() >= MOST_HEADER_BYTES + MESSAGE.len()
                || is_last && !self.has_begun && !self.buffer.contains("<|");
            // With its first character gone, it cannot be taken for the same header again.
            if is_text {
                pieces.push(Piece::Text(
                    self.buffer
                        .drain(..self.buffer.chars().next().map_or(0, char::len_utf8))
                        .collect(),
                ));
            }
            return is_text.then_some(Piece::Text);
        };
        let header: String = self.buffer.drain(..end + MESSAGE.len()).collect();
        let word_after = |mark: &str| {
            header
                .split_once(mark)?
                .1
                .trim_start()
                .split([' ', '\n', '<'])
                .next()
        };
        let tool = word_after("to=").map(|recipient| {
            recipient
                .strip_prefix("functions.")
                .filter(|name| self.may_call && !name.is_empty())
        });
        Some(match (tool, word_after(CHANNEL)) {
            (Some(Some(name)), _) => {
                if self.is_eager {
                    pieces.push(Piece::Call(name.into()));
                } else {
                    self.held_call = Some(name.into());
                }
                Piece::Arguments
            }
            // Nobody runs its built-in tools, so what it says to them is only thinking aloud.
            (Some(None), _) | (None, Some("analysis")) => Piece::Reasoning,
            (None, _) => Piece::Text,
        })
    }
}
