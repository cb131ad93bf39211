//! Parses gpt-oss's Harmony format: a series of messages, each with a header that names its channel
//! and perhaps a tool.

use super::{ReplyDelta, is_json, partial_marker_len};

const CHANNEL: &str = "<|channel|>";
const MESSAGE: &str = "<|message|>";
/// What ends a message's content. `CHANNEL` also belongs to the next header.
const END_MARKERS: [&str; 5] = ["<|end|>", "<|call|>", "<|return|>", "<|start|>", CHANNEL];
/// Anything longer is plain text from a model that does not follow the format.
const MAX_HEADER_BYTES: usize = 512;

#[derive(Clone, Copy)]
enum ContentType {
    Reasoning,
    Text,
    Arguments,
}

#[derive(Clone)]
pub struct HarmonyParser {
    buffer: String,
    /// The current message's. `None` within a header.
    content_type: Option<ContentType>,
    /// Whether a message has ended, which shows that the model follows the format.
    has_seen_message: bool,
    has_tools: bool,
    streams_calls: bool,
    /// The name of a call that is held back until its arguments prove to be JSON.
    pending_call: Option<String>,
    pub has_cut_call: bool,
}

impl HarmonyParser {
    pub fn new(is_at_header: bool, has_tools: bool, streams_calls: bool) -> Self {
        Self {
            buffer: String::new(),
            content_type: if is_at_header {
                None
            } else {
                Some(ContentType::Text)
            },
            has_seen_message: false,
            has_tools,
            streams_calls,
            pending_call: None,
            has_cut_call: false,
        }
    }

    pub fn push(&mut self, text: &str, is_last: bool, pieces: &mut Vec<ReplyDelta>) {
        self.buffer.push_str(text);
        while let Some(content_type) = self
            .content_type
            .or_else(|| self.parse_header(is_last, pieces))
        {
            let first_end = END_MARKERS
                .iter()
                .filter_map(|&marker| Some((self.buffer.find(marker)?, marker)))
                .min();
            let Some((len, marker)) = first_end else {
                self.content_type = Some(content_type);
                self.emit_unfinished(content_type, is_last, pieces);
                return;
            };
            self.emit(content_type, len, pieces);
            if marker != CHANNEL {
                self.buffer.drain(..marker.len());
            }
            self.content_type = None;
            self.has_seen_message = true;
        }
    }

    /// Emits as much of a message without an end marker as is certain.
    fn emit_unfinished(
        &mut self,
        content_type: ContentType,
        is_last: bool,
        pieces: &mut Vec<ReplyDelta>,
    ) {
        if is_last {
            self.emit(content_type, self.buffer.len(), pieces);
        } else if self.pending_call.is_none() {
            let partial_lens = END_MARKERS.map(|marker| partial_marker_len(&self.buffer, marker));
            let held_back = partial_lens.into_iter().max().unwrap_or(0);
            self.emit(content_type, self.buffer.len() - held_back, pieces);
        }
    }

    fn emit(&mut self, content_type: ContentType, len: usize, pieces: &mut Vec<ReplyDelta>) {
        let text: String = self.buffer.drain(..len).collect();
        match self.pending_call.take() {
            None => pieces.push(match content_type {
                ContentType::Reasoning => ReplyDelta::Reasoning(text),
                ContentType::Text => ReplyDelta::Text(text),
                ContentType::Arguments => ReplyDelta::Arguments(text),
            }),
            Some(name) if is_json(&text) => {
                pieces.extend([ReplyDelta::Call(name), ReplyDelta::Arguments(text)])
            }
            Some(_) => {
                self.has_cut_call = true;
                pieces.push(ReplyDelta::Text(text));
            }
        }
    }

    /// Consumes a header if it is complete, and returns the type of what follows.
    fn parse_header(&mut self, is_last: bool, pieces: &mut Vec<ReplyDelta>) -> Option<ContentType> {
        let Some(end) = self
            .buffer
            .find(MESSAGE)
            .filter(|&end| end <= MAX_HEADER_BYTES)
        else {
            return self.fall_back_to_text(is_last, pieces);
        };
        let header: String = self.buffer.drain(..end + MESSAGE.len()).collect();
        let Some(recipient) = word_after(&header, "to=") else {
            let is_analysis = word_after(&header, CHANNEL) == Some("analysis");
            return Some(if is_analysis {
                ContentType::Reasoning
            } else {
                ContentType::Text
            });
        };
        match recipient.strip_prefix("functions.") {
            Some(name) if self.has_tools && !name.is_empty() => {
                if self.streams_calls {
                    pieces.push(ReplyDelta::Call(name.into()));
                } else {
                    self.pending_call = Some(name.into());
                }
                Some(ContentType::Arguments)
            }
            // Built-in tools are not run, so a message to one counts as reasoning.
            _ => Some(ContentType::Reasoning),
        }
    }

    /// Treats the buffer as plain text, once it cannot become a header.
    fn fall_back_to_text(
        &mut self,
        is_last: bool,
        pieces: &mut Vec<ReplyDelta>,
    ) -> Option<ContentType> {
        let is_too_long = self.buffer.len() >= MAX_HEADER_BYTES + MESSAGE.len();
        let is_unformatted = is_last && !self.has_seen_message && !self.buffer.contains("<|");
        if !is_too_long && !is_unformatted {
            return None;
        }
        // Consume one character, so that the same header is not tried again.
        let len = self.buffer.chars().next().map_or(0, char::len_utf8);
        pieces.push(ReplyDelta::Text(self.buffer.drain(..len).collect()));
        Some(ContentType::Text)
    }
}

fn word_after<'a>(header: &'a str, marker: &str) -> Option<&'a str> {
    let (_, rest) = header.split_once(marker)?;
    rest.trim_start().split([' ', '\n', '<']).next()
}
