//! The list of families, which also writes the table in `docs/models.md`.

use std::fmt::Write;

use super::*;

#[rustfmt::skip]
pub const FAMILIES: &[Family] = &[
    family("Llama 1 to 3, SmolLM, SmolLM2", llama::read, &[
        ("llama", "LlamaForCausalLM"),
    ]).run_on_released_weights(),
    family("Llama 4", llama4::read, &[
        ("llama4", "Llama4ForConditionalGeneration"),
        ("llama4_text", "Llama4ForCausalLM"),
    ]).text_only(),
    family("Qwen2, Qwen2.5", qwen2::read, &[("qwen2", "Qwen2ForCausalLM")]),
    family("Qwen1.5-MoE, Qwen2-MoE", qwen2_moe::read, &[("qwen2_moe", "Qwen2MoeForCausalLM")]),
    family("Qwen3", qwen3::read, &[("qwen3", "Qwen3ForCausalLM")]),
    family("Qwen3-MoE", qwen3_moe::read, &[("qwen3_moe", "Qwen3MoeForCausalLM")]),
    family("Qwen3-Next", qwen3_5::read_next, &[("qwen3_next", "Qwen3NextForCausalLM")]),
    family("Qwen3.5", qwen3_5::read, &[
        ("qwen3_5", "Qwen3_5ForConditionalGeneration"),
        ("qwen3_5_text", "Qwen3_5ForCausalLM"),
    ]).text_only(),
    family("Qwen3.5-MoE", qwen3_5::read_moe, &[
        ("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration"),
        ("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM"),
    ]).text_only(),
    family("Qwen3.8-Flash-Next", qwen4::read_exp, &[
        ("qwen4_exp", "Qwen4ExpForConditionalGeneration"),
        ("qwen4_exp_text", "Qwen4ExpForCausalLM"),
    ]).text_only(),
    family("Qwen4", qwen4::read, &[
        ("qwen4", "Qwen4ForConditionalGeneration"),
        ("qwen4_text", "Qwen4ForCausalLM"),
    ]).text_only(),
    family("Qwen4-MoE", qwen4::read_moe, &[
        ("qwen4_moe", "Qwen4MoeForConditionalGeneration"),
        ("qwen4_moe_text", "Qwen4MoeForCausalLM"),
    ]).text_only(),
    family("Qwen2-VL", multimodal::read_qwen2_vl, &[
        ("qwen2_vl", "Qwen2VLForConditionalGeneration"),
    ]).text_only(),
    family("Qwen2.5-VL", qwen2_5_vl::read, &[
        ("qwen2_5_vl", "Qwen2_5_VLForConditionalGeneration"),
    ]).with_images(),
    family("Qwen3-VL", multimodal::read_qwen3_vl, &[
        ("qwen3_vl", "Qwen3VLForConditionalGeneration"),
    ]).text_only(),
    family("Qwen3-VL-MoE", multimodal::read_qwen3_vl_moe, &[
        ("qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration"),
    ]).text_only(),
    family("gpt-oss", gpt_oss::read, &[("gpt_oss", "GptOssForCausalLM")]),
    family("DeepSeek-V2", deepseek_v2::read, &[("deepseek_v2", "DeepseekV2ForCausalLM")]),
    family("DeepSeek-V3, R1, Kimi K2", deepseek_v3::read, &[
        ("deepseek_v3", "DeepseekV3ForCausalLM"),
        ("kimi_k2", "DeepseekV3ForCausalLM"),
    ]),
    family("DeepSeek-V3.2", deepseek_v32::read, &[("deepseek_v32", "DeepseekV32ForCausalLM")]),
    family("DeepSeek-V4", deepseek_v4::read, &[("deepseek_v4", "DeepseekV4ForCausalLM")]),
    family("Kimi K2.5, K2.6", multimodal::read_kimi_k25, &[
        ("kimi_k25", "KimiK25ForConditionalGeneration"),
        ("kimi_k25", "Kimi_K25ForConditionalGeneration"),
    ]).text_only(),
    family("Kimi Linear", kimi_linear::read, &[("kimi_linear", "KimiLinearForCausalLM")]),
    family("Mistral, Ministral", mistral::read, &[
        ("mistral", "MistralForCausalLM"),
        ("ministral", "MinistralForCausalLM"),
    ]),
    family("Mixtral", mixtral::read, &[("mixtral", "MixtralForCausalLM")]),
    family("Ministral 3, Devstral 2", mistral::read_ministral3, &[
        ("ministral3", "Ministral3ForCausalLM"),
    ]),
    family("Mistral 4", mistral::read_mistral4, &[("mistral4", "Mistral4ForCausalLM")]),
    family("Mistral Small 3.1 to 4, Ministral 3", multimodal::read_mistral3, &[
        ("mistral3", "Mistral3ForConditionalGeneration"),
    ]).text_only(),
    family("Gemma", gemma::read, &[("gemma", "GemmaForCausalLM")]),
    family("Gemma 2", gemma2::read, &[("gemma2", "Gemma2ForCausalLM")]),
    family("Gemma 3", gemma3::read, &[
        ("gemma3", "Gemma3ForConditionalGeneration"),
        ("gemma3_text", "Gemma3ForCausalLM"),
    ]).text_only(),
    family("Gemma 3n", gemma3n::read, &[
        ("gemma3n", "Gemma3nForConditionalGeneration"),
        ("gemma3n_text", "Gemma3nForCausalLM"),
    ]).text_only(),
    family("Gemma 4", gemma4::read, &[
        ("gemma4", "Gemma4ForConditionalGeneration"),
        ("gemma4_text", "Gemma4ForCausalLM"),
    ]).text_only(),
    family("Gemma 4 12B", gemma4::read_unified, &[
        ("gemma4_unified", "Gemma4UnifiedForConditionalGeneration"),
        ("gemma4_unified_text", "Gemma4UnifiedForCausalLM"),
    ]).text_only(),
    family("GLM-4", glm::read, &[("glm", "GlmForCausalLM")]),
    family("GLM-4-0414, GLM-Z1", glm::read_glm4, &[("glm4", "Glm4ForCausalLM")]),
    family("GLM-4.5 to 4.7", glm::read_glm4_moe, &[("glm4_moe", "Glm4MoeForCausalLM")]),
    family("GLM-4.7-Flash", glm::read_glm4_moe_lite, &[
        ("glm4_moe_lite", "Glm4MoeLiteForCausalLM"),
    ]),
    family("GLM-5", deepseek_v32::read_glm_moe_dsa, &[("glm_moe_dsa", "GlmMoeDsaForCausalLM")]),
    family("GLM-5.3-Flash", glm5_next::read, &[
        ("glm5_next", "Glm5NextForConditionalGeneration"),
        ("glm5_next_text", "Glm5NextForCausalLM"),
    ]).text_only(),
    family("MiniMax-M2", minimax_m2::read, &[("minimax_m2", "MiniMaxM2ForCausalLM")]),
    family("MiniMax-M3", minimax_m3::read, &[
        ("minimax_m3_vl", "MiniMaxM3SparseForConditionalGeneration"),
        ("minimax_m3_vl_text", "MiniMaxM3VLForCausalLM"),
        ("minimax_m3_vl_text", "MiniMaxM3SparseForCausalLM"),
        ("minimax_m3", "MiniMaxM3ForCausalLM"),
    ]).text_only(),
    family("Phi-1.5, Phi-2", phi::read, &[
        ("phi", "PhiForCausalLM"),
    ]).run_on_released_weights(),
    family("Phi-3, Phi-4", phi3::read, &[("phi3", "Phi3ForCausalLM")]),
    family("Nemotron-4, Minitron", nemotron::read, &[("nemotron", "NemotronForCausalLM")]),
    family("Nemotron-H, Nemotron 3", nemotron_h::read, &[("nemotron_h", "NemotronHForCausalLM")]),
    family("LFM2", lfm2::read, &[("lfm2", "Lfm2ForCausalLM")]),
    family("LFM2-MoE", lfm2::read_moe, &[("lfm2_moe", "Lfm2MoeForCausalLM")]),
    family("LFM3", lfm2::read_lfm3, &[("lfm3", "Lfm3ForCausalLM")]),
    family("Granite 3", granite::read, &[
        ("granite", "GraniteForCausalLM"),
    ]).run_on_released_weights(),
    family("Granite 3 MoE", granite::read_moe, &[
        ("granitemoe", "GraniteMoeForCausalLM"),
    ]).run_on_released_weights(),
    family("Granite 4", granite::read_hybrid, &[
        ("granitemoehybrid", "GraniteMoeHybridForCausalLM"),
    ]).run_on_released_weights(),
    family("OLMo 2", olmo::read_olmo2, &[
        ("olmo2", "Olmo2ForCausalLM"),
    ]).run_on_released_weights(),
    family("Olmo 3", olmo::read_olmo3, &[("olmo3", "Olmo3ForCausalLM")]),
    family("OLMoE", olmo::read_olmoe, &[("olmoe", "OlmoeForCausalLM")]),
    family("Olmo Hybrid", olmo::read_hybrid, &[("olmo_hybrid", "OlmoHybridForCausalLM")]),
    family("SmolLM3", smollm3::read, &[
        ("smollm3", "SmolLM3ForCausalLM"),
    ]).run_on_released_weights(),
    family("Command R, Aya", cohere::read, &[("cohere", "CohereForCausalLM")]),
    family("Command R7B, Command A", cohere::read_cohere2, &[("cohere2", "Cohere2ForCausalLM")]),
    family("North Mini Code", cohere::read_cohere2_moe, &[
        ("cohere2_moe", "Cohere2MoeForCausalLM"),
    ]),
    family("ERNIE 4.5", ernie4_5::read, &[
        ("ernie4_5", "Ernie4_5ForCausalLM"),
        ("ernie4_5", "Ernie4_5_ForCausalLM"),
    ]),
    family("ERNIE 4.5 MoE", ernie4_5::read_moe, &[("ernie4_5_moe", "Ernie4_5_MoeForCausalLM")]),
    family("Hunyuan", hunyuan::read_dense, &[("hunyuan_v1_dense", "HunYuanDenseV1ForCausalLM")]),
    family("Hunyuan-A13B", hunyuan::read_moe, &[("hunyuan_v1_moe", "HunYuanMoEV1ForCausalLM")]),
    family("Hy3", hunyuan::read_hy_v3, &[("hy_v3", "HYV3ForCausalLM")]),
    family("EXAONE 4.0", exaone::read_exaone4, &[("exaone4", "Exaone4ForCausalLM")]),
    family("K-EXAONE", exaone::read_moe, &[
        ("exaone_moe", "ExaoneMoeForCausalLM"),
        ("exaone_moe", "ExaoneMoEForCausalLM"),
    ]),
    family("Seed-OSS", seed_oss::read, &[("seed_oss", "SeedOssForCausalLM")]),
    family("Step 3.5, Step 3.7", step3::read, &[
        ("step3p5", "Step3p5ForCausalLM"),
        ("step3p7", "Step3p7ForConditionalGeneration"),
        ("step3p7", "Step3p7FlashForCausalLM"),
    ]).text_only(),
    family("MiMo-V2-Flash, MiMo-V2.5", mimo_v2_flash::read, &[
        ("mimo_v2_flash", "MiMoV2FlashForCausalLM"),
        ("mimo_v2", "MiMoV2ForCausalLM"),
    ]).text_only(),
    family("Ling 3", bailing_hybrid::read, &[
        ("bailing_hybrid", "BailingHybridForCausalLM"),
        ("bailing_hybrid", "BailingMoeV3ForCausalLM"),
    ]),
    family("Laguna", laguna::read, &[("laguna", "LagunaForCausalLM")]),
    family("Mellum 2", mellum::read, &[("mellum", "MellumForCausalLM")]),
    family("MiniCPM5-MoE", minicpm5_moe::read, &[
        ("minicpm5_moe", "MiniCPM5MoeForCausalLM"),
        ("minicpm5_moe", "MiniCPM5MoEForCausalLM"),
    ]),
    family("Muse Glimmer", muse_glimmer::read, &[
        ("muse_glimmer", "MuseGlimmerForConditionalGeneration"),
        ("muse_glimmer_text", "MuseGlimmerForCausalLM"),
    ]).text_only(),
    family("Solar Open", glm::read_solar_open, &[("solar_open", "SolarOpenForCausalLM")]),
    family("Trinity", afmoe::read, &[("afmoe", "AfmoeForCausalLM")]),
    family("AFM", arcee::read, &[("arcee", "ArceeForCausalLM")]),
    family("Apertus", apertus::read, &[("apertus", "ApertusForCausalLM")]),
    family("Falcon", falcon::read, &[("falcon", "FalconForCausalLM")]),
    family("Falcon-H1", falcon_h1::read, &[("falcon_h1", "FalconH1ForCausalLM")]),
    family("Falcon Mamba", mamba::read_falcon_mamba, &[("falcon_mamba", "FalconMambaForCausalLM")]),
    family("Mamba2", mamba::read_mamba2, &[("mamba2", "Mamba2ForCausalLM")]),
    family("Jamba", jamba::read, &[("jamba", "JambaForCausalLM")]),
    family("StarCoder", gpt2::read_bigcode, &[("gpt_bigcode", "GPTBigCodeForCausalLM")]),
    family("StarCoder 2", starcoder2::read, &[("starcoder2", "Starcoder2ForCausalLM")]),
    family("Stable LM", stablelm::read, &[("stablelm", "StableLmForCausalLM")]),
    family("GPT-2", gpt2::read, &[("gpt2", "GPT2LMHeadModel")]).run_on_released_weights(),
    family("GPT-J", gptj::read, &[("gptj", "GPTJForCausalLM")]),
    family("GPT-NeoX, Pythia", gpt_neox::read, &[
        ("gpt_neox", "GPTNeoXForCausalLM"),
    ]).run_on_released_weights(),
    family("OPT", opt::read, &[("opt", "OPTForCausalLM")]),
    family("BLOOM", bloom::read, &[("bloom", "BloomForCausalLM")]),
    family("LLaVA 1.5", multimodal::read_llava, &[
        ("llava", "LlavaForConditionalGeneration"),
    ]).text_only(),
    family("SmolVLM, SmolVLM2, Idefics3", idefics3::read, &[
        ("idefics3", "Idefics3ForConditionalGeneration"),
        ("smolvlm", "SmolVLMForConditionalGeneration"),
    ]).with_images().run_on_released_weights(),
    family("BERT", bert::read, &[("bert", "BertModel")]).encoder().run_on_released_weights(),
    family("RoBERTa, XLM-RoBERTa", bert::read_roberta, &[
        ("roberta", "RobertaModel"),
        ("xlm-roberta", "XLMRobertaModel"),
    ]).encoder().run_on_released_weights(),
];

