//! The names of a checkpoint's modules and tensors.

use std::sync::Arc;

use ops::Source;

/// A path in transformers' tree of modules. It becomes a name only once there is a checkpoint,
/// since checkpoints differ in their prefix and in how they spell some modules.
#[derive(Clone, Debug)]
pub struct Module(Arc<Path>);

#[derive(Debug)]
enum Path {
    Root,
    Model,
    Child {
        parent: Module,
        spellings: Vec<String>,
    },
}

impl Module {
    /// The top of the checkpoint, where `lm_head` is.
    pub fn root() -> Self {
        Self(Arc::new(Path::Root))
    }

    /// The base model, under the checkpoint's prefix, such as `model.`.
    pub fn model() -> Self {
        Self(Arc::new(Path::Model))
    }

    pub fn at(&self, name: impl ToString) -> Self {
        self.at_any(&[&name.to_string()])
    }

    /// The first of these children that the checkpoint has, or else the first.
    pub fn at_any(&self, spellings: &[&str]) -> Self {
        Self(Arc::new(Path::Child {
            parent: self.clone(),
            spellings: spellings.iter().map(|&name| name.into()).collect(),
        }))
    }

    pub(super) fn resolve(&self, source: &dyn Source, prefix: &str) -> String {
        let (mut path, spellings) = match &*self.0 {
            Path::Root => return String::new(),
            // With room for its children, since an MoE model resolves very many.
            Path::Model => return String::with_capacity(64) + prefix.trim_end_matches('.'),
            Path::Child { parent, spellings } => (parent.resolve(source, prefix), spellings),
        };
        if !path.is_empty() {
            path.push('.');
        }
        if spellings.len() > 1
            && let Some(name) = spellings
                .iter()
                .map(|name| path.clone() + name)
                .find(|name| source.contains(name))
        {
            return name;
        }
        path + &spellings[0]
    }
}
