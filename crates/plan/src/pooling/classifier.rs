//! The pooler of a sequence classifier or a cross-encoder: its head, activation and pair layout.

use checkpoint::Config;
use config::Options;
use ops::{Result, bail, error};

use super::files::{Origin, PoolerFiles};
use super::format::Layout;
use super::modules::class_name;
use super::sentence_transformers::MODULES;
use super::token_head::{TokenHead, difference};
use super::{Dense, PoolerActivation};
use crate::diagnostics::Diagnostics;

impl PoolerFiles {
    pub(super) fn add_classifier(&mut self, origin: &Origin, is_gguf_reranker: bool) -> Result<()> {
        let Origin {
            config,
            model,
            source,
            ..
        } = *origin;
        if self.token_head.is_none() {
            self.token_head = TokenHead::from_config(config, model, source)?;
        }
        if self.st_config.gives_logits && self.token_head.is_none() {
            bail!(
                "bad-config",
                "sentence_bert_config.json has the task text-generation, so {MODULES} needs a \
                 LogitScore"
            );
        }
        let id2label = config.section("id2label")?.unwrap_or_default();
        if let Some(head) = &self.token_head {
            if self.pooler.modes.len() > 1 {
                bail!(
                    "bad-config",
                    "a classifier made of tokens cannot follow several kinds of pooling"
                );
            }
            self.pooler.width = head.label_count();
        } else {
            let num_labels = if id2label.entries().is_empty() {
                config.or("num_labels", 2)?
            } else {
                id2label.entries().len()
            };
            for (index, module) in model.classifier.iter().enumerate() {
                let is_last = index + 1 == model.classifier.len();
                self.add_dense(
                    source,
                    module,
                    if is_last {
                        num_labels
                    } else {
                        self.pooler.hidden_size
                    },
                    !is_last,
                )?;
            }
        }
        // llama.cpp ranks by the first label's share of a softmax over "yes" and "no".
        if is_gguf_reranker
            && self.pooler.width == 2
            && let Some(Dense { weight, bias, .. }) = self.dense.last_mut()
        {
            *weight = difference(weight, 0, 1);
            *bias = bias.as_ref().map(|bias| difference(bias, 0, 1));
            self.pooler.width = 1;
        }
        let label = |id: usize| id2label.or(&id.to_string(), format!("LABEL_{id}"));
        self.pooler.labels = (0..self.pooler.width).map(label).collect::<Result<_>>()?;
        self.choose_activation(config)
    }

    fn choose_activation(&mut self, config: &Config) -> Result<()> {
        let newer = config
            .section("sentence_transformers")?
            .unwrap_or_default()
            .get::<String>("activation_fn")?;
        let older = config.get("sbert_ce_default_activation_function")?;
        let activation_fn = self
            .st_config
            .activation_fn
            .clone()
            .or(newer)
            .or(older)
            .unwrap_or_default();
        let problem_type = config.or("problem_type", String::new())?;
        let is_independent = self.pooler.width == 1 || problem_type == "multi_label_classification";
        self.pooler.activation = if is_independent {
            PoolerActivation::Sigmoid
        } else {
            PoolerActivation::Softmax
        };
        self.pooler.use_activation = true;
        match class_name(&activation_fn) {
            "" => self.pooler.use_activation = problem_type != "regression",
            "Identity" => self.pooler.use_activation = false,
            "Sigmoid" => self.pooler.activation = PoolerActivation::Sigmoid,
            "Softmax" => {}
            _ => bail!(
                "bad-config",
                "the model's activation_fn is {activation_fn:.80?}, but must be Identity, Sigmoid \
                 or Softmax; change it in config_sentence_transformers.json"
            ),
        }
        Ok(())
    }

    /// Templates in Jinja need the tokenizer, and replace this layout in [`Self::for_tokenizer`].
    pub(super) fn choose_pair_layout(
        &mut self,
        origin: &Origin,
        options: &Options,
        diagnostics: &mut Diagnostics,
    ) -> Result<()> {
        let config = origin.config;
        // `use_pad_token` is the older name of `use_sep_token`.
        let use_pad_token = config.get("use_pad_token")?;
        let use_sep_token = config.or("use_sep_token", self.token_head.is_none())?;
        if !use_pad_token.unwrap_or(use_sep_token) {
            self.pooler.format.layout = Layout::Concatenated;
        }
        if let Some(template) = config
            .get("rerank_template")?
            .filter(|_| origin.folder.is_gguf())
        {
            self.pooler.format.layout = Layout::Placeholders(template);
        }
        let has_template =
            options.chat_template.is_some() || self.st_config.chat_template_kwargs.is_some();
        if config.is_on("is_original_qwen3_reranker") && !has_template {
            let warning = error!(
                "no-chat-template",
                "this reranker was trained with a prompt around each pair, and scores poorly \
                 without it; give vLLM's qwen3_reranker.jinja with --chat-template"
            );
            diagnostics.warning(warning);
        }
        Ok(())
    }
}
