//! Random weights with the shapes and the quantization that the config calls for.

use std::hash::{DefaultHasher, Hash, Hasher};

use ops::{Float, Result, Role, Source, Stored, Weight, WeightSpec};

use crate::Declared;

pub struct Dummy {
    pub float: Float,
    pub declared: Declared,
}

impl Source for Dummy {
    fn contains(&self, _name: &str) -> bool {
        false
    }

    fn matrix(&self, module: &str, outputs: usize, inputs: usize, role: Role) -> Result<Stored> {
        let dense = (
            self.float.name(),
            WeightSpec::dense(outputs, inputs, self.float),
        );
        let (format, spec) = self
            .declared
            .spec(module, outputs, inputs, role)?
            .unwrap_or(dense);
        Ok(Stored::random(format, spec, hash(module)))
    }

    /// Values near 0 for a bias, and otherwise near 1. They differ, so that a misplaced one shows.
    fn vector(&self, name: &str, len: usize) -> Result<Stored> {
        let mean = if name.ends_with("bias") { 0.0 } else { 1.0 };
        let seed = hash(name);
        let value = move |index: usize| mean + (hash((seed, index)) % 256) as f32 / 1024.0 - 0.125;
        let spec = WeightSpec::dense(len, 1, Float::F32);
        Ok(Stored::new(self.float.name(), spec, move |rows, spec| {
            let values: Vec<f32> = rows.map(value).collect();
            Ok(Weight::new(
                spec,
                Float::F32.encode_all(&values),
                Vec::new(),
            ))
        }))
    }
}

fn hash(key: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    key.hash(&mut hasher);
    hasher.finish()
}
