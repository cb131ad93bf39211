//! The text side of a model: its tokenizer and chat template.

use std::sync::Arc;

use checkpoint::Folder;
use config::Options;
use ops::{Result, error};
use text::{ChatTemplate, Tokenizer};

use crate::diagnostics::Diagnostics;

pub struct TextProcessor {
    pub tokenizer: Option<Arc<Tokenizer>>,
    /// A model whose own template is broken still serves completions.
    pub template: Result<Option<ChatTemplate>>,
}

impl TextProcessor {
    /// Whether the model runs without this folder's tokenizer.
    pub fn is_skipped(folder: &Folder, options: &Options) -> bool {
        options.skip_tokenizer_init
            || options.tokenizer_optional && folder.expect_tokenizer().is_err()
    }

    pub fn load(folder: &Folder, options: &Options, diagnostics: &mut Diagnostics) -> Option<Self> {
        if Self::is_skipped(folder, options) {
            return Some(Self {
                tokenizer: None,
                template: Ok(None),
            });
        }
        let tokenizer = diagnostics.attempt(Tokenizer::load(folder))?;
        let mut template = match &options.chat_template {
            Some(source) => Ok(Some(
                diagnostics.attempt(ChatTemplate::new(source, &tokenizer))?,
            )),
            None => ChatTemplate::load(folder, &tokenizer),
        };
        match &mut template {
            Ok(Some(template)) => template.set_content_format(options.chat_template_content_format),
            Ok(None) => {}
            Err(error) => diagnostics.warning(error.clone()),
        }
        Some(Self {
            tokenizer: Some(Arc::new(tokenizer)),
            template,
        })
    }

    /// Warns of a tokenizer that can produce ids outside the model's vocabulary.
    pub fn check_vocab_size(&self, vocab_size: usize, diagnostics: &mut Diagnostics) {
        let Some(tokenizer) = &self.tokenizer else {
            return;
        };
        let num_tokens = tokenizer.id_limit();
        if num_tokens > vocab_size {
            diagnostics.warning(error!(
                "tokenizer-too-large",
                "the tokenizer has {num_tokens} tokens and the model only {vocab_size}, so \
                 prompts with the others will be refused; check that it is this model's tokenizer"
            ));
        }
    }
}
