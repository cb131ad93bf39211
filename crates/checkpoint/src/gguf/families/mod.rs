//! GGUF's architectures, and what llama.cpp's converter does to each.

mod afmoe;
mod apertus;
mod bailing;
mod bert;
mod bloom;
mod cohere;
mod deepseek2;
mod deepseek32;
mod deepseek4;
mod ernie4_5;
mod exaone;
mod falcon;
mod falcon_h1;
mod gemma;
mod gemma3n;
mod gemma4;
mod glm;
mod glm5_next;
mod gpt2;
mod gpt_neox;
mod gpt_oss;
mod granite;
mod hunyuan;
mod jamba;
mod kimi_linear;
mod laguna;
mod lfm2;
mod llama;
mod llama4;
mod mamba;
mod mellum;
mod mimo2;
mod minimax;
mod mistral3;
mod muse_glimmer;
mod nemotron;
mod nemotron_h;
mod olmo;
mod phi;
mod qwen;
mod qwen3_5;
mod qwen4;
mod shared;
mod stablelm;
mod starcoder2;
mod step3;

use ops::{Result, error};
use serde_json::Value;

use super::metadata::ArchMetadata;
use super::names::Names;
use crate::Config;
use crate::tensor::Tensor;

pub struct GgufFamily {
    pub name: &'static str,
    pub model_type: &'static str,
    /// The names outside the layers, where they differ from Llama's.
    pub names: Names,
    /// transformers' list of layers.
    pub layers: &'static str,
    /// The names within a layer, where they differ from Llama's and DeepSeek-V3's.
    pub layer_names: &'static [Names],
    /// Whether the rows of q and k are reordered for interleaved RoPE.
    pub permutes_qk: bool,
    /// Whether the norms hold the 1 that transformers adds to them.
    pub adds_one_to_norms: bool,
    /// Adds the keys that only this architecture has. A key that nothing reads is refused.
    pub add_to_config: fn(&mut Value, &ArchMetadata) -> Result<()>,
    /// Undoes any other change to a tensor, given the finished config. Names are GGUF's.
    pub restore: fn(&Config, Tensor) -> Result<Vec<Tensor>>,
}

const FAMILIES: &[GgufFamily] = &[
    afmoe::AFMOE,
    apertus::APERTUS,
    bailing::BAILING_MOE3,
    bert::BERT,
    bloom::BLOOM,
    cohere::COMMAND_R,
    cohere::COHERE2,
    cohere::COHERE2_MOE,
    deepseek2::DEEPSEEK2,
    deepseek2::MISTRAL4,
    deepseek32::DEEPSEEK32,
    deepseek32::GLM_DSA,
    deepseek4::DEEPSEEK4,
    ernie4_5::ERNIE4_5,
    ernie4_5::ERNIE4_5_MOE,
    exaone::EXAONE4,
    exaone::EXAONE_MOE,
    falcon::FALCON,
    falcon_h1::FALCON_H1,
    gemma::GEMMA,
    gemma::GEMMA2,
    gemma::GEMMA3,
    gemma3n::GEMMA3N,
    gemma4::GEMMA4,
    glm::CHATGLM,
    glm::GLM4,
    glm::GLM4_MOE,
    glm5_next::GLM5_NEXT,
    gpt2::GPT2,
    gpt2::STARCODER,
    gpt_neox::GPT_NEOX,
    gpt_oss::GPT_OSS,
    granite::GRANITE,
    granite::GRANITE_MOE,
    granite::GRANITE_HYBRID,
    hunyuan::HUNYUAN_DENSE,
    hunyuan::HUNYUAN_MOE,
    hunyuan::HY_V3,
    jamba::JAMBA,
    kimi_linear::KIMI_LINEAR,
    laguna::LAGUNA,
    lfm2::LFM2,
    lfm2::LFM2_MOE,
    lfm2::LFM3,
    llama::LLAMA,
    llama::ARCEE,
    llama::SEED_OSS,
    llama::SMOLLM3,
    llama4::LLAMA4,
    mamba::MAMBA,
    mamba::MAMBA2,
    mellum::MELLUM,
    mimo2::MIMO2,
    minimax::MINIMAX_M2,
    minimax::MINIMAX_M3,
    mistral3::MISTRAL3,
    muse_glimmer::MUSE_GLIMMER,
    nemotron::NEMOTRON,
    nemotron_h::NEMOTRON_H,
    nemotron_h::NEMOTRON_H_MOE,
    olmo::OLMO2,
    olmo::OLMOE,
    phi::PHI2,
    phi::PHI3,
    qwen::QWEN2,
    qwen::QWEN3,
    qwen::QWEN2_MOE,
    qwen::QWEN3_MOE,
    qwen::QWEN2_VL,
    qwen::QWEN3_VL,
    qwen::QWEN3_VL_MOE,
    qwen3_5::QWEN3_5,
    qwen3_5::QWEN3_5_MOE,
    qwen3_5::QWEN3_NEXT,
    qwen4::QWEN4_EXP,
    stablelm::STABLELM,
    starcoder2::STARCODER2,
    step3::STEP35,
];

impl GgufFamily {
    const fn new(name: &'static str, model_type: &'static str) -> Self {
        Self {
            name,
            model_type,
            names: &[],
            layers: "model.layers",
            layer_names: &[],
            permutes_qk: false,
            adds_one_to_norms: false,
            add_to_config: |_, _| Ok(()),
            restore: |_, tensor| Ok(vec![tensor]),
        }
    }

    pub fn of(metadata: &Config) -> Result<&'static Self> {
        let architecture: String = metadata.require("general.architecture")?;
        let known = FAMILIES.iter().find(|family| family.name == architecture);
        known.ok_or_else(|| {
            let mut names = Vec::from_iter(FAMILIES.iter().map(|family| family.name));
            names.sort_unstable();
            error!(
                "unknown-architecture",
                "the GGUF architecture {architecture:.80?} is not supported. Use the model's \
                 safetensors version, or one of: {}",
                names.join(", ")
            )
        })
    }
}