pub struct Family {
    title: &'static str,
    pub read: Read,
    /// Each `model_type` with its class, as transformers or vLLM spells it.
    pub names: &'static [(&'static str, &'static str)],
    note: &'static str,
    /// Whether its released weights have been compared with transformers, and not only random ones.
    has_run: bool,
}

const fn family(
    title: &'static str,
    read: Read,
    names: &'static [(&'static str, &'static str)],
) -> Family {
    Family {
        title,
        read,
        names,
        note: "",
        has_run: false,
    }
}

impl Family {
    const fn text_only(self) -> Self {
        Self {
            note: "Text only",
            ..self
        }
    }

    const fn with_images(self) -> Self {
        Self {
            note: "Text and images",
            ..self
        }
    }

    const fn encoder(self) -> Self {
        Self {
            note: "Embeddings and scores",
            ..self
        }
    }

    const fn run_on_released_weights(self) -> Self {
        Self {
            has_run: true,
            ..self
        }
    }
}

/// In Markdown.
pub fn families_table() -> String {
    let mut table = String::from(
        "| Family | `model_type` | Released weights have run | Notes |\n|---|---|---|---|\n",
    );
    for Family {
        title,
        names,
        note,
        has_run,
        ..
    } in FAMILIES
    {
        let mut model_types = Vec::from_iter(names.iter().map(|&(model_type, _)| model_type));
        model_types.dedup();
        let has_run = if *has_run { "Yes" } else { "No" };
        let _ = writeln!(
            table,
            "| {title} | `{}` | {has_run} | {note} |",
            model_types.join("`, `")
        );
    }
    table
}
