//! Llama in GGUF, which takes in Mistral and Mixtral, and the architectures that hardly differ.

use super::GgufFamily;

pub const LLAMA: GgufFamily = GgufFamily {
    permutes_qk: true,
    add_to_config: |config, _| {
        if config.get("num_local_experts").is_some() {
            config["model_type"] = "mixtral".into();
        }
        Ok(())
    },
    ..GgufFamily::new("llama", "llama")
};

pub const ARCEE: GgufFamily = GgufFamily {
    permutes_qk: true,
    ..GgufFamily::new("arcee", "arcee")
};

pub const SEED_OSS: GgufFamily = GgufFamily::new("seed_oss", "seed_oss");

pub const SMOLLM3: GgufFamily = GgufFamily {
    permutes_qk: true,
    add_to_config: |config, keys| {
        config["no_rope_layers"] = keys.flags("attention.rope_pattern")?.into();
        Ok(())
    },
    ..GgufFamily::new("smollm3", "smollm3")
};
