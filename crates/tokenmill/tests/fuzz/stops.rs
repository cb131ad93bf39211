//! Stop matching, against a search of the whole text after each character.

use fastrand::Rng;
use text::Detokenizer;

use crate::json::NthRandom;
use crate::{ShownOnPanic, fuzz};

fn text(random: &mut Rng, max_len: usize) -> String {
    (0..random.usize(1..=max_len))
        .map(|_| {
            ['a', 'a', 'b', 'é', '😀', '\u{fffd}']
                .into_iter()
                .nth_random(random)
        })
        .collect()
}

#[test]
fn the_first_stop_ends_the_text_however_its_bytes_arrive() {
    fuzz(50_000, |random| {
        let stops = Vec::from_iter((0..random.u8(..4)).map(|_| text(random, 4)));
        let include_stop = random.bool();
        let mut bytes = text(random, 16).into_bytes();
        for _ in 0..random.u8(..3) {
            bytes.insert(random.usize(..bytes.len()), random.u8(0x80..));
        }
        // A last character that may still be completed is not yet text, and so matches nothing.
        bytes.push(b'b');
        let _shown = ShownOnPanic(format!("{bytes:?} with {stops:?}"));
        let whole = String::from_utf8_lossy(&bytes);
        let mut prefixes = whole
            .char_indices()
            .map(|(index, character)| &whole[..index + character.len_utf8()]);
        let first = prefixes
            .find_map(|prefix| Some((prefix, stops.iter().find(|stop| prefix.ends_with(*stop))?)));
        let expected = match first {
            Some((prefix, _)) if include_stop => prefix,
            Some((prefix, stop)) => &prefix[..prefix.len() - stop.len()],
            None => &*whole,
        };

        let mut output = Detokenizer::new(stops.clone().into(), include_stop);
        let mut sent = String::new();
        let stopped = bytes
            .chunks(random.usize(1..7))
            .find_map(|token| output.push(token, true, &mut sent).map(String::from));
        output.finish(&mut sent);
        assert_eq!(
            (sent.as_str(), stopped.as_ref()),
            (expected, first.map(|(_, stop)| stop))
        );
        stopped.is_some()
    });
}
