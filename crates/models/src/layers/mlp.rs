//! A dense MLP.

use ops::{Backend, Device, Epilogue, Norm, Projection, Result, Role};

use super::{Residual, Scratch};
use crate::adapted::{Adapted, Adapting};
use crate::blocks::{Blocks, Up};
use crate::loader::{Affine, Loader, within};

pub struct Dense<D: Device> {
    pub up: Adapted<D>,
    pub down: Residual<D>,
    pub inner: usize,
}

impl<D: Device> Loader<'_, D> {
    /// The weights of the first half of an MLP.
    pub(super) fn up(&mut self, module: &str, inner: usize, up: Up) -> Result<Vec<Affine>> {
        let Blocks { hidden, biases, .. } = *self.blocks;
        let mut find = |name: &str, outputs| {
            self.find(
                &within(module, name),
                [outputs, hidden],
                Role::Projection,
                biases[2],
            )
        };
        Ok(match up {
            Up::Gated([gate, up]) => vec![find(gate, inner)?, find(up, inner)?],
            Up::Fused(name) => find(name, 2 * inner)
                .map(|fused| vec![fused.rows(0..inner), fused.rows(inner..2 * inner)])?,
            Up::Ungated(name) => vec![find(name, inner)?],
        })
    }

    pub(super) fn activated(&self, up: &[Affine]) -> Projection {
        self.shared(
            up,
            if up.len() == 2 {
                Epilogue::Gate
            } else {
                Epilogue::Activate
            }(self.blocks.activation),
        )
    }
}

impl<D: Device> Dense<D> {
    /// `norms` are its residual's.
    pub fn load(
        load: &mut Loader<D>,
        module: &str,
        inner: usize,
        norms: [Option<String>; 2],
    ) -> Result<Self> {
        let Blocks {
            biases, ref names, ..
        } = *load.blocks;
        let up = load.up(module, inner, names.up)?;
        let up = load.adapted(load.activated(&up), inner)?;
        Ok(Self {
            up,
            down: Residual::load(load, &within(module, names.down), inner, biases[2], norms)?,
            inner,
        })
    }
}

impl<B: Backend> Dense<B> {
    /// Its first half, into the wide tensor.
    pub fn raise(&self, run: &mut Adapting<B>, scratch: &mut Scratch<B>, norm: Option<&Norm<B>>) {
        run.project(&scratch.x, norm, &self.up, self.inner, &mut scratch.wide);
    }
}
