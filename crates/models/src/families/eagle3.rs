//! EAGLE-3 (Li et al., arXiv:2503.01840): a draft head in a checkpoint of its own. It is a Llama
//! layer on the next token's embedding and on a projection of the model's hidden states at three
//! depths, and it may have a smaller vocabulary.

use checkpoint::Config;
use ops::{Result, Source, bail};

use super::llama::{self, LlamaConfig};
use crate::Architecture;
use crate::draft_head::{DraftHead, Tap};
use crate::graph::{Builder, Layer, Module, Value};
use crate::nn::{self, QkNorm};

const AUX_LAYERS_KEY: &str = "eagle_aux_hidden_state_layer_ids";

/// The config of an EAGLE-3 head, in SpecForge's layout or in that of `speculators`.
pub struct Eagle3Config {
    config: Config,
    /// What describes its layers.
    layer: Config,
    is_speculators: bool,
}

impl Eagle3Config {
    /// Within a model's weights, the head's are named as if they were in this module.
    pub const MODULE: &str = "eagle3";

    /// Gives nothing for the config of anything else, or of a head with other layers than Llama's.
    pub fn read(config: &Config) -> Result<Option<Self>> {
        let algorithm = config.get::<String>("speculators_model_type")?;
        let classes = config.one_or_many::<String>("architectures")?;
        let is_eagle3 = match &algorithm {
            Some(algorithm) => algorithm == "eagle3",
            // The paper's own heads are named as a plain Llama.
            None if classes == ["LlamaForCausalLM"] => config.mentions("draft_vocab_size"),
            None => classes.iter().any(|class| class.contains("Eagle3")),
        };
        if !is_eagle3 {
            return Ok(None);
        }
        let layer = config.section("transformer_layer_config")?;
        let layer = layer.unwrap_or_else(|| config.clone());
        Ok((!layer.is_on("kv_lora_rank")).then(|| Self {
            config: config.clone(),
            layer,
            is_speculators: algorithm.is_some(),
        }))
    }

    /// A switch that may also be under `eagle_config`.
    fn flag(&self, key: &str, default: bool) -> Result<bool> {
        let nested = self.config.section("eagle_config")?.unwrap_or_default();
        nested.or(key, self.config.or(key, default)?)
    }

    /// The model's layers whose inputs it reads. The number of layers stands for the last's output.
    fn aux_layers(&self, num_layers: usize) -> Result<Vec<usize>> {
        let nested = self.config.section("eagle_config")?.unwrap_or_default();
        let ids = |config: &Config, offset: usize| -> Result<Vec<usize>> {
            let ids: Vec<u32> = config.or(AUX_LAYERS_KEY, Vec::new())?;
            Ok(ids.iter().map(|&id| id as usize + offset).collect())
        };
        let mut layers = ids(&self.config, 0)?;
        if layers.is_empty() {
            // SpecForge names the layers whose outputs it reads.
            layers = ids(&nested, 1)?;
        }
        if layers.is_empty() {
            layers = vec![2, num_layers / 2, num_layers.saturating_sub(3)];
        }
        layers.sort_unstable();
        if layers.len() > ops::MAX_STREAMS || layers.iter().any(|&layer| layer > num_layers) {
            bail!(
                "draft-mismatch",
                "it reads the hidden states before layers {layers:?}, and the model has \
                 {num_layers} layers; choose a head that was trained for this model"
            );
        }
        Ok(layers)
    }

