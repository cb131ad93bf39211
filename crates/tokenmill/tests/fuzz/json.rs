//! Mutations that keep JSON valid, so that they reach the code behind the parser.

use std::path::Path;

use fastrand::Rng;
use serde_json::{Value, json};

pub struct Mutator {
    /// The fuzzing dictionary: every quoted word in the code under test, which includes the keys
    /// that it reads.
    words: Vec<String>,
    /// Every key and value in the samples, at any depth.
    parts: Vec<(String, Value)>,
}

fn gather_words(path: &Path, words: &mut Vec<String>) {
    if let Ok(entries) = path.read_dir() {
        for entry in entries {
            gather_words(&entry.unwrap().path(), words);
        }
        return;
    }
    let is_word = |text: &&str| {
        !text.is_empty()
            && text
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"_-$".contains(&byte))
    };
    let source = std::fs::read_to_string(path).unwrap();
    words.extend(source.split('"').filter(is_word).map(String::from));
}

fn gather_parts(value: &Value, parts: &mut Vec<(String, Value)>) {
    for (key, inner) in value.as_object().into_iter().flatten() {
        parts.push((key.clone(), inner.clone()));
        gather_parts(inner, parts);
    }
    for inner in value.as_array().into_iter().flatten() {
        gather_parts(inner, parts);
    }
}

impl Mutator {
    /// `sources` are files or folders, relative to `crates`.
    pub fn new(sources: &[&str], samples: &[Value]) -> Self {
        let crates = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
        let mut words = Vec::new();
        let mut parts = Vec::new();
        for source in sources {
            gather_words(&crates.join(source), &mut words);
        }
        words.sort();
        words.dedup();
        for sample in samples {
            gather_parts(sample, &mut parts);
        }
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
            (Value::Object(map), 7) => {
                let (key, value) = self.parts.iter().nth_random(random).clone();
                map.insert(key, value);
            }
            (Value::Object(map), 0..9) => {
                let key = self.words.iter().nth_random(random).clone();
                map.insert(key, self.value(random));
            }
            (Value::Array(items), 0..6) if !items.is_empty() => {
                self.mutate(items.iter_mut().nth_random(random), random)
            }
            (Value::Array(items), 6) => items.truncate(random.usize(..=items.len())),
            (Value::Array(items), 7) => items.extend(items.clone()),
            (Value::Array(items), 8) => random.shuffle(items),
            (Value::String(text), 0..6) => *text = mutate_string(text, random),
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

/// Replaces up to two characters with another part of the string, or with a special character.
fn mutate_string(text: &str, random: &mut Rng) -> String {
    let mut chars: Vec<char> = text.chars().collect();
    let start = random.usize(..=chars.len());
    let copy_from = random.usize(..=chars.len());
    let replacement = if random.bool() {
        let len = random.usize(..12);
        chars[copy_from..].iter().take(len).copied().collect()
    } else {
        let special: Vec<char> = "\"\\{}[]()*|^-#%:,.\n\0é😀9".chars().collect();
        vec![special.into_iter().nth_random(random)]
    };
    let end = chars.len().min(start + random.usize(..3));
    chars.splice(start..end, replacement);
    chars.into_iter().collect()
}

fn number(random: &mut Rng) -> Value {
    match random.u8(..8) {
        0..3 => random.i8(-1..9).into(),
        3 | 4 => random.u8(..).into(),
        5 => {
            let power_of_two = 1u64 << random.u8(..64);
            if random.bool() {
                (power_of_two - 1).into()
            } else {
                power_of_two.into()
            }
        }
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
