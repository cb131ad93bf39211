//! A text model on a device: its graph, between the token embedding and the LM head.

use std::ops::Range;
use std::sync::Arc;

use ops::{Backend, Batch, Device, Epilogue, Float, Result, Source, Stored, bail};

use crate::draft_head::{DraftPass, DraftSections};
use crate::graph::{
    ForwardContext, Gemm, Ids, Input, Interface, LoadOptions, Module, Node, Op, Program, Rows,
    Value, Vector, Weight, prune,
};
use crate::{Architecture, StepSize, Task};

const LM_HEADS: [&str; 4] = ["lm_head", "language_model.lm_head", "embed_out", "head"];

pub fn stored_head(source: &dyn Source) -> Option<&'static str> {
    LM_HEADS.into_iter().find(|name| source.contains(name))
}

/// The weight that gives a language model's logits: its head, or the embedding that is tied to it.
pub fn head_table(model: &Architecture, source: &dyn Source) -> Result<Stored> {
    let table = if model.tie_word_embeddings && stored_head(source).is_none() {
        embedding_table(model, source)?
    } else {
        let head = model.finder(source).weight(&lm_head(model, source))?;
        if head.bias.is_some() {
            bail!(
                "not-for-this-model",
                "{} has an LM head with a bias, which cannot serve as a classifier; run it with --runner generate",
                model.family
            );
        }
        head.weight
    };
    let Some(scale) = model.logit_scale else {
        return Ok(table);
    };
    Ok(Stored::dense(
        [table.spec.outputs, table.spec.inputs],
        Float::F32,
        move |rows| {
            Ok(table
                .rows(rows)
                .values()?
                .into_iter()
                .map(|value| value * scale)
                .collect())
        },
    ))
}

pub fn embedding_table(model: &Architecture, source: &dyn Source) -> Result<Stored> {
    Ok(model
        .finder(source)
        .weight(&embed_tokens(model, source))?
        .weight)
}

fn table(model: &Architecture, module: Module) -> Weight {
    module.table(model.vocab_size, model.hidden_size())
}

fn lm_head(model: &Architecture, source: &dyn Source) -> Weight {
    table(
        model,
        Module::root().at(stored_head(source).unwrap_or(LM_HEADS[0])),
    )
}

/// Gives nothing if the embedding serves as it is.
fn own_lm_head(model: &Architecture, source: &dyn Source) -> Option<Weight> {
    let head = lm_head(model, source);
    if !model.tie_word_embeddings {
        return Some(head);
    }
    let module = head.linear.module;
    model.finder(source).contains(&module.at("bias")).then(|| {
        let mut tied = embed_tokens(model, source);
        tied.linear.bias_module = Some(module);
        tied
    })
}

fn embed_tokens(model: &Architecture, source: &dyn Source) -> Weight {
    let module = Module::model().at_any(model.embedding);
    // Of a tied pair, some exports keep only the head.
    let has_only_head = stored_head(source).is_some() && !model.finder(source).contains(&module);
    if model.tie_word_embeddings && has_only_head {
        lm_head(model, source)
    } else {
        table(model, module)
    }
}

pub struct Decoder<D: Device> {
    pub program: Program<D>,
    sections: Sections,
    draft_sections: Option<DraftSections>,
    interface: Interface,
    /// The logits or, in a pooling model, the hidden states after the final norm.
    result: Option<Value>,
    /// Whether the last call of `layers` kept any row.
    has_rows: bool,
}

/// The program's nodes, by the call that runs them.
#[derive(Default)]
struct Sections {
    embed: Range<usize>,
    all_rows: Range<usize>,
    wanted_rows: Range<usize>,
    head: Range<usize>,
}

/// Adds a section's nodes, and gives their indices.
pub(crate) fn append(
    nodes: &mut Vec<Node>,
    section: impl IntoIterator<Item = Node>,
) -> Range<usize> {
    let start = nodes.len();
    nodes.extend(section);
    start..nodes.len()
}

