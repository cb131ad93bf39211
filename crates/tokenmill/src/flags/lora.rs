//! Flags for LoRA adapters.

use checkpoint::Adapter;
use clap::Args;
use engine::{Error, Options};
use serde_json::Value;

use super::memory::env_flag;
use super::values::count;

#[derive(Args)]
#[command(next_help_heading = "LoRA")]
pub struct LoraFlags {
    /// Plan slots for the adapters that are loaded at run time, with
    /// VLLM_ALLOW_RUNTIME_LORA_UPDATING=1. --lora-modules implies it
    #[arg(long)]
    enable_lora: bool,
    /// LoRA adapters, as PEFT folders, GGUF files or Hub names. A request selects one by giving
    /// NAME as its model
    #[arg(long, value_name = "NAME=DIR", num_args = 1.., value_parser = lora_module)]
    lora_modules: Vec<LoraModulePath>,
    /// The number of slots, and so of adapters loaded at run time that can share a batch. Others
    /// wait their turn. The default is 1
    #[arg(long, value_name = "N", value_parser = count::<1024>)]
    max_loras: Option<usize>,
    /// The highest rank that a slot has room for. The default is 16
    #[arg(long, value_name = "RANK", value_parser = count::<{ Adapter::MAX_RANK as u64 }>)]
    max_lora_rank: Option<usize>,
    /// Python's requests bring their adapters, whatever the environment says.
    #[arg(skip)]
    pub is_in_process: bool,
}

#[derive(Clone)]
struct LoraModulePath {
    name: String,
    path: String,
}

fn lora_module(text: &str) -> Result<LoraModulePath, &'static str> {
    let json = text.parse::<Value>().unwrap_or_default();
    let from_json = json["name"].as_str().zip(json["path"].as_str());
    match from_json.or(text.split_once('=')) {
        Some((name, path)) if !name.is_empty() && !path.is_empty() => Ok(LoraModulePath {
            name: name.into(),
            path: path.into(),
        }),
        _ => Err(r#"expected NAME=DIR, or {"name": …, "path": …}"#),
    }
}

pub fn allows_lora_updating() -> bool {
    env_flag("VLLM_ALLOW_RUNTIME_LORA_UPDATING")
}

impl LoraFlags {
    pub fn apply(self, options: Options) -> Result<Options, Error> {
        Ok(Options {
            max_loras: self.num_slots(),
            max_lora_rank: self.max_lora_rank.unwrap_or(Options::MAX_LORA_RANK),
            adapters: self.adapters()?,
            ..options
        })
    }

    /// Slots take memory, so there are none unless something can fill them.
    fn num_slots(&self) -> usize {
        let is_enabled = self.enable_lora || !self.lora_modules.is_empty();
        if is_enabled && (self.is_in_process || allows_lora_updating()) {
            return self.max_loras.unwrap_or(1);
        }
        if self.enable_lora && self.lora_modules.is_empty() {
            tracing::info!(
                "notice: --enable-lora has no effect without --lora-modules or \
                 VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
            );
        }
        let sizes = [
            ("max-loras", self.max_loras),
            ("max-lora-rank", self.max_lora_rank),
        ];
        for (flag, _) in sizes.iter().filter(|(_, size)| size.is_some()) {
            tracing::info!(
                "notice: --{flag} has no effect: it sizes the slots for adapters that are loaded \
                 at run time, with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
            );
        }
        0
    }

    /// Each adapter's name and path.
    fn adapters(self) -> Result<Vec<(String, String)>, Error> {
        let mut adapters = Vec::new();
        for LoraModulePath { name, path } in self.lora_modules {
            if adapters.iter().any(|(known, _)| *known == name) {
                let message = format!("--lora-modules names {name:?} twice; rename one");
                return Err(Error::new("bad-flag", message));
            }
            adapters.push((name, path));
        }
        Ok(adapters)
    }
}
