//! A vision encoder on a device: from an image's patches to the embeddings of its tokens.

use std::ops::Range;
use std::sync::Arc;

use ops::{BLOCK_TOKENS, Backend, Batch, CacheSpec, Device, KvCacheDtype, Result, Source};

use crate::graph::{
    Finder, ForwardContext, Graph, Interface, LoadOptions, LoraSlots, Program, Value,
};
use crate::patches::Work;
use crate::{EncoderStage, Patches, StepSize, Vision};

pub struct VisionTower<D: Device> {
    graph: Arc<Graph>,
    temporal_patch_size: usize,
    sliding_windows: Vec<Option<usize>>,
    program: Program<D>,
    /// The hidden states before each layer, and after the last.
    boundaries: Vec<Value>,
    /// One layer's keys and values.
    cache: D::Cache,
    /// The hidden states of all chunks, where an image has several.
    hidden_states: D::Tensor,
    encoder_cache: D::Tensor,
}

impl<D: Device> VisionTower<D> {
    pub fn load(device: &mut D, source: &dyn Source, vision: &Vision) -> Result<Self> {
        let graph = &vision.graph;
        let patches_per_token = vision.patches_per_token();
        let chunk_rows = vision.chunk_tokens() * patches_per_token;
        let image_rows = vision.max_image_tokens * patches_per_token;

        let finder = Finder::new(source, graph, vision.prefixes);
        let interface = Interface {
            local_input: Some(graph.input),
            outputs: vec![graph.output.value],
            ..Interface::default()
        };
        let options = LoadOptions {
            step: StepSize {
                rows: chunk_rows,
                logit_rows: 0,
            },
            first_cache: 0,
            family: "",
            adapters: &[],
            lora_slots: LoraSlots::default(),
            adaptable: 0..0,
        };
        let program = Program::load(device, &finder, &graph.nodes, &interface, &options)?;

        let mut num_blocks = image_rows.div_ceil(BLOCK_TOKENS);
        if vision.window().is_some() {
            // Each window begins a block, and at worst has one token.
            num_blocks =
                num_blocks.max(vision.chunk_tokens() * patches_per_token.div_ceil(BLOCK_TOKENS));
        }
        let spec = CacheSpec::new(
            &graph.caches,
            0..graph.caches.len(),
            device.rank(),
            KvCacheDtype::Auto,
        );
        let saved_rows = if image_rows > chunk_rows {
            image_rows
        } else {
            0
        };
        Ok(Self {
            graph: graph.clone(),
            temporal_patch_size: vision.temporal_patch_size,
            sliding_windows: vision.sliding_windows(),
            program,
            boundaries: (0..=graph.layers.len())
                .map(|layer| hidden_states_before(graph, layer))
                .collect(),
            cache: device.alloc_cache(&spec, num_blocks)?,
            hidden_states: device.alloc_local_tensor(saved_rows, vision.hidden_size())?,
            encoder_cache: device
                .alloc_local_tensor(vision.encoder_cache_size(), graph.output.width())?,
        })
    }

    pub fn encoder_cache(&self) -> &D::Tensor {
        &self.encoder_cache
    }
}

fn hidden_states_before(graph: &Graph, layer: usize) -> Value {
    let [hidden_states] = graph.live_values(layer)[..] else {
        unreachable!("a chunk saves only its hidden states between layers");
    };
    hidden_states
}

impl<B: Backend> VisionTower<B> {
    pub fn run(
        &mut self,
        backend: &mut B,
        patches: &Patches,
        EncoderStage { chunk, work }: EncoderStage,
    ) {
        let graph = self.graph.clone();
        let no_batch = Batch::default();
        let saved_rows = patches.is_chunked().then(|| patches.rows(chunk));
        match work {
            Work::Embed => {
                let pixel_values = patches.pixel_values(chunk, self.temporal_patch_size);
                backend.upload(
                    &pixel_values,
                    graph.input.width,
                    self.program.tensor(graph.input),
                );
                let context = ForwardContext {
                    patch_positions: &patches.positions(chunk),
                    ..ForwardContext::new(&no_batch)
                };
                self.program.run(backend, 0..graph.layer_start(0), context);
                self.save(backend, 0, saved_rows);
            }
            // A layer projects each chunk again, which costs less than keeping all their queries.
            Work::CacheKv(layer) | Work::Layer(layer) => {
                self.restore(backend, layer, saved_rows.clone());
                let stops_after_kv_write = matches!(work, Work::CacheKv(_));
                let batch = patches.batch(chunk, self.sliding_windows[layer].is_some());
                let context = ForwardContext {
                    cache: Some(&mut self.cache),
                    stops_after_kv_write,
                    ..ForwardContext::new(&batch)
                };
                self.program
                    .run(backend, graph.layers[layer].clone(), context);
                if !stops_after_kv_write {
                    self.save(backend, layer + 1, saved_rows);
                }
            }
            Work::Merge => {
                let num_layers = graph.layers.len();
                self.restore(backend, num_layers, saved_rows);
                let merger = graph.layer_start(num_layers)..graph.nodes.len();
                self.program
                    .run(backend, merger, ForwardContext::new(&no_batch));
                let embeddings = self.program.tensor(graph.output.value);
                backend.scatter_rows(
                    embeddings,
                    &patches.destinations(chunk),
                    &mut self.encoder_cache,
                );
            }
        }
    }

    fn save(&mut self, backend: &mut B, boundary: usize, rows: Option<Range<usize>>) {
        if let Some(rows) = rows {
            let moves = Vec::from_iter((0..).zip(rows.map(|row| row as u32)));
            let x = self.program.tensor(self.boundaries[boundary]);
            backend.scatter_rows(x, &moves, &mut self.hidden_states);
        }
    }

    fn restore(&mut self, backend: &mut B, boundary: usize, rows: Option<Range<usize>>) {
        if let Some(rows) = rows {
            let rows = Vec::from_iter(rows.map(|row| row as u32));
            let x = self.program.tensor(self.boundaries[boundary]);
            backend.select_rows(&self.hidden_states, &rows, x);
        }
    }
}