impl<D: Device> Decoder<D> {
    pub fn load(
        device: &mut D,
        source: &dyn Source,
        model: &Architecture,
        step: StepSize,
    ) -> Result<Self> {
        let graph = &*model.graph;
        let part = &model.part;
        let draft_head = model.draft_head.as_deref();
        let mut num_values = draft_head.map_or(graph, |head| &head.graph).num_values;
        // The cap is applied first, in the GEMM, so it is divided by the scale that follows.
        let cap = model
            .logit_cap
            .map(|cap| cap / model.logit_scale.unwrap_or(1.0));
        let epilogue = cap.map_or(Epilogue::Plain, Epilogue::SoftCap);
        let gemm = |weight| Arc::new(Gemm::column_parallel(vec![weight], epilogue));
        let embedding = gemm(embed_tokens(model, source));

        let mut nodes = Vec::new();
        let mut sections = Sections::default();
        let mut interface = Interface::default();
        let inputs = graph.live_values(part.layers.start);
        if part.has_embedding {
            sections.embed = append(&mut nodes, embed_nodes(model, embedding.clone()));
        } else {
            interface.inputs.clone_from(&inputs);
        }

        let (layers, num_tapped) = match draft_head {
            Some(head) => head.tap(graph),
            None => (graph.layer_nodes(part.layers.clone()).to_vec(), 0),
        };
        let mut result = None;
        let mut draft_sections = None;
        if part.has_head {
            let mut hidden_states = graph.output.clone();
            if !layers.is_empty() {
                let pruned = prune(
                    &layers,
                    &inputs,
                    hidden_states.value,
                    num_tapped,
                    &mut num_values,
                );
                sections.all_rows = append(&mut nodes, pruned.all_rows);
                sections.wanted_rows = append(&mut nodes, pruned.wanted_rows);
                hidden_states.value = pruned.output;
            }
            interface.outputs = vec![hidden_states.value];
            let mut lm_head = None;
            let head = if model.task != Task::Generate {
                pooling_nodes(&hidden_states, num_values)
            } else {
                let table = own_lm_head(model, source).map_or(embedding.clone(), gemm);
                lm_head = Some(table.clone());
                let nodes = logit_nodes(table, &hidden_states, &mut num_values);
                scale_logits(nodes, model.logit_scale)
            };
            result = Some(head.last().map_or(hidden_states.value, |node| node.output));
            sections.head = append(&mut nodes, head);
            if let (Some(head), Some(lm_head)) = (draft_head, lm_head) {
                // A head may read them again after any of its passes.
                interface.outputs.push(head.tapped);
                draft_sections =
                    Some(head.append_to(&mut nodes, embedding, lm_head, &mut num_values));
            }
        } else {
            sections.all_rows = append(&mut nodes, layers);
            interface.outputs = graph.live_values(part.layers.end);
        }

        let options = LoadOptions {
            step,
            first_cache: model.caches().start,
            family: model.family,
            adapters: &model.adapters,
            lora_slots: model.lora_slots,
            adaptable: sections.all_rows.start..sections.all_rows.end.max(sections.wanted_rows.end),
        };
        let program = Program::load(device, &model.finder(source), &nodes, &interface, &options)?;
        Ok(Self {
            program,
            sections,
            draft_sections,
            interface,
            result,
            has_rows: true,
        })
    }
}

fn embed_nodes(model: &Architecture, table: Arc<Gemm>) -> Vec<Node> {
    let graph = &model.graph;
    let embed = Op::Embed {
        table,
        ids: Ids::Tokens,
        scale: model.embedding_scale,
    };
    let mut nodes = vec![
        Node::new(embed, Vec::new(), graph.input),
        Node::new(Op::ScatterMmEmbeddings, Vec::new(), graph.input),
    ];
    nodes.extend_from_slice(&graph.nodes[..graph.layer_start(0)]);
    nodes
}

