//! Small models with dummy weights, and LoRA adapters for them.

use std::collections::HashMap;

use checkpoint::Config;
use models::Architecture;
use ops::{Float, Result, Role, Source, Stored, WeightSpec};
use plan::TensorInventory;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;

const LORA_RANK: usize = 4;

fn configs() -> Value {
    include_str!("../../../../tests/configs.json")
        .parse()
        .unwrap()
}

/// Each is the keys that it replaces in the base config.
pub fn decoders() -> Vec<Value> {
    configs()["decoders"].as_array().unwrap().clone()
}

fn config(overrides: &Value) -> Value {
    let mut config = configs()["base"].take();
    config
        .as_object_mut()
        .unwrap()
        .extend(overrides.as_object().unwrap().clone());
    config
}

pub fn architecture(overrides: &Value) -> Architecture {
    Architecture::from_config(&Config::new("config.json", config(overrides)).unwrap()).unwrap()
}

pub fn model_folder(overrides: &Value) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(
        folder.path().join("config.json"),
        config(overrides).to_string(),
    )
    .unwrap();
    folder
}

pub fn eagle3_folder(model: &Architecture) -> TempDir {
    model_folder(&json!({
        "architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1,
        "hidden_size": model.hidden_size(), "draft_vocab_size": 100,
    }))
}

/// A checkpoint that has whatever is asked for.
struct AnyShape;

impl Source for AnyShape {
    fn contains(&self, _name: &str) -> bool {
        false
    }

    fn matrix(&self, _module: &str, outputs: usize, inputs: usize, _role: Role) -> Result<Stored> {
        Ok(Stored::random(
            "random",
            WeightSpec::dense(outputs, inputs, Float::F32),
            0,
        ))
    }

    fn vector(&self, name: &str, len: usize) -> Result<Stored> {
        self.matrix(name, len, 1, Role::Exact)
    }
}

/// An adapter on every projection of the layers, apart from routed experts and DeepSeek-V4's
/// grouped `wo_a`.
pub fn adapter_folder(model: &Architecture) -> TempDir {
    let mut random = fastrand::Rng::with_seed(1);
    let mut matrices = Vec::new();
    for (entry, role) in TensorInventory::take(model, &AnyShape).matrices() {
        let is_in_layer = entry
            .name
            .rsplit('.')
            .skip(1)
            .any(|part| part.parse::<usize>().is_ok());
        let takes_no_adapter = matches!(role, Role::Exact | Role::Vocabulary)
            || entry.name.contains(".experts.")
            || entry.name.ends_with(".wo_a");
        if !is_in_layer || takes_no_adapter {
            continue;
        }
        let WeightSpec {
            outputs, inputs, ..
        } = entry.stored.spec;
        for (half, shape) in [
            ("A", vec![LORA_RANK, inputs]),
            ("B", vec![outputs, LORA_RANK]),
        ] {
            let values: Vec<f32> = (0..shape[0] * shape[1])
                .map(|_| 0.2 * random.f32() - 0.1)
                .collect();
            let name = format!("base_model.model.{}.lora_{half}.weight", entry.name);
            matrices.push((name, shape, Float::F32.encode_all(&values)));
        }
    }
    let views: HashMap<_, _> = matrices
        .iter()
        .map(|(name, shape, bytes)| {
            (
                name,
                TensorView::new(Dtype::F32, shape.clone(), bytes).unwrap(),
            )
        })
        .collect();
    let folder = tempfile::tempdir().unwrap();
    safetensors::serialize_to_file(
        views,
        None,
        &folder.path().join("adapter_model.safetensors"),
    )
    .unwrap();
    let config = json!({"peft_type": "LORA", "r": LORA_RANK, "lora_alpha": 8});
    std::fs::write(
        folder.path().join("adapter_config.json"),
        config.to_string(),
    )
    .unwrap();
    folder
}
