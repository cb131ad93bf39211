use budget::Budget;
use clap::Args;
use engine::{Engine, Params};
use text::{Chat, EncodeOptions};

use crate::flags::{Attachments, EngineFlags, SamplingFlags, user_message};
use crate::{Outcome, terminal};

/// A base model seldom stops by itself.
const MAX_TOKENS: usize = 256;

#[derive(Args)]
pub struct Complete {
    #[command(flatten)]
    engine: EngineFlags,
    /// The text to continue; - reads it from standard input
    prompt: Option<String>,
    #[command(flatten)]
    attachments: Attachments,
    #[command(flatten)]
    sampling: SamplingFlags,
}

impl Complete {
    pub fn run(mut self) -> Outcome {
        // With --model, the only positional word is the prompt.
        let prompt = self.prompt.or_else(|| {
            self.engine
                .has_model_flag()
                .then(|| self.engine.model_tag.take())
                .flatten()
        });
        let prompt =
            match prompt.ok_or("no prompt is given; write `tokenmill complete MODEL PROMPT`")? {
                dash if dash == "-" => {
                    let text = std::io::read_to_string(std::io::stdin())
                        .map_err(|cause| format!("cannot read the prompt: {cause}"))?;
                    text.trim_start_matches('\u{feff}').into()
                }
                prompt => prompt,
            };
        let mut options = self.engine.options()?;
        let images = self.attachments.admit(&mut options)?;
        let engine = Engine::start(options)?;
        // A prompt that leaves no place for its images is a question about them.
        let is_question = !images.urls.is_empty()
            && engine
                .image_placeholder()
                .is_some_and(|placeholder| !prompt.contains(&placeholder));
        let chat = || Chat {
            messages: vec![user_message(images.urls.len(), &prompt)],
            add_generation_prompt: true,
            ..Chat::default()
        };
        let text = if is_question {
            engine.render(&chat(), &Budget::default())?
        } else {
            prompt
        };
        let params = Params {
            default_max_tokens: Some(MAX_TOKENS),
            ..self.sampling.params()
        };
        let encoding = EncodeOptions {
            add_special_tokens: !is_question,
            ..EncodeOptions::default()
        };
        let requests = engine.requests(
            vec![engine.prompt("prompt", &text, &images, &encoding)?.0],
            &params,
        )?;
        engine.run(requests, |output| terminal::print_generated(&output.text))?;
        terminal::print('\n');
        Ok(())
    }
}
