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
        let mut hasher = DefaultHasher::new();
        module.hash(&mut hasher);
        Ok(Stored::random(format, spec, hasher.finish()))
    }

    fn vector(&self, name: &str, len: usize) -> Result<Stored> {
        let value = if name.ends_with("bias") { 0.0 } else { 1.0 };
        Ok(Stored::new(
            self.float.name(),
            WeightSpec::dense(len, 1, Float::F32),
            move |rows, spec| {
                Ok(Weight::new(
                    spec,
                    Float::F32.encode_all(&vec![value; rows.len()]),
                    Vec::new(),
                ))
            },
        ))
    }
}
