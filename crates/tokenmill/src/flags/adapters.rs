use clap::Args;
use engine::{Error, Result};
use serde_json::Value;

#[derive(Args)]
#[command(next_help_heading = "LoRA")]
pub struct AdapterFlags {
    /// Has no effect by itself: --lora-modules turns adapters on
    #[arg(long)]
    enable_lora: bool,
    /// PEFT folders or Hub names, each of which requests choose by its NAME as their model
    #[arg(long, value_name = "NAME=DIR", num_args = 1.., value_parser = adapter)]
    lora_modules: Vec<(String, String)>,
}

fn adapter(text: &str) -> std::result::Result<(String, String), &'static str> {
    let described = text.parse::<Value>().unwrap_or_default();
    let pair = described["name"]
        .as_str()
        .zip(described["path"].as_str())
        .or(text.split_once('='));
    let pair = pair.filter(|(name, path)| !name.is_empty() && !path.is_empty());
    pair.map(|(name, path)| (name.into(), path.into()))
        .ok_or(r#"expected NAME=DIR, or {"name": …, "path": …}"#)
}

impl AdapterFlags {
    pub fn adapters(self) -> Result<Vec<(String, String)>> {
        let adapters = self.lora_modules;
        if self.enable_lora && adapters.is_empty() {
            tracing::info!("notice: --enable-lora has no effect without --lora-modules");
        }
        let mut repeated = adapters
            .iter()
            .enumerate()
            .filter(|(at, (name, _))| adapters[..*at].iter().any(|(other, _)| other == name));
        match repeated.next() {
            Some((_, (name, _))) => Err(Error::new(
                "bad-flag",
                format!("--lora-modules names {name:?} twice; rename one"),
            )),
            None => Ok(adapters),
        }
    }
}