pub(crate) fn logit_nodes(
    lm_head: Arc<Gemm>,
    hidden_states: &Input,
    num_values: &mut usize,
) -> Vec<Node> {
    let first_id = *num_values;
    *num_values += 2;
    let selected = Value {
        id: first_id,
        ..hidden_states.value
    };
    let logits = Value {
        id: first_id + 1,
        width: lm_head.width,
        rows: Rows::Logits,
    };
    let normed = Input {
        value: selected,
        norm: hidden_states.norm.clone(),
    };
    vec![
        Node::new(Op::SelectRows, vec![hidden_states.value.into()], selected),
        Node::new(Op::Linear(lm_head), vec![normed], logits),
    ]
}

fn scale_logits(mut nodes: Vec<Node>, scale: Option<f32>) -> Vec<Node> {
    if let Some(value) = scale {
        let logits = nodes[1].output;
        nodes.push(Node::new(
            Op::Scale(Vector::Constant { len: 1, value }),
            Vec::new(),
            logits,
        ));
    }
    nodes
}

fn pooling_nodes(hidden_states: &Input, id: usize) -> Vec<Node> {
    if hidden_states.norm.is_none() {
        return Vec::new();
    }
    let normed = Value {
        id,
        ..hidden_states.value
    };
    vec![Node::new(
        Op::Norm { merge: 1 },
        vec![hidden_states.clone()],
        normed,
    )]
}

impl<B: Backend> Decoder<B> {
    pub fn embed(&mut self, backend: &mut B, batch: &Batch, mm_embeddings: Option<&B::Tensor>) {
        let context = ForwardContext {
            mm_embeddings,
            ..ForwardContext::new(batch)
        };
        self.program
            .run(backend, self.sections.embed.clone(), context);
    }

    pub fn layers(&mut self, backend: &mut B, batch: &Batch, cache: &mut B::Cache, wanted: &[u32]) {
        let context = ForwardContext {
            cache: Some(&mut *cache),
            selected_rows: wanted,
            ..ForwardContext::new(batch)
        };
        self.program
            .run(backend, self.sections.all_rows.clone(), context);
        self.has_rows = !wanted.is_empty();
        if !self.has_rows || self.sections.wanted_rows.is_empty() {
            return;
        }
        let narrowed = (wanted.len() < batch.row_count()).then(|| batch.select_rows(wanted));
        let context = ForwardContext {
            cache: Some(cache),
            selected_rows: wanted,
            ..ForwardContext::new(narrowed.as_ref().unwrap_or(batch))
        };
        self.program
            .run(backend, self.sections.wanted_rows.clone(), context);
    }

    /// Runs the head on some of the rows that came out of the layers.
    pub fn head(&mut self, backend: &mut B, rows: &[u32]) -> &mut B::Tensor {
        let batch = Batch::default();
        let context = ForwardContext {
            selected_rows: rows,
            ..ForwardContext::new(&batch)
        };
        self.program
            .run(backend, self.sections.head.clone(), context);
        self.program
            .tensor(self.result.expect("only the last stage has the head"))
    }

    pub fn draft(
        &mut self,
        backend: &mut B,
        pass: &DraftPass,
        cache: &mut B::Cache,
    ) -> Option<&mut B::Tensor> {
        let sections = self.draft_sections.as_ref()?;
        sections.run(&mut self.program, backend, pass, cache)
    }

    pub fn download_final_states(&mut self, backend: &mut B, values: &mut Vec<f32>) {
        if self.has_rows {
            let states = self.head(backend, &[]);
            backend.download(states, values);
        }
    }

    pub fn upload_inputs(&mut self, backend: &mut B, mut values: &[f32]) {
        let width: usize = self.interface.inputs.iter().map(|input| input.width).sum();
        let rows = values.len() / width;
        for &input in &self.interface.inputs {
            let (own, rest) = values.split_at(rows * input.width);
            backend.upload(own, input.width, self.program.tensor(input));
            values = rest;
        }
    }

    pub fn download_outputs(&mut self, backend: &mut B, values: &mut Vec<f32>) {
        for &output in &self.interface.outputs {
            backend.download(self.program.tensor(output), values);
        }
    }
}
