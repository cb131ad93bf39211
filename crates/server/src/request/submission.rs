//! What processing a request gives, whatever its protocol.

use engine::Request;
use text::ReasoningCounter;

use super::sampling::OutputOptions;

/// A request that is ready for the engine.
pub struct Submission {
    /// One for each sequence, prompt after prompt.
    pub requests: Vec<Request>,
    pub prompt_token_ids: Vec<Vec<u32>>,
    pub request_id: Option<String>,
    pub output_options: OutputOptions,
    pub lora_name: Option<String>,
    /// What each sequence starts from, if it may reason.
    pub reasoning_counter: Option<ReasoningCounter>,
}

impl Submission {
    pub fn new(
        requests: Vec<Request>,
        prompt_token_ids: Vec<Vec<u32>>,
        lora_name: Option<String>,
    ) -> Self {
        Self {
            requests,
            prompt_token_ids,
            request_id: None,
            output_options: OutputOptions::default(),
            lora_name,
            reasoning_counter: None,
        }
    }

    pub fn num_prompt_tokens(&self) -> usize {
        self.prompt_token_ids.iter().map(Vec::len).sum()
    }

    pub fn sequences_per_prompt(&self) -> usize {
        self.requests.len() / self.prompt_token_ids.len().max(1)
    }
}
