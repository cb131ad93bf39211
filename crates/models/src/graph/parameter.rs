//! The parameters that a graph refers to. They are looked up, and never read, until it is loaded.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use ops::{Float, NormKind, Role, Stored, bail};

use super::{Affine, Input, Module, Value};

/// An `nn.Linear` whose shape is left to the operation that uses it.
#[derive(Clone, Debug)]
pub struct Linear {
    pub module: Module,
    pub role: Role,
    /// Whether a bias must be stored. One that is stored is always used.
    pub needs_bias: bool,
    /// Whether what is stored as its bias is something else.
    pub ignores_bias: bool,
    /// The module that has its bias, if that is another: a tied LM head has only a bias.
    pub bias_module: Option<Module>,
    /// Multiplies its outputs.
    pub scale: f32,
}

impl From<Module> for Linear {
    fn from(module: Module) -> Self {
        Self {
            module,
            role: Role::Projection,
            needs_bias: false,
            ignores_bias: false,
            bias_module: None,
            scale: 1.0,
        }
    }
}

impl Module {
    pub fn linear(&self, name: &str) -> Linear {
        self.at(name).into()
    }

    /// This module as an embedding or an LM head.
    pub fn table(self, vocab_size: usize, width: usize) -> Weight {
        Linear::from(self)
            .with_role(Role::Vocabulary)
            .weight(vocab_size, width)
    }

    pub fn vector(&self, name: &str, len: usize) -> Vector {
        self.at(name).into_vector(len)
    }

    pub fn into_vector(self, len: usize) -> Vector {
        Vector::Stored {
            name: self,
            len,
            view: None,
        }
    }
}

impl Linear {
    pub fn with_bias(self, needs_bias: bool) -> Self {
        Self { needs_bias, ..self }
    }

    pub fn with_role(self, role: Role) -> Self {
        Self { role, ..self }
    }

    pub fn scaled(self, factor: f32) -> Self {
        Self {
            scale: self.scale * factor,
            ..self
        }
    }

    pub fn weight(self, outputs: usize, inputs: usize) -> Weight {
        Weight {
            linear: self,
            stored_outputs: outputs,
            outputs,
            inputs,
            small_from_layer_size: None,
            source_rows: SourceRows::From(0),
            biased_rows: None,
        }
    }
}

/// A function within a graph. Ranks compare their graphs by `Debug`, which must show no address.
#[derive(Clone)]
pub struct Opaque<F>(pub F);

impl<F> fmt::Debug for Opaque<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

type View = Opaque<Arc<dyn Fn(Stored) -> Stored + Send + Sync>>;

#[derive(Clone, Debug)]
enum SourceRows {
    From(usize),
    Gathered(Opaque<Arc<dyn Fn(usize) -> usize + Send + Sync>>),
}

impl SourceRows {
    fn of(&self, row: usize) -> usize {
        match self {
            Self::From(first) => first + row,
            Self::Gathered(Opaque(source_row)) => source_row(row),
        }
    }
}

/// A module's matrix with its bias, or some rows of them.
#[derive(Clone, Debug)]
pub struct Weight {
    pub linear: Linear,
    /// The rows of the whole module.
    pub stored_outputs: usize,
    pub outputs: usize,
    pub inputs: usize,
    /// It becomes `Role::Sensitive { is_small: true }` in a layer of at least this many weights.
    pub small_from_layer_size: Option<usize>,
    /// The module's row for each of its own.
    source_rows: SourceRows,
    biased_rows: Option<BiasedRows>,
}

/// Only the first `count` of every `period` rows of a view keep their bias.
#[derive(Clone, Copy, Debug)]
struct BiasedRows {
    count: usize,
    period: usize,
}

impl Weight {
    /// One projection out of a fused one.
    pub fn rows(&self, rows: Range<usize>) -> Self {
        let SourceRows::From(first) = self.source_rows else {
            return self.gather(rows.len(), move |row| rows.start + row);
        };
        Self {
            outputs: rows.len(),
            source_rows: SourceRows::From(first + rows.start),
            ..self.clone()
        }
    }

