//! Flags for LoRA adapters.

use clap::Args;
use engine::Error;
use serde_json::Value;

#[derive(Args)]
#[command(next_help_heading = "LoRA")]
pub struct LoraFlags {
    /// Not needed: --lora-modules alone enables LoRA
    #[arg(long)]
    enable_lora: bool,
    /// LoRA adapters, as PEFT folders or Hub names. A request selects one by giving NAME as its
    /// model
    #[arg(long, value_name = "NAME=DIR", num_args = 1.., value_parser = lora_module)]
    lora_modules: Vec<LoraModulePath>,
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

impl LoraFlags {
    /// Each adapter's name and path.
    pub fn adapters(self) -> Result<Vec<(String, String)>, Error> {
        if self.enable_lora && self.lora_modules.is_empty() {
            tracing::info!("notice: --enable-lora has no effect without --lora-modules");
        }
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
