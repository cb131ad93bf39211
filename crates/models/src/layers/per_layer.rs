//! Per-layer embeddings: each layer gets an input of its own from the token, through a gate.

use std::f32::consts::FRAC_1_SQRT_2;
use std::ops::Range;

use ops::{Backend, Device, Epilogue, Norm, Result, Role};

use super::{Residual, Scratch};
use crate::adapted::{Adapted, Adapting};
use crate::loader::{Loader, within};

/// A layer's input is its columns of a table's row, plus the same columns of a projection of the
/// embedding, normed.
pub struct PerLayerInputs<D: Device> {
    table: D::Linear,
    projection: D::Linear,
    norm: Norm<D>,
    width: usize,
    columns: usize,
    looked_up: D::Tensor,
    projected: D::Tensor,
}

pub struct PerLayerGate<D: Device> {
    columns: Range<usize>,
    gate: Adapted<D>,
    out: Residual<D>,
}

impl<D: Device> PerLayerInputs<D> {
    pub fn load(load: &mut Loader<D>, width: usize, vocabulary: usize) -> Result<Self> {
        let hidden = load.blocks.hidden;
        let columns = load.blocks.layers.len() * width;
        let mut linear =
            |name, shape, role| load.linear(&load.named(name), shape, role, Epilogue::Plain);
        let table = linear(
            "embed_tokens_per_layer",
            [vocabulary, columns],
            Role::Vocabulary,
        )?;
        let projection = linear(
            "per_layer_model_projection",
            [columns, hidden],
            Role::Sensitive { is_small: true },
        )?;
        let norm = load.scaled_norm(
            &load.named("per_layer_projection_norm.weight"),
            width,
            FRAC_1_SQRT_2,
        )?;
        Ok(Self {
            table,
            projection,
            // The same as dividing the projection by the root of its inputs first.
            norm: Norm {
                epsilon: norm.epsilon * hidden as f32,
                ..norm
            },
            width,
            columns,
            looked_up: load.device.alloc_tensor(load.rows, columns)?,
            projected: load.device.alloc_tensor(load.rows, columns)?,
        })
    }
}

impl<D: Device> PerLayerGate<D> {
    pub fn load(load: &mut Loader<D>, layer: &str, index: usize, width: usize) -> Result<Self> {
        let gate = load.find(
            &within(layer, "per_layer_input_gate"),
            [width, load.blocks.hidden],
            Role::Projection,
            false,
        )?;
        let norms = [Some(within(layer, "post_per_layer_input_norm")), None];
        Ok(Self {
            columns: index * width..(index + 1) * width,
            gate: load.adapted_whole(gate, Epilogue::Scale(load.blocks.activation))?,
            out: Residual::load(
                load,
                &within(layer, "per_layer_projection"),
                width,
                false,
                norms,
            )?,
        })
    }
}

impl<B: Backend> PerLayerInputs<B> {
    pub fn set(&mut self, backend: &mut B, tokens: &[u32], embedded: &B::Tensor) {
        backend.embed(
            &self.table,
            tokens,
            (self.width as f32).sqrt() * FRAC_1_SQRT_2,
            &mut self.looked_up,
        );
        backend.linear(
            embedded,
            None,
            &self.projection,
            self.columns,
            &mut self.projected,
        );
    }
}

impl<B: Backend> PerLayerGate<B> {
    pub fn add(
        &self,
        run: &mut Adapting<B>,
        scratch: &mut Scratch<B>,
        inputs: &PerLayerInputs<B>,
        kept: Option<&[u32]>,
    ) {
        let Scratch {
            x,
            wide,
            mixed,
            update,
            ..
        } = scratch;
        run.backend
            .select_columns(&inputs.looked_up, None, self.columns.clone(), wide);
        run.backend
            .select_columns(&inputs.projected, None, self.columns.clone(), mixed);
        run.backend.add(wide, mixed, Some(&inputs.norm));
        kept.into_iter()
            .for_each(|rows| run.backend.select_rows(wide, rows, mixed));
        let own = if kept.is_some() { mixed } else { wide };
        run.project(x, None, &self.gate, self.columns.len(), own);
        self.out.add(run, own, x, update);
    }
}
