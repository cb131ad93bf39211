//! Multi-token prediction (MTP; DeepSeek-V3, arXiv:2412.19437): one more layer, on a projection of
//! the model's last hidden states and the next token's embedding.
//!
//! Where a checkpoint has several MTP layers, the first drafts every token.

use std::sync::Arc;

use checkpoint::Config;
use ops::Result;

use crate::Architecture;
use crate::draft_head::{DraftHead, Tap};
use crate::graph::{Builder, Layer, Module, Node, NormConfig, Op, Value};

/// The keys with which a config may say that there is no head.
const COUNT_KEYS: [&str; 2] = ["num_nextn_predict_layers", "mtp_num_hidden_layers"];

/// Where a family's checkpoints keep the head.
pub struct Mtp {
    pub enorm: Module,
    pub hnorm: Module,
    pub eh_proj: Module,
    pub layer: Module,
    pub final_norm: Option<Module>,
    /// Whether the next draft token starts from the hidden states after the final norm.
    pub recycles_normed: bool,
    /// Absent where it shares the model's.
    pub lm_head: Option<Module>,
}

impl Mtp {
    /// All within one layer, which is how DeepSeek names them.
    pub fn within(layer: Module, final_norm: &str) -> Self {
        Self {
            enorm: layer.at("enorm"),
            hnorm: layer.at("hnorm"),
            eh_proj: layer.at("eh_proj"),
            final_norm: Some(layer.at(final_norm)),
            layer,
            recycles_normed: true,
            lm_head: None,
        }
    }

    /// The layer that follows the model's own.
    pub fn after_layers(num_layers: usize, final_norm: &str) -> Self {
        Self::within(Module::model().at("layers").at(num_layers), final_norm)
    }

    pub fn deepseek(num_layers: usize) -> Self {
        Self::after_layers(num_layers, "shared_head.norm")
    }

    /// In GGUF it has DeepSeek's names.
    pub fn qwen(num_layers: usize) -> Self {
        let module = |name: &str, in_gguf: &str| {
            Module::root().at_any(&[
                &format!("mtp.{name}"),
                &format!("model.mtp.{name}"),
                &format!("model.layers.{num_layers}{in_gguf}"),
            ])
        };
        Self {
            enorm: module("pre_fc_norm_embedding", ".enorm"),
            hnorm: module("pre_fc_norm_hidden", ".hnorm"),
            eh_proj: module("fc", ".eh_proj"),
            layer: module("layers.0", ""),
            final_norm: Some(module("norm", ".shared_head.norm")),
            recycles_normed: true,
            lm_head: None,
        }
    }

    /// Gives a model this head, unless its config says that it has none. `record` records the
    /// layer, which has the settings of the model's layer `like_layer`.
    pub fn add_to(
        self,
        mut model: Architecture,
        config: &Config,
        norm: NormConfig,
        like_layer: usize,
        record: impl FnOnce(&mut Builder, &Layer, Value) -> Result<Value>,
    ) -> Result<Architecture> {
        let is_zero = |key| config.raw(key).is_some_and(|count| count == 0);
        if COUNT_KEYS.into_iter().any(is_zero) {
            return Ok(model);
        }
        let target = &model.graph;
        let width = model.hidden_size();
        let mut b = Builder::draft_head(target, width);
        let tapped = b.external(width);
        let tap = Tap {
            before: target.nodes.len(),
            node: Node::new(Op::Norm { merge: 1 }, vec![target.output.clone()], tapped),
        };
        let hidden_states = b.external(width);
        let output = b.draft_layers(|b| {
            let both = b.concat(&[b.input(), hidden_states]);
            let norms = vec![
                (0..width, norm.at(self.enorm, width)),
                (width..2 * width, norm.at(self.hnorm, width)),
            ];
            b.norm_columns(norms, both);
            let x = b.linear(self.eh_proj.clone().into(), both, width);
            let x = record(b, &Layer::new(self.layer, like_layer), x)?;
            Ok(match self.final_norm {
                Some(module) if self.recycles_normed => b.norm(norm.apply(module, x)).into(),
                Some(module) => norm.apply(module, x),
                None => x.into(),
            })
        })?;
        let lm_head = self
            .lm_head
            .map(|module| module.table(model.vocab_size, width));
        model.mtp_head = Some(Arc::new(DraftHead {
            recycled: output.value,
            graph: b.finish(output),
            taps: vec![tap],
            tapped,
            target_states: hidden_states,
            hidden_states,
            embedding: None,
            lm_head,
            marker: self.eh_proj,
        }));
        Ok(model)
    }
}
