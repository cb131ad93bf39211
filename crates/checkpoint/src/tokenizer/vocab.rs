//! A vocabulary that is being converted: the file's tokens, and those added to them.

use std::collections::{BTreeMap, HashMap, HashSet};

use ops::Result;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::damaged;
use super::merges::Merge;

/// Tables have an entry for every id up to the largest. Released vocabularies have 262,144.
pub const MAX_TOKENS: u32 = 1 << 22;

#[derive(Clone, Default, Serialize)]
pub struct AddedToken {
    pub content: String,
    pub special: bool,
    pub normalized: bool,
    pub single_word: bool,
    pub lstrip: bool,
    pub rstrip: bool,
}

impl AddedToken {
    /// One that is matched exactly as it is written.
    pub fn exact(content: &str, special: bool) -> Self {
        Self {
            content: content.into(),
            special,
            ..Self::default()
        }
    }

    pub fn to_json(&self, id: u32) -> Value {
        let mut entry = json!(self);
        entry["id"] = id.into();
        entry
    }
}

#[derive(Default)]
pub struct Vocab {
    ids: HashMap<String, u32>,
    tokens: BTreeMap<u32, String>,
    added: BTreeMap<u32, AddedToken>,
    /// Tokens whose ids have gone to added ones.
    replaced: HashSet<String>,
}

impl Vocab {
    /// `name` is the file that the tokens are from.
    pub fn new<T: Into<String>>(
        name: &str,
        tokens: impl IntoIterator<Item = (u32, T)>,
    ) -> Result<Self> {
        let mut vocab = Self::default();
        for (id, token) in tokens {
            let token = token.into();
            if id >= MAX_TOKENS {
                let cause = format!("it has the id {id}, and the limit is {MAX_TOKENS}");
                return Err(damaged(name, cause));
            }
            if vocab.ids.contains_key(&token) {
                return Err(damaged(name, format!("it has {token:?} twice")));
            }
            if vocab.tokens.insert(id, token.clone()).is_some() {
                return Err(damaged(name, format!("two tokens have the id {id}")));
            }
            vocab.ids.insert(token, id);
        }
        if vocab.ids.is_empty() {
            return Err(damaged(name, "it has no tokens"));
        }
        Ok(vocab)
    }

    pub fn id(&self, token: &str) -> Option<u32> {
        self.ids.get(token).copied()
    }

    pub fn contains(&self, token: &str) -> bool {
        self.ids.contains_key(token)
    }

    pub fn token(&self, id: u32) -> Option<&str> {
        self.tokens.get(&id).map(String::as_str)
    }

    /// One more than the largest id.
    pub fn end(&self) -> u32 {
        self.tokens.last_key_value().map_or(0, |(id, _)| id + 1)
    }

    /// Gives it the next id, unless it has one.
    pub fn add(&mut self, token: AddedToken) {
        self.add_at(self.end(), token);
    }

    /// Gives it this id, unless it has one. A token that was added before keeps its options.
    pub fn add_at(&mut self, id: u32, token: AddedToken) {
        if token.content.is_empty() {
            return;
        }
        let id = self.id(&token.content).unwrap_or_else(|| {
            if let Some(old) = self.tokens.insert(id, token.content.clone()) {
                self.ids.remove(&old);
                self.added.remove(&id);
                self.replaced.insert(old);
            }
            self.ids.insert(token.content.clone(), id);
            id
        });
        self.added.entry(id).or_insert(token);
    }

    /// Adds it as a special token, or makes an added one special.
    pub fn add_special(&mut self, token: AddedToken) {
        match self
            .id(&token.content)
            .and_then(|id| self.added.get_mut(&id))
        {
            Some(added) => added.special = true,
            None => self.add(token),
        }
    }

    pub fn added_tokens(&self) -> Value {
        let added = self.added.iter();
        added.map(|(&id, token)| token.to_json(id)).collect()
    }

    /// It has the added tokens too, since the library would close the gaps between their ids.
    pub fn to_json(&self) -> Value {
        let entries = self.tokens.iter();
        Map::from_iter(entries.map(|(&id, token)| (token.clone(), id.into()))).into()
    }

    /// `options` has the model's other keys.
    pub fn bpe(&self, mut merges: Vec<Merge>, mut options: Value) -> Value {
        if !self.replaced.is_empty() {
            merges.retain(|&[left, right]| {
                let tokens = [left, right, &format!("{left}{right}")];
                !tokens.iter().any(|token| self.replaced.contains(*token))
            });
        }
        options["type"] = "BPE".into();
        options["vocab"] = self.to_json();
        options["merges"] = json!(merges);
        options
    }
}
