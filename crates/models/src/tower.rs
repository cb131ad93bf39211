//! From an image's patches to rows that the decoder takes in place of tokens.

use ops::{
    Activation, BLOCK_TOKENS, Backend, CacheSpec, Device, Epilogue, Float, LayerCacheSpec, Norm,
    Result, Role, Source,
};

use crate::loader::Loader;
use crate::patches::Work;
use crate::stack::Stack;
use crate::{Patches, Stage, Vision};

pub struct Tower<D: Device> {
    vision: Vision,
    embedding: D::Linear,
    stack: Stack<D>,
    final_norm: Norm<D>,
    /// Each with its number of outputs.
    merger: Vec<(D::Linear, usize)>,
    /// One layer's keys and values.
    cache: D::Cache,
    pixels: D::Tensor,
    /// The residual stream of all chunks, where an image has several.
    stream: D::Tensor,
    merged: [D::Tensor; 2],
    features: D::Tensor,
}

impl<D: Device> Tower<D> {
    /// `outputs` is the decoder's width.
    pub fn load(
        device: &mut D,
        source: &dyn Source,
        vision: &Vision,
        outputs: usize,
    ) -> Result<Self> {
        let blocks = &vision.blocks;
        let each = vision.token_patches();
        let tokens = vision.chunk_tokens();
        let rows = tokens * each;
        let all_rows = vision.max_image_tokens * each;
        let joined = blocks.hidden * each;
        let mut load = Loader::new(device, source, blocks, rows);
        load.is_tower = true;
        let shape = [blocks.hidden, vision.patch_values()];
        let embedding = load.linear(
            &load.named(blocks.names.embedding),
            shape,
            Role::Exact,
            Epilogue::Plain,
        )?;
        let stack = Stack::load(&mut load, None)?;
        let final_norm = load.final_norm()?;
        load.rows = tokens;
        let merger = vision.merger.iter().enumerate().map(|(index, &name)| {
            let (width, combine) = match index + 1 < vision.merger.len() {
                true => (joined, Epilogue::Activate(Activation::Gelu)),
                false => (outputs, Epilogue::Plain),
            };
            let module = if vision.holds_merger {
                load.named(name)
            } else {
                name.into()
            };
            Ok((
                load.linear(&module, [width, joined], Role::Projection, combine)?,
                width,
            ))
        });
        let merger = merger.collect::<Result<_>>()?;

        // Each window begins a block, and at worst has one token.
        let windowed = vision
            .window()
            .map_or(0, |_| tokens * each.div_ceil(BLOCK_TOKENS));
        let spec = CacheSpec::new(
            &[LayerCacheSpec::attention(vision.heads(), None)],
            0..1,
            device.rank(),
            Float::Bf16,
        );
        Ok(Self {
            cache: device.alloc_cache(&spec, all_rows.div_ceil(BLOCK_TOKENS).max(windowed))?,
            pixels: device.alloc_local_tensor(rows, vision.patch_values())?,
            stream: device
                .alloc_local_tensor(if all_rows > rows { all_rows } else { 0 }, blocks.hidden)?,
            merged: [
                device.alloc_tensor(tokens, joined.max(outputs))?,
                device.alloc_tensor(tokens, joined.max(outputs))?,
            ],
            features: device.alloc_local_tensor(vision.encoder_cache_size(), outputs)?,
            vision: vision.clone(),
            embedding,
            stack,
            final_norm,
            merger,
        })
    }

    pub fn features(&self) -> &D::Tensor {
        &self.features
    }
}

impl<B: Backend> Tower<B> {
    pub fn run(&mut self, backend: &mut B, patches: &Patches, Stage { chunk, work }: Stage) {
        let Self {
            vision,
            stack,
            cache,
            stream,
            ..
        } = self;
        let rows = patches.rows(chunk).map(|row| row as u32);
        if patches.is_chunked() && !matches!(work, Work::Embed) {
            backend.select_rows(
                stream,
                &rows.clone().collect::<Vec<_>>(),
                &mut stack.scratch.x,
            );
        }
        match work {
            Work::Embed => {
                backend.upload(
                    &patches.values(chunk, vision.frames),
                    vision.patch_values(),
                    &mut self.pixels,
                );
                backend.linear(
                    &self.pixels,
                    None,
                    &self.embedding,
                    vision.blocks.hidden,
                    &mut stack.scratch.x,
                );
                stack.add_positions(backend, patches.positions(chunk));
            }
            Work::Remember(layer) | Work::Layer(layer) => {
                let batch = &patches.batch(chunk, vision.blocks.layers[layer].window.is_some());
                stack.set_angles(backend, batch);
                // Projecting a chunk again costs less than keeping the queries of them all.
                stack.remember(backend, batch, cache, layer);
                if let Work::Layer(_) = work {
                    stack.finish(backend, batch, cache, layer, [None; 2]);
                }
            }
            Work::Merge => {
                backend.norm(
                    &stack.scratch.x,
                    &self.final_norm,
                    vision.token_patches(),
                    &mut self.merged[0],
                );
                for (linear, outputs) in &self.merger {
                    let [from, to] = &mut self.merged;
                    backend.linear(from, None, linear, *outputs, to);
                    self.merged.swap(0, 1);
                }
                backend.scatter_rows(
                    &self.merged[0],
                    &patches.destinations(chunk),
                    &mut self.features,
                );
            }
        }
        if patches.is_chunked() && matches!(work, Work::Embed | Work::Layer(_)) {
            backend.scatter_rows(
                &stack.scratch.x,
                &(0..).zip(rows).collect::<Vec<_>>(),
                stream,
            );
        }
    }
}
