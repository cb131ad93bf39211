//! The cases for CPU offload, CUDA graphs and the all-gather.

use ops::{Backend, Epilogue, Part, Projection, Result};

use super::harness::{Harness, dense_weight, random_values, whole_part};

impl<B: Backend> Harness<'_, B> {
    pub fn offload(&mut self) -> Result<()> {
        let width = 128;
        let rows = 3;
        let mut linears = Vec::new();
        for seed in 0..5 {
            let parts = vec![whole_part(dense_weight(
                [width; 2],
                random_values(width * width, seed),
            ))];
            linears.push(self.backend.load_linear(Projection {
                parts,
                epilogue: Epilogue::Plain,
                gather_output: false,
                max_rows: rows,
            })?);
        }
        let x = self.random(rows, width)?;
        let mut outs = Vec::new();
        for _ in 0..2 * linears.len() {
            outs.push(self.backend.alloc_tensor(rows, width)?);
        }
        // Nothing synchronizes in between, so that copies overlap GEMMs as they do in a step.
        for (linear, out) in linears.iter().cycle().zip(&mut outs) {
            self.backend.linear(&x, None, linear, width, out);
        }
        for out in &outs {
            self.record(out);
        }
        Ok(())
    }

    pub fn repeated_steps(&mut self) -> Result<()> {
        let vocab_size = 80;
        let width = 64;
        let rows = 24;
        let shard = self.backend.rank().shard_outputs(vocab_size);
        let weight = dense_weight([vocab_size, width], random_values(vocab_size * width, 1));
        let parts = vec![Part {
            weight: weight.rows(shard.clone()),
            bias: None,
            column: shard.start,
            first_input: 0,
            scale: 1.0,
        }];
        let table = self.backend.load_linear(Projection {
            parts,
            epilogue: Epilogue::Plain,
            gather_output: true,
            max_rows: rows,
        })?;
        let mut x = self.backend.alloc_tensor(rows, width)?;
        let mut out = self.backend.alloc_tensor(rows, vocab_size)?;
        for step in 0..5 {
            self.backend.embed(
                &table,
                &Vec::from_iter((0..rows as u32).map(|row| 3 * row + step)),
                1.0,
                &mut x,
            );
            self.backend.linear(&x, None, &table, vocab_size, &mut out);
            self.record(&out);
        }
        Ok(())
    }
}
