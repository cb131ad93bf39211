//! `complete`: one text completion.

use std::io::Read;

use budget::Budget;
use clap::Args;
use engine::{Engine, Params};
use text::{Chat, EncodeOptions};

use crate::flags::{Attachments, EngineFlags, SamplingFlags, user_message};
use crate::{CommandResult, terminal};

/// A base model seldom stops by itself.
const DEFAULT_MAX_TOKENS: usize = 256;

#[derive(Args)]
pub struct CompleteArgs {
    #[command(flatten)]
    engine: EngineFlags,
    /// The text to complete. `-` reads it from standard input
    prompt: Option<String>,
    #[command(flatten)]
    attachments: Attachments,
    #[command(flatten)]
    sampling: SamplingFlags,
}

impl CompleteArgs {
    fn take_prompt(&mut self) -> Result<String, String> {
        let mut prompt = self.prompt.take();
        // With --model, the only positional argument is the prompt.
        if prompt.is_none() && self.engine.has_model_flag() {
            prompt = self.engine.model_tag.take();
        }
        let prompt = prompt.ok_or("no prompt is given; write `tokenmill complete MODEL PROMPT`")?;
        if prompt != "-" {
            return Ok(prompt);
        }
        let mut bytes = Vec::new();
        std::io::stdin()
            .read_to_end(&mut bytes)
            .map_err(|cause| format!("cannot read the prompt: {cause}"))?;
        checkpoint::decode_text("the prompt", bytes).map_err(|error| error.message)
    }

    pub fn run(mut self) -> CommandResult {
        let prompt = self.take_prompt()?;
        let mut options = self.engine.options()?;
        let images = self.attachments.prepare(&mut options)?;
        let engine = Engine::start(options)?;
        // A prompt with images but no image placeholder is sent as a chat message about them.
        let is_chat = !images.urls.is_empty()
            && engine
                .image_placeholder()
                .is_some_and(|placeholder| !prompt.contains(&placeholder));
        let text = if is_chat {
            let chat = Chat {
                messages: vec![user_message(images.urls.len(), &prompt)],
                add_generation_prompt: true,
                ..Chat::default()
            };
            engine.render(&chat, &Budget::default())?
        } else {
            prompt
        };
        let params = Params {
            default_max_tokens: Some(DEFAULT_MAX_TOKENS),
            ..self.sampling.params()
        };
        let encoding = EncodeOptions {
            add_special_tokens: !is_chat,
            ..EncodeOptions::default()
        };
        let (prompt, _) = engine.prompt("prompt", &text, &images, &encoding)?;
        let requests = engine.requests(vec![prompt], &params)?;
        engine.run(requests, |output| terminal::print_generated(&output.text))?;
        terminal::print('\n');
        Ok(())
    }
}
