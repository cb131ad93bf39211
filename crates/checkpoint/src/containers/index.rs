//! The index of a sharded checkpoint, which names each tensor's file.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use ops::Result;
use serde::Deserialize;
use serde::de::{Deserializer, Error, IgnoredAny, MapAccess, Visitor};

use crate::Config;

/// An index with more is left to [`Config`], which limits its memory.
const MAX_SKIMMED_FILES: usize = 1 << 16;

type WeightMap = BTreeMap<String, String>;

/// It may name half a million tensors, whose names matter only if two files have the same tensor.
/// So at first it is only skimmed for its files.
#[derive(Default)]
pub struct ShardIndex {
    pub files: BTreeSet<String>,
    /// The index file's name and text, if there is one.
    json: Option<(String, String)>,
    weight_map: OnceCell<Result<WeightMap>>,
}

impl ShardIndex {
    pub fn parse(name: &str, text: String) -> Result<Self> {
        let files = match serde_json::from_str::<Skimmed>(&text) {
            // serde also reads a struct from a list.
            Ok(skimmed) if text.starts_with('{') => skimmed.weight_map.0,
            _ => weight_map(name, &text)?.into_values().collect(),
        };
        Ok(Self {
            files,
            json: Some((name.into(), text)),
            weight_map: OnceCell::new(),
        })
    }

    /// For a folder with no index file.
    pub fn of_files(files: BTreeSet<String>) -> Self {
        Self {
            files,
            ..Self::default()
        }
    }

    pub fn file_of(&self, tensor: &str) -> Result<Option<&String>> {
        let Some((name, text)) = &self.json else {
            return Ok(None);
        };
        let weight_map = self.weight_map.get_or_init(|| weight_map(name, text));
        Ok(weight_map.as_ref().map_err(Clone::clone)?.get(tensor))
    }
}

fn weight_map(name: &str, text: &str) -> Result<WeightMap> {
    Config::parse(name, text)?.require("weight_map")
}

#[derive(Deserialize)]
struct Skimmed {
    weight_map: Files,
}

/// An object's distinct values.
#[derive(Default)]
struct Files(BTreeSet<String>);

impl<'de> Deserialize<'de> for Files {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Files {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(
        mut self,
        mut entries: A,
    ) -> std::result::Result<Self, A::Error> {
        let mut last = None;
        while let Some((IgnoredAny, file)) = entries.next_entry::<_, &str>()? {
            if last.replace(file) != Some(file) {
                self.0.insert(file.into());
            }
            if self.0.len() > MAX_SKIMMED_FILES {
                return Err(A::Error::custom("too many files"));
            }
        }
        Ok(self)
    }
}
