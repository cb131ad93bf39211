//! Looks a graph's parameters up in a checkpoint.

use std::ops::Range;

use ops::{Float, Result, Role, Source, Stored};

use super::{Graph, Module, Opaque, Vector, Weight};

pub struct Finder<'a> {
    source: &'a dyn Source,
    prefix: &'static str,
    projection_role: Option<Role>,
}

/// A stored matrix with its bias.
#[derive(Clone)]
pub struct Affine {
    pub weight: Stored,
    pub bias: Option<Stored>,
}

impl Affine {
    pub fn rows(&self, rows: Range<usize>) -> Self {
        Self {
            weight: self.weight.rows(rows.clone()),
            bias: self.bias.as_ref().map(|bias| bias.rows(rows)),
        }
    }

    pub fn gather(&self, rows: impl Iterator<Item = usize> + Clone) -> Self {
        Self {
            weight: self.weight.gather(rows.clone()),
            bias: self.bias.as_ref().map(|bias| bias.gather(rows)),
        }
    }
}

impl<'a> Finder<'a> {
    /// Takes the first of `prefixes` under which the source has the graph's layers, or else the
    /// first.
    pub fn new(source: &'a dyn Source, graph: &Graph, prefixes: &[&'static str]) -> Self {
        let has_layers =
            |prefix: &&&str| source.contains(&format!("{prefix}{}", graph.layers_name));
        Self {
            source,
            prefix: prefixes.iter().find(has_layers).unwrap_or(&prefixes[0]),
            projection_role: graph.projection_role,
        }
    }

    pub fn name(&self, module: &Module) -> String {
        module.resolve(self.source, self.prefix)
    }

    pub fn without_prefix<'n>(&self, name: &'n str) -> &'n str {
        name.strip_prefix(self.prefix).unwrap_or(name)
    }

    pub fn contains(&self, module: &Module) -> bool {
        self.source.contains(&self.name(module))
    }

    /// The whole module that a weight is in.
    pub fn module(&self, weight: &Weight) -> Result<Affine> {
        let linear = &weight.linear;
        let role = match linear.role {
            Role::Projection | Role::Down | Role::Sensitive { .. } => {
                self.projection_role.unwrap_or(linear.role)
            }
            role => role,
        };
        let name = self.name(&linear.module);
        let matrix = self
            .source
            .matrix(&name, weight.stored_outputs, weight.inputs, role)?;
        let bias_name = match &linear.bias_module {
            Some(module) => self.name(&module.at("bias")),
            None => format!("{name}.bias"),
        };
        let mut bias = None;
        if linear.needs_bias || !linear.ignores_bias && self.source.contains(&bias_name) {
            bias = Some(
                self.source
                    .vector(&bias_name, weight.stored_outputs)?
                    .named(&bias_name),
            );
        }
        Ok(Affine {
            weight: matrix.named(&name),
            bias,
        })
    }

    pub fn weight(&self, weight: &Weight) -> Result<Affine> {
        Ok(weight.view_of(self.module(weight)?))
    }

    pub fn vector(&self, vector: &Vector) -> Result<Stored> {
        match vector {
            &Vector::Constant { len, value } => {
                Ok(Stored::dense([len, 1], Float::F32, move |rows| {
                    Ok(vec![value; rows.len()])
                }))
            }
            Vector::Computed(values) => {
                let values = values.clone();
                Ok(Stored::dense([values.len(), 1], Float::F32, move |rows| {
                    Ok(values[rows].into())
                }))
            }
            Vector::Stored { name, len, view } => {
                let name = self.name(name);
                let stored = self.source.vector(&name, *len)?.named(&name);
                Ok(match view {
                    Some(Opaque(view)) => view(stored),
                    None => stored,
                })
            }
        }
    }
}
