//! Turns a stream of tokens' bytes into text that can be sent: whole characters, and nothing of a
//! stop string.

use std::sync::Arc;

pub struct OutputText {
    stops: Arc<[String]>,
    keep_stop: bool,
    /// The start of a character.
    partial: Vec<u8>,
    /// The longest end of the text that a stop string begins with. Already sent if `keep_stop`, and
    /// held back if not.
    tail: String,
}

impl OutputText {
    /// No stop string may be empty.
    pub fn new(stops: Arc<[String]>, keep_stop: bool) -> Self {
        Self {
            stops,
            keep_stop,
            partial: Vec::new(),
            tail: String::new(),
        }
    }

    /// Appends what can be sent to `out`. If `may_stop` and a stop string ends in these bytes,
    /// returns the one that ends first; the text is then complete.
    pub fn push(&mut self, bytes: &[u8], may_stop: bool, out: &mut String) -> Option<&str> {
        let old = self.tail.len();
        self.decode(bytes);
        let sent = if self.keep_stop { old } else { 0 };
        let new_match = |stop: &String| {
            let from = (old + 1).saturating_sub(stop.len());
            let from = (from..=old)
                .find(|&at| self.tail.is_char_boundary(at))
                .unwrap_or(old);
            self.tail[from..]
                .find(stop.as_str())
                .map(|at| from + at + stop.len())
        };
        let first = self
            .stops
            .iter()
            .filter(|_| may_stop)
            .filter_map(|stop| Some((new_match(stop)?, stop)))
            .min_by_key(|hit| hit.0);
        if let Some((end, stop)) = first {
            out.push_str(
                &self.tail[sent..if self.keep_stop {
                    end
                } else {
                    end - stop.len()
                }],
            );
            self.tail.clear();
            self.partial.clear();
            return Some(stop);
        }
        let could_grow = |rest: &str| {
            self.stops
                .iter()
                .any(|stop| stop.len() > rest.len() && stop.starts_with(rest))
        };
        let held = self
            .tail
            .char_indices()
            .map(|(at, _)| at)
            .find(|&at| could_grow(&self.tail[at..]))
            .unwrap_or(self.tail.len());
        out.push_str(
            &self.tail[sent..if self.keep_stop {
                self.tail.len()
            } else {
                held
            }],
        );
        self.tail.drain(..held);
        None
    }

    /// Appends all that was held back.
    pub fn finish(&mut self, out: &mut String) {
        if !self.keep_stop {
            out.push_str(&self.tail);
        }
        out.push_str(&String::from_utf8_lossy(&self.partial));
    }

    fn decode(&mut self, bytes: &[u8]) {
        let mut all = std::mem::take(&mut self.partial);
        all.extend(bytes);
        let mut chunks = all.utf8_chunks().peekable();
        while let Some(chunk) = chunks.next() {
            self.tail.push_str(chunk.valid());
            match str::from_utf8(chunk.invalid()) {
                Ok(_) => {}
                Err(error) if error.error_len().is_none() && chunks.peek().is_none() => {
                    self.partial = chunk.invalid().into()
                }
                Err(_) => self.tail.push(char::REPLACEMENT_CHARACTER),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stream(
        pieces: &[&[u8]],
        stops: &[String],
        keep_stop: bool,
    ) -> (Vec<String>, Option<String>) {
        let mut text = OutputText::new(stops.into(), keep_stop);
        let mut sent = Vec::new();
        for piece in pieces {
            let mut out = String::new();
            let stop = text.push(piece, true, &mut out).map(String::from);
            sent.push(out);
            if stop.is_some() {
                return (sent, stop);
            }
        }
        sent.push(String::new());
        text.finish(sent.last_mut().unwrap());
        (sent, None)
    }

    #[test]
    fn text_is_held_back_only_while_it_could_be_a_stop_or_part_of_a_character() {
        let (sent, _) = stream(
            &[b"a E", b"N", b"x\xe2\x82", b"\xac\xff", b"E"],
            &["END".into()],
            false,
        );
        assert_eq!(sent, ["a ", "", "ENx", "€\u{fffd}", "", "E"]);
    }
}