    /// A weight with `outputs` rows, of which row `i` is row `source_row(i)` of this one.
    pub fn gather(
        &self,
        outputs: usize,
        source_row: impl Fn(usize) -> usize + Send + Sync + 'static,
    ) -> Self {
        let inner = self.source_rows.clone();
        let composed = Opaque(Arc::new(move |row| inner.of(source_row(row))) as _);
        Self {
            outputs,
            source_rows: SourceRows::Gathered(composed),
            ..self.clone()
        }
    }

    /// The same `rows` out of each of `groups` equal runs: one projection out of those that are
    /// fused head by head.
    pub fn rows_of_groups(&self, groups: usize, rows: Range<usize>) -> Self {
        if groups == 1 {
            return self.rows(rows);
        }
        let group_size = self.outputs / groups;
        let count = rows.len();
        self.gather(groups * count, move |row| {
            row / count * group_size + rows.start + row % count
        })
    }

    pub fn scaled(self, factor: f32) -> Self {
        Self {
            linear: self.linear.scaled(factor),
            ..self
        }
    }

    /// Zeroes the bias in all but the first `count` of every `period` rows. Choose the rows first.
    pub fn with_bias_only_in(self, count: usize, period: usize) -> Self {
        Self {
            biased_rows: Some(BiasedRows { count, period }),
            ..self
        }
    }

    /// Its own rows of the whole module.
    pub fn view_of(&self, module: Affine) -> Affine {
        let mut view = match self.source_rows {
            SourceRows::From(0) if self.outputs == module.weight.spec.outputs => module,
            SourceRows::From(first) => module.rows(first..first + self.outputs),
            _ => module.gather((0..self.outputs).map(|row| self.source_rows.of(row))),
        };
        if let Some(BiasedRows { count, period }) = self.biased_rows {
            view.bias = view.bias.map(|bias| {
                bias.changed(move |mut values| {
                    for run in values.chunks_exact_mut(period) {
                        run[count..].fill(0.0);
                    }
                    values
                })
            });
        }
        view
    }
}

#[derive(Clone, Debug)]
pub enum Vector {
    Stored {
        name: Module,
        len: usize,
        view: Option<View>,
    },
    Constant {
        len: usize,
        value: f32,
    },
    /// Values that follow from the config.
    Computed(Vec<f32>),
}

impl Vector {
    /// The vector that `change` makes from the stored values.
    pub fn map(
        self,
        change: impl Fn(Vec<f32>) -> Vec<f32> + Clone + Send + Sync + 'static,
    ) -> Self {
        self.viewed(move |stored| stored.changed(change.clone()))
    }

    pub fn slice(self, range: Range<usize>) -> Self {
        self.viewed(move |stored| stored.rows(range.clone()))
    }

    /// Element `i` is element `source(i)` of the stored values.
    pub fn reordered(
        self,
        source: impl Fn(usize) -> usize + Clone + Send + Sync + 'static,
    ) -> Self {
        self.map(move |values| {
            (0..values.len())
                .map(|index| values[source(index)])
                .collect()
        })
    }

    /// For a table of indices, which is refused as it is read if one is out of range.
    pub fn indices_below(self, count: usize) -> Self {
        self.viewed(move |stored| {
            let origin = stored.origin.clone();
            let mut checked = Stored::dense([stored.spec.outputs, 1], Float::F32, move |rows| {
                let indices = stored.rows(rows).values()?;
                if let Some(index) = indices
                    .iter()
                    .find(|index| !(0.0..count as f32).contains(index))
                {
                    bail!(
                        "bad-tensor",
                        "{} holds {index}, but config.json calls for numbers from 0 to {}; use the \
                         config that came with these weights",
                        stored.origin.name,
                        count - 1
                    );
                }
                Ok(indices)
            });
            checked.origin = origin;
            checked
        })
    }

    pub fn scaled(self, factor: f32) -> Self {
        self.map(move |values| values.iter().map(|value| value * factor).collect())
    }

