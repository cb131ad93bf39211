//! AWQ (arXiv:2306.00978) in AutoAWQ's GEMM layout: 4-bit codes packed along the outputs, in an
//! interleaved order.

use ops::{Float, Form, Result, Stored};

use super::per_module::{self, ModuleSettings};
use super::quantized::{QuantizedReader, RowReader, ScaleReader};
use super::{Format, ModuleTensors, QuantScheme, declared_group_size, gptq};
use crate::Config;
use crate::settings::Setting::{self, AllOf, Any, OneOf};
use crate::tensor::{Dtype, Tensor};

pub const FORMAT: Format = Format {
    methods: &["awq", "awq_marlin", "auto_awq"],
    settings: SETTINGS,
    read,
    declared,
    variant: per_module::variant,
};

const SETTINGS: &[Setting] = &[
    OneOf("bits w_bit", "4"),
    // ExLlama's and IPEX's kernels pack the GEMM layout again as they load it.
    OneOf("version format checkpoint_format", "gemm exllama ipex"),
    OneOf(
        "backend",
        "auto autoawq auto_trainable auto_awq awq gemm gemm_triton marlin machete exllama_v1 \
         exllama_v2 torch_awq torch_fused_awq",
    ),
    Any("zero_point q_group_size do_fuse fuse_max_seq_len modules_to_fuse"),
    AllOf(gptq::SETTINGS),
];

/// The nibble that holds each of eight outputs.
const NIBBLES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

fn declared(config: &Config, module: &str) -> Result<QuantScheme> {
    let settings = ModuleSettings::of(config, module)?;
    match settings.or("bits", 4usize)? {
        4 => {}
        16.. => return Ok(QuantScheme::DENSE),
        _ => {
            return Err(settings
                .config_for("bits")
                .invalid("bits", "4, in AWQ's layout"));
        }
    }
    let key = if config.mentions("q_group_size") && !config.mentions("group_size") {
        "q_group_size"
    } else {
        "group_size"
    };
    let group_config = settings.config_for(key);
    let group = if group_config.mentions(key) {
        declared_group_size(group_config, key)?
    } else {
        Some(128)
    };
    Ok(QuantScheme::new(Form::with_zeros(4), group, Float::F16))
}

fn read(module: &ModuleTensors) -> Result<Option<Stored>> {
    // GPTQ has tensors of the same names, but with a column for each output, and often a `g_idx`.
    let Some(codes) = module.get("qweight") else {
        return Ok(None);
    };
    if codes.shape.last() == Some(&module.outputs) || module.get("g_idx").is_some() {
        return Ok(None);
    }
    let words = module.outputs.div_ceil(8);
    let codes = module.expect(codes, Dtype::I32, &[module.inputs, words])?;
    let scales = ScaleReader::by_column(module, module.require("scales")?)?;
    let is_symmetric = !module.checkpoint.declared.config.or("zero_point", true)?;
    let zeros = if is_symmetric {
        module.get("qzeros")
    } else {
        Some(module.require("qzeros")?)
    };
    let num_groups = module.inputs.div_ceil(scales.group);
    let zeros = match zeros {
        Some(zeros) => Some(unpack_columns(module.expect(
            zeros,
            Dtype::I32,
            &[num_groups, words],
        )?)),
        None => None,
    };
    QuantizedReader::integers(4, unpack_columns(codes), scales, zeros).into_stored(module, "awq")
}

/// Turns `[n, outputs / 8]` words into `n` codes for each output.
fn unpack_columns(tensor: Tensor) -> RowReader<u8> {
    Box::new(move |rows| {
        let mut codes = Vec::new();
        let mut words = Vec::new();
        for row in rows.clone() {
            if row == rows.start || row % 8 == 0 {
                words = tensor.word_column(row / 8)?;
            }
            let shift = 4 * NIBBLES[row % 8];
            codes.extend(words.iter().map(|word| (word >> shift & 15) as u8));
        }
        Ok(codes)
    })
}
