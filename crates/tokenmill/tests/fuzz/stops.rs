//! Stop matching, against a search of the whole text after each character.

use fastrand::Rng;
use text::OutputText;

use crate::json::NthRandom;
use crate::{ShownOnPanic, fuzz};

fn text(random: &mut Rng, most: usize) -> String {
    (0..random.usize(1..=most))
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
        let keeps_stop = random.bool();
        let mut bytes = text(random, 16).into_bytes();
        (0..random.u8(..3))
            .for_each(|_| bytes.insert(random.usize(..bytes.len()), random.u8(0x80..)));
        // A last character that may still be completed is not yet text, and so matches nothing.
        bytes.push(b'b');
        let _shown = ShownOnPanic(format!("{bytes:?} with {stops:?}"));
        let whole = String::from_utf8_lossy(&bytes);
        let mut starts = whole
            .char_indices()
            .map(|(at, letter)| &whole[..at + letter.len_utf8()]);
        let first = starts
            .find_map(|start| Some((start, stops.iter().find(|stop| start.ends_with(*stop))?)));
        let expected = first.map_or(&*whole, |(start, stop)| {
            &start[..start.len() - if keeps_stop { 0 } else { stop.len() }]
        });

        let mut output = OutputText::new(stops.clone().into(), keeps_stop);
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
