//! ChatGLM, GLM-4, GLM-4.5 to 4.7 and Solar Open in GGUF.

use super::{GgufFamily, shared};

pub const GLM4: GgufFamily = GgufFamily {
    layer_names: &[&[
        ("post_attention_norm", "post_self_attn_layernorm"),
        ("post_ffw_norm", "post_mlp_layernorm"),
        ("ffn_up", "mlp.gate_up_proj"),
    ]],
    add_to_config: |config, _| {
        shared::default_to_full_rope(config);
        Ok(())
    },
    ..GgufFamily::new("glm4", "glm4")
};

pub const CHATGLM: GgufFamily = GgufFamily {
    name: "chatglm",
    model_type: "glm",
    layer_names: &[&[("ffn_up", "mlp.gate_up_proj")]],
    ..GLM4
};

pub const GLM4_MOE: GgufFamily = GgufFamily {
    add_to_config: |config, keys| {
        shared::default_to_full_rope(config);
        config["use_qk_norm"] = keys.has("attn_q_norm.weight").into();
        keys.expect("expert_gating_func", shared::SIGMOID)?;
        shared::add_grouped_experts(config, keys)
    },
    ..GgufFamily::new("glm4moe", "glm4_moe")
};
