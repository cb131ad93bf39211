//! GPT-2 and StarCoder in GGUF.

use super::GgufFamily;

pub const GPT2: GgufFamily = GgufFamily {
    names: &[
        ("token_embd", "transformer.wte"),
        ("position_embd", "transformer.wpe"),
        ("output_norm", "transformer.ln_f"),
    ],
    layers: "transformer.h",
    layer_names: &[&[
        ("attn_norm", "ln_1"),
        ("attn_qkv", "attn.c_attn"),
        ("attn_output", "attn.c_proj"),
        ("ffn_norm", "ln_2"),
        ("ffn_up", "mlp.c_fc"),
        ("ffn_down", "mlp.c_proj"),
    ]],
    add_to_config: |config, keys| {
        config["layer_norm_epsilon"] = config["layer_norm_eps"].take();
        // The converter assumes four times the hidden size.
        config["n_inner"] = keys.rows("ffn_up.weight").into();
        config["weights_are_transposed"] = false.into();
        Ok(())
    },
    ..GgufFamily::new("gpt2", "gpt2")
};

pub const STARCODER: GgufFamily = GgufFamily {
    name: "starcoder",
    model_type: "gpt_bigcode",
    ..GPT2
};