    /// `source` has its tensors under [`Self::MODULE`]. The model must have one residual stream.
    pub fn build(&self, model: &Architecture, source: &dyn Source) -> Result<DraftHead> {
        let root = Module::root().at(Self::MODULE);
        let has = |name: &str| source.contains(&format!("{}.{name}", Self::MODULE));
        let mut c = LlamaConfig::read(&self.layer)?;
        c.read_sliding_windows(&self.layer, |_| false)?;
        if has("midlayer.self_attn.q_norm") || has("layers.0.self_attn.q_norm") {
            c.attention.qk_norm = QkNorm::per_head(c.norm);
        }
        let width = c.hidden_size;
        let target_width = self.config.or("target_hidden_size", width)?;
        let draft_vocab_size = self.config.or("draft_vocab_size", c.vocab_size)?;
        let has_embedding = has("embed_tokens") && c.vocab_size >= model.vocab_size;
        let has_lm_head = has("lm_head") || draft_vocab_size != model.vocab_size;
        if target_width != model.hidden_size()
            || width != target_width && !(has_embedding && has_lm_head)
        {
            bail!(
                "draft-mismatch",
                "it is {width} wide and reads hidden states of {target_width}, and the model's \
                 are {}; choose a head that was trained for this model",
                model.hidden_size()
            );
        }

        let mut b = Builder::draft_head(&model.graph, width);
        if !self.flag("use_aux_hidden_state", true)? {
            return Err(self.config.invalid("use_aux_hidden_state", "true"));
        }
        let aux_layers = self.aux_layers(model.num_layers())?;
        let tapped = b.external(aux_layers.len() * target_width);
        let taps = taps(model, &aux_layers, tapped);
        let target_states = b.external(tapped.width);
        if self.flag("norm_before_fc", false)? {
            let norm = c.norm.at(root.at("input_norm"), tapped.width);
            b.norm_columns(vec![(0..tapped.width, norm)], target_states);
        }
        if self.flag("fc_norm", false)? {
            let norms = (0..aux_layers.len()).map(|index| {
                let norm = c.norm.at(root.at("fc_norm").at(index), target_width);
                (index * target_width..(index + 1) * target_width, norm)
            });
            b.norm_columns(norms.collect(), target_states);
        }
        let hidden_states = b.linear(root.linear("fc"), target_states, width);

        let norm_before_residual = self.flag("norm_before_residual", self.is_speculators)?;
        let norm_output = self.flag("norm_output", false)?;
        let output = b.draft_layers(|b| {
            let first = Layer::new(root.at_any(&["layers.0", "midlayer"]), 0);
            let mut x = first_layer(b, &first, hidden_states, &c, norm_before_residual)?;
            for index in 1..c.num_layers {
                x = llama::layer(b, &Layer::new(root.at("layers").at(index), index), x, &c)?;
            }
            let normed = c.norm.apply(root.at("norm"), x);
            Ok(if norm_output {
                b.norm(normed).into()
            } else {
                normed
            })
        })?;
        Ok(DraftHead {
            recycled: output.value,
            graph: b.finish(output),
            taps,
            tapped,
            target_states,
            hidden_states,
            embedding: has_embedding.then(|| root.at("embed_tokens").table(c.vocab_size, width)),
            lm_head: has_lm_head.then(|| root.at("lm_head").table(draft_vocab_size, width)),
            marker: root.at("fc"),
        })
    }
}

/// Copies the inputs of these layers into `tapped`, side by side.
fn taps(model: &Architecture, layers: &[usize], tapped: Value) -> Vec<Tap> {
    let tap = |(index, &layer): (usize, &usize)| Tap {
        before: model.graph.layer_start(layer),
        node: Builder::concat_node(model.graph.layer_inputs[layer], index, tapped),
    };
    layers.iter().enumerate().map(tap).collect()
}

/// Its attention reads the embedding and the hidden states side by side.
fn first_layer(
    b: &mut Builder,
    layer: &Layer,
    hidden_states: Value,
    c: &LlamaConfig,
    norm_before_residual: bool,
) -> Result<Value> {
    let embeddings = b.norm(c.norm.apply(layer.at("input_layernorm"), b.input()));
    let normed = b.norm(c.norm.apply(layer.at("hidden_norm"), hidden_states));
    let both = b.concat(&[embeddings, normed]);
    let self_attn = layer.at("self_attn");
    let h = nn::attention(b, &self_attn, &both.into(), &c.attention_of(layer))?;
    let x = if norm_before_residual {
        normed
    } else {
        hidden_states
    };
    b.linear_add(self_attn.linear("o_proj"), h, x);
    Ok(llama::mlp_block(b, layer, x, c))
}
