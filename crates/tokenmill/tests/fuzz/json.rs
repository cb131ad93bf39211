//! Damage to JSON that keeps it valid, so that it reaches the code behind the syntax.

use std::path::Path;

use fastrand::Rng;
use serde_json::{Value, json};

pub struct Mutator {
    /// Every word that the code under test has in quotes, and so every key and name that it looks
    /// for.
    words: Vec<String>,
    /// The values of the samples, with their keys.
    parts: Vec<(String, Value)>,
}

fn gather_words(path: &Path, words: &mut Vec<String>) {
    if let Ok(entries) = path.read_dir() {
        return entries.for_each(|entry| gather_words(&entry.unwrap().path(), words));
    }
    let is_word = |text: &&str| {
        !text.is_empty()
            && text
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"_-$".contains(&byte))
    };
    words.extend(
        std::fs::read_to_string(path)
            .unwrap()
            .split('"')
            .filter(is_word)
            .map(String::from),
    );
}

fn gather_parts(value: &Value, parts: &mut Vec<(String, Value)>) {
    for (key, inner) in value.as_object().into_iter().flatten() {
        parts.push((key.clone(), inner.clone()));
        gather_parts(inner, parts);
    }
    value
        .as_array()
        .into_iter()
        .flatten()
        .for_each(|inner| gather_parts(inner, parts));
}

impl Mutator {
    /// `sources` are within `crates`.
    pub fn new(sources: &[&str], samples: &[Value]) -> Self {
        let crates = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
        let mut words = Vec::new();
        let mut parts = Vec::new();
        sources
            .iter()
            .for_each(|source| gather_words(&crates.join(source), &mut words));
        words.sort();
        words.dedup();
        samples
            .iter()
            .for_each(|sample| gather_parts(sample, &mut parts));
        Self { words, parts }
    }

    pub fn mutate(&self, value: &mut Value, random: &mut Rng) {
        match (value, random.u8(..10)) {
            (Value::Object(map), 0..6) if !map.is_empty() => {
                self.mutate(map.values_mut().nth_random(random), random);
            }
            (Value::Object(map), 6) if !map.is_empty() => {
                let key = map.keys().nth_random(random).clone();
                map.shift_remove(&key);
            }
            (Value::Object(map), 7) => map.extend([self.parts.iter().nth_random(random).clone()]),
            (Value::Object(map), 0..9) => map.extend([(
                self.words.iter().nth_random(random).clone(),
                self.value(random),
            )]),
            (Value::Array(items), 0..6) if !items.is_empty() => {
                self.mutate(items.iter_mut().nth_random(random), random)
            }
            (Value::Array(items), 6) => items.truncate(random.usize(..=items.len())),
            (Value::Array(items), 7) => items.extend(items.clone()),
            (Value::Array(items), 8) => random.shuffle(items),
            (Value::String(text), 0..6) => {
                let mut letters: Vec<char> = text.chars().collect();
                let [at, from] = [(); 2].map(|()| random.usize(..=letters.len()));
                let new = match random.bool() {
                    true => letters[from..]
                        .iter()
                        .take(random.usize(..12))
                        .copied()
                        .collect(),
                    false => Vec::from_iter(
                        random.choice(Vec::from_iter("\"\\{}[]()*|^-#%:,.\n\0é😀9".chars())),
                    ),
                };
                letters.splice(at..letters.len().min(at + random.usize(..3)), new);
                *text = letters.into_iter().collect();
            }
            (value @ Value::Number(_), 0..8) => *value = number(random),
            (value, _) => *value = self.value(random),
        }
    }

    fn value(&self, random: &mut Rng) -> Value {
        match random.u8(..10) {
            0..3 => number(random),
            3 | 4 => random.bool().into(),
            5 => self.words.iter().nth_random(random).as_str().into(),
            6 => self.parts.iter().nth_random(random).1.clone(),
            7 => (0..random.u8(..3)).map(|_| self.value(random)).collect(),
            _ => [json!(null), json!(""), json!({}), json!("é".repeat(300))]
                .into_iter()
                .nth_random(random),
        }
    }
}

fn number(random: &mut Rng) -> Value {
    match random.u8(..8) {
        0..3 => random.i8(-1..9).into(),
        3 | 4 => random.u8(..).into(),
        5 => ((1u64 << random.u8(..64)) - u64::from(random.bool())).into(),
        _ => [0.5, 0.999, 1.5, -0.5, 1e-30, 1e-320, 1e29, 1e308, -1e308]
            .into_iter()
            .nth_random(random)
            .into(),
    }
}

pub trait NthRandom: ExactSizeIterator + Sized {
    fn nth_random(self, random: &mut Rng) -> Self::Item {
        random.choice(self).unwrap()
    }
}

impl<T: ExactSizeIterator> NthRandom for T {}
