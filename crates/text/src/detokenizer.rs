//! Incremental detokenization and stop strings. It emits only whole characters, and holds back text
//! that could begin a stop string.

use std::sync::Arc;

pub struct Detokenizer {
    stops: Arc<[String]>,
    include_stop: bool,
    /// The bytes of an incomplete character.
    partial: Vec<u8>,
    /// The longest suffix of the text that could begin a stop string. It has already been emitted
    /// if `include_stop`, and is held back otherwise.
    tail: String,
}

impl Detokenizer {
    /// No stop string may be empty.
    pub fn new(stops: Arc<[String]>, include_stop: bool) -> Self {
        Self {
            stops,
            include_stop,
            partial: Vec::new(),
            tail: String::new(),
        }
    }

    /// Appends the text that is ready to `out`. If `may_stop` and these bytes complete a stop
    /// string, returns the one that ends first, and the text is complete.
    pub fn push(&mut self, bytes: &[u8], may_stop: bool, out: &mut String) -> Option<&str> {
        let old_len = self.tail.len();
        self.decode(bytes);
        let emitted = if self.include_stop { old_len } else { 0 };
        if may_stop && let Some((end, stop)) = find_stop(&self.stops, &self.tail, old_len) {
            let text_end = if self.include_stop {
                end
            } else {
                end - stop.len()
            };
            out.push_str(&self.tail[emitted..text_end]);
            self.tail.clear();
            self.partial.clear();
            return Some(stop);
        }
        let undecided = self.possible_stop_start();
        let text_end = if self.include_stop {
            self.tail.len()
        } else {
            undecided
        };
        out.push_str(&self.tail[emitted..text_end]);
        self.tail.drain(..undecided);
        None
    }

    /// Where the longest suffix that could still become a stop string starts.
    fn possible_stop_start(&self) -> usize {
        for (start, _) in self.tail.char_indices() {
            let suffix = &self.tail[start..];
            if self
                .stops
                .iter()
                .any(|stop| stop.len() > suffix.len() && stop.starts_with(suffix))
            {
                return start;
            }
        }
        self.tail.len()
    }

    /// Appends all that was held back.
    pub fn finish(&mut self, out: &mut String) {
        if !self.include_stop {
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

/// The stop string that ends first after byte `old_len`, and where it ends.
fn find_stop<'a>(stops: &'a [String], text: &str, old_len: usize) -> Option<(usize, &'a str)> {
    let find = |stop: &'a String| {
        let earliest = (old_len + 1).saturating_sub(stop.len());
        let from = (earliest..=old_len)
            .find(|&index| text.is_char_boundary(index))
            .unwrap_or(old_len);
        let start = from + text[from..].find(stop.as_str())?;
        Some((start + stop.len(), stop.as_str()))
    };
    stops.iter().filter_map(find).min_by_key(|&(end, _)| end)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stream(
        pieces: &[&[u8]],
        stops: &[String],
        include_stop: bool,
    ) -> (Vec<String>, Option<String>) {
        let mut text = Detokenizer::new(stops.into(), include_stop);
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