    fn viewed(self, view: impl Fn(Stored) -> Stored + Send + Sync + 'static) -> Self {
        let Self::Stored {
            name,
            len,
            view: first,
        } = self
        else {
            unreachable!("a constant has no views");
        };
        let composed = move |stored| match &first {
            Some(Opaque(first)) => view(first(stored)),
            None => view(stored),
        };
        Self::Stored {
            name,
            len,
            view: Some(Opaque(Arc::new(composed))),
        }
    }
}

/// A norm. Its clones are the same norm, and are loaded once.
pub type Norm = Arc<NormWeights>;

#[derive(Debug)]
pub struct NormWeights {
    pub kind: NormKind,
    pub epsilon: f32,
    pub weight: Vector,
    pub bias: Option<Vector>,
}

impl NormWeights {
    /// The same norm for inputs in another order: see [`Vector::reordered`].
    pub fn reordered(
        &self,
        source: impl Fn(usize) -> usize + Clone + Send + Sync + 'static,
    ) -> Norm {
        let reorder = |vector: &Vector| match vector {
            Vector::Constant { .. } => vector.clone(),
            _ => vector.clone().reordered(source.clone()),
        };
        Arc::new(Self {
            weight: reorder(&self.weight),
            bias: self.bias.as_ref().map(reorder),
            ..*self
        })
    }
}

/// The kind of norm that a family uses.
#[derive(Clone, Copy, Debug)]
pub struct NormConfig {
    pub kind: NormKind,
    pub epsilon: f32,
    pub has_bias: bool,
    pub weight: NormWeight,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormWeight {
    Stored,
    /// It is stored less 1, for a kind of norm whose kernel does not add that.
    ZeroCentered,
    Absent,
}

impl NormConfig {
    pub fn rms(epsilon: f32) -> Self {
        Self {
            kind: NormKind::Rms,
            epsilon,
            has_bias: false,
            weight: NormWeight::Stored,
        }
    }

    pub fn layer_norm(epsilon: f32) -> Self {
        Self {
            kind: NormKind::Layer,
            epsilon,
            has_bias: true,
            weight: NormWeight::Stored,
        }
    }

    pub fn without_weight(self) -> Self {
        let kind = match self.kind {
            NormKind::GemmaRms => NormKind::Rms,
            kind => kind,
        };
        Self {
            kind,
            has_bias: false,
            weight: NormWeight::Absent,
            ..self
        }
    }

    pub fn at(&self, module: Module, width: usize) -> Norm {
        let stored = module.vector("weight", width);
        let weight = match self.weight {
            NormWeight::Stored => stored,
            NormWeight::ZeroCentered => {
                stored.map(|values| values.iter().map(|value| value + 1.0).collect())
            }
            NormWeight::Absent => Vector::Constant {
                len: width,
                value: 1.0,
            },
        };
        Arc::new(NormWeights {
            kind: self.kind,
            epsilon: self.epsilon,
            weight,
            bias: self.has_bias.then(|| module.vector("bias", width)),
        })
    }

    /// One norm for each of `count` runs of `size` columns, each with its own slice of `weight`.
    pub fn grouped(&self, weight: Vector, count: usize, size: usize) -> Vec<(Range<usize>, Norm)> {
        let runs = (0..count).map(|index| index * size..(index + 1) * size);
        runs.map(|run| (run.clone(), self.with_weight(weight.clone().slice(run))))
            .collect()
    }

    /// A norm whose weight is not simply a module's.
    pub fn with_weight(&self, weight: Vector) -> Norm {
        Arc::new(NormWeights {
            kind: self.kind,
            epsilon: self.epsilon,
            weight,
            bias: None,
        })
    }

    /// `norm(x)`. It takes no node of its own, but is fused into each operation that reads it. So
    /// all of those must come before `x` is next updated.
    pub fn apply(&self, module: Module, x: Value) -> Input {
        x.normed(self.at(module, x.width))
    }
}
