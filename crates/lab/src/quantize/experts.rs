//! How routed experts are written. transformers holds them as stacked parameters, and can fill
//! those from fewer formats than it can a `Linear`.

use checkpoint::Scheme;
use models::Architecture;

/// The families whose experts transformers reads only as dense stacks. `mistral3` wraps Mistral 4.
const ONLY_STACKED: &[&str] = &[
    "gemma4",
    "gemma4_text",
    "gpt_oss",
    "granitemoe",
    "granitemoehybrid",
    "mistral3",
    "mistral4",
    "qwen3_vl_moe",
];

pub fn are_quantized(model: &Architecture) -> bool {
    !ONLY_STACKED.contains(&model.family)
}

/// The scheme for the experts of a model whose other projections have `linear`. `widths` are the
/// input sizes of all of them.
pub fn scheme(model: &Architecture, linear: Scheme, widths: &[usize]) -> Scheme {
    match model.family {
        // Their output matches earlier releases', although transformers loads it only in W8A16
        // and FP8.
        "mixtral" | "qwen3_moe" => linear,
        // transformers gives each of their experts `Linear` modules.
        "llama4" | "llama4_text" => linear,
        // transformers joins their stacks, which fails beside packed weights even if they are dense.
        "step3p5" | "step3p7" => linear,
        _ => dequantizable(linear, widths),
    }
}

/// The nearest scheme that transformers can dequantize into a stack. It reads packed integers and
/// FP8, but no zero points and no global scale.
fn dequantizable(scheme: Scheme, widths: &[usize]) -> Scheme {
    let symmetric_int4 = |group_size| Scheme::W4A16 {
        group_size,
        symmetric: true,
    };
    match scheme {
        Scheme::W8A8 | Scheme::W8A16 => Scheme::W8A16,
        Scheme::Fp8 => Scheme::Fp8,
        Scheme::W4A16 { group_size, .. } => symmetric_int4(group_size),
        // Groups of 32 take as many bits as NVFP4.
        Scheme::Nvfp4 if widths.iter().all(|width| width % 32 == 0) => symmetric_int4(32),
        Scheme::Nvfp4 => symmetric_int4(16),
    }
}
