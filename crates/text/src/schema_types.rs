//! The types that a tool's schema gives a value, however the schema says so.

use serde_json::Value;

/// The most subschemas that are read for one value. References may form a cycle or fan out.
const MAX_NODES: usize = 256;

/// A set of JSON types.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Types(u8);

/// The part of a schema that describes one value.
#[derive(Clone)]
pub struct Subschema<'a> {
    root: &'a Value,
    /// All that `$ref`, `anyOf`, `oneOf` and `allOf` lead to.
    nodes: Vec<&'a Value>,
}

impl Types {
    pub const STRING: Self = Self(1);
    pub const NUMBER: Self = Self(2);
    pub const BOOLEAN: Self = Self(4);
    pub const NULL: Self = Self(8);
    pub const ARRAY: Self = Self(16);
    pub const OBJECT: Self = Self(32);
    /// What a value has if its schema does not say.
    pub const ANY: Self = Self(63);

    fn named(name: &Value) -> Self {
        match name.as_str().unwrap_or_default() {
            "string" => Self::STRING,
            "integer" | "number" => Self::NUMBER,
            "boolean" => Self::BOOLEAN,
            "null" => Self::NULL,
            "array" => Self::ARRAY,
            "object" => Self::OBJECT,
            _ => Self::ANY,
        }
    }

    pub fn of(value: &Value) -> Self {
        match value {
            Value::String(_) => Self::STRING,
            Value::Number(_) => Self::NUMBER,
            Value::Bool(_) => Self::BOOLEAN,
            Value::Null => Self::NULL,
            Value::Array(_) => Self::ARRAY,
            Value::Object(_) => Self::OBJECT,
        }
    }

    /// The type of a valid JSON text.
    pub fn of_json(json: &str) -> Self {
        match json.trim_start().as_bytes().first() {
            Some(b'"') => Self::STRING,
            Some(b't' | b'f') => Self::BOOLEAN,
            Some(b'n') => Self::NULL,
            Some(b'[') => Self::ARRAY,
            Some(b'{') => Self::OBJECT,
            _ => Self::NUMBER,
        }
    }

    pub fn allows(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    /// Whether the schema itself names the type.
    pub fn declares(self, other: Self) -> bool {
        self != Self::ANY && self.allows(other)
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

impl<'a> Subschema<'a> {
    pub fn new(root: &'a Value) -> Self {
        Self::resolve(root, [root])
    }

    fn resolve(root: &'a Value, starts: impl IntoIterator<Item = &'a Value>) -> Self {
        let mut nodes: Vec<&Value> = starts.into_iter().collect();
        let mut next = 0;
        while let Some(&node) = nodes.get(next) {
            next += 1;
            let pointer = node["$ref"]
                .as_str()
                .and_then(|text| text.strip_prefix('#'));
            let target = pointer.and_then(|pointer| root.pointer(pointer));
            let branches = ["anyOf", "oneOf", "allOf"].map(|key| node[key].as_array());
            for found in branches.into_iter().flatten().flatten().chain(target) {
                if nodes.len() >= MAX_NODES {
                    break;
                }
                if !nodes.iter().any(|known| std::ptr::eq(*known, found)) {
                    nodes.push(found);
                }
            }
        }
        Self { root, nodes }
    }

    fn child(&self, select: impl Fn(&'a Value) -> Option<&'a Value>) -> Self {
        let children = self.nodes.iter().filter_map(|node| select(node));
        Self::resolve(self.root, children)
    }

    pub fn property(&self, key: &str) -> Self {
        self.child(|node| {
            let declared = node["properties"].get(key);
            declared.or(node.get("additionalProperties"))
        })
    }

    pub fn item(&self, index: usize) -> Self {
        self.child(|node| node["prefixItems"].get(index).or(node.get("items")))
    }

    pub fn has_property(&self, key: &str) -> bool {
        let declares = |node: &&Value| node["properties"].get(key).is_some();
        self.nodes.iter().any(declares)
    }

    pub fn nodes(&self) -> &[&'a Value] {
        &self.nodes
    }

    pub fn types(&self) -> Types {
        let mut bits = 0;
        for node in &self.nodes {
            let values = node["enum"].as_array().into_iter().flatten();
            let values = values.chain(node.get("const"));
            bits |= match &node["type"] {
                Value::Null => values.fold(0, |bits, value| bits | Types::of(value).0),
                Value::Array(names) => names
                    .iter()
                    .fold(0, |bits, name| bits | Types::named(name).0),
                name => Types::named(name).0,
            };
            if node["nullable"] == true {
                bits |= Types::NULL.0;
            }
        }
        if bits == 0 { Types::ANY } else { Types(bits) }
    }
}
