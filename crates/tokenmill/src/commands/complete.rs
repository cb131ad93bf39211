use clap::Args;
use engine::{Engine, Params};

use crate::flags::{EngineFlags, SamplingFlags};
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
    sampling: SamplingFlags,
}

impl Complete {
    pub fn run(mut self) -> Outcome {
        // With --model, the only positional word is the prompt.
        let prompt =
            self.prompt.or_else(|| self.engine.has_model_flag().then(|| self.engine.model_tag.take()).flatten());
        let prompt = match prompt.ok_or("no prompt is given; write `tokenmill complete MODEL PROMPT`")? {
            dash if dash == "-" => {
                let text = std::io::read_to_string(std::io::stdin())
                    .map_err(|cause| format!("cannot read the prompt: {cause}"))?;
                text.trim_start_matches('\u{feff}').into()
            }
            prompt => prompt,
        };
        let engine = Engine::start(self.engine.options()?)?;
        let params = Params { default_max_tokens: Some(MAX_TOKENS), ..self.sampling.params() };
        let requests = engine.requests(vec![engine.encode("prompt", &prompt, true)?], &params)?;
        engine.run(requests, |output| terminal::print_generated(&output.text))?;
        terminal::print('\n');
        Ok(())
    }
}
