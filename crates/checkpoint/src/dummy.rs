//! Random weights with the shapes that the config calls for.

use std::hash::{DefaultHasher, Hash, Hasher};

use ops::{Float, Result, Role, Source, Stored, Weight, WeightSpec};

pub struct Dummy {
    pub float: Float,
}

impl Source for Dummy {
    fn contains(&self, _name: &str) -> bool {
        false
    }

    fn matrix(&self, module: &str, outputs: usize, inputs: usize, _role: Role) -> Result<Stored> {
        Ok(Stored::random(self.float.name(), WeightSpec::dense(outputs, inputs, self.float), seed(module)))
    }

    fn vector(&self, name: &str, len: usize) -> Result<Stored> {
        let value = if name.ends_with("bias") { 0.0 } else { 1.0 };
        Ok(Stored::new(self.float.name(), WeightSpec::dense(len, 1, Float::F32), move |rows, spec| {
            Ok(Weight::new(spec, Float::F32.encode_all(&vec![value; rows.len()]), Vec::new()))
        }))
    }
}

fn seed(name: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    name.hash(&mut hasher);
    hasher.finish()
}
