//! Validates the engine's options against the model and the device.

use config::{Device, Options, SpeculativeConfig};
use models::{Architecture, Task};
use ops::{Feature, Float, Footprint, KvCacheDtype, error};

use crate::diagnostics::{Diagnostics, Severity};

/// An encoder has no chunked prefill, so its step must hold a whole prompt.
pub(crate) fn max_num_batched_tokens(model: &Architecture, options: &Options) -> usize {
    let budget = match options.device {
        Device::Cuda { .. } => options.token_budget().min(cuda::MAX_ROWS),
        _ => options.token_budget(),
    };
    if model.is_encoder() {
        budget.max(options.max_model_len.unwrap_or(model.context.length))
    } else {
        budget
    }
}

pub fn check(model: &Architecture, options: &Options, diagnostics: &mut Diagnostics) {
    check_max_model_len(model, options, diagnostics);
    check_parallelism(model, options, diagnostics);
    check_scheduler_limits(options, diagnostics);
    check_kv_cache_dtype(model, options, diagnostics);
    check_kv_cache_dir(model, options, diagnostics);
    if let Device::Cuda { .. } = options.device {
        check_gpu_support(model, options, diagnostics);
    }
    report_ignored_flags(model, options, diagnostics);
}

fn check_max_model_len(model: &Architecture, options: &Options, diagnostics: &mut Diagnostics) {
    let context = &model.context;
    let limit = context.length;
    let Some(length) = options.max_model_len.filter(|&length| length > limit) else {
        return;
    };
    let (severity, advice) = if context.is_hard {
        (Severity::Error, "Lower it")
    } else if options.allow_long_max_model_len {
        (
            Severity::Warning,
            "Answers past that length are likely to be poor",
        )
    } else if model.uses_rope() {
        (
            Severity::Error,
            "Lower it, add --rope-scaling, or set VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 to try anyway",
        )
    } else {
        (
            Severity::Error,
            "Lower it, or set VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 to try anyway",
        )
    };
    let too_long = error!(
        "too-long",
        "--max-model-len {length} is more than the model's {limit} tokens ({}). {advice}",
        context.source
    );
    diagnostics.add(severity, [too_long]);
}

fn check_parallelism(model: &Architecture, options: &Options, diagnostics: &mut Diagnostics) {
    let mut refuse = |message: &str| diagnostics.error(error!("bad-flag", "{message}"));
    let tp_size = options.tensor_parallel_size;
    let pp_size = options.pipeline_parallel_size;
    let dp_size = options.data_parallel_size;
    let max_tp_size = model.max_tensor_parallel_size();
    let max_pp_size = model.max_pipeline_parallel_size();
    let num_layers = model.num_layers();
    let generates = model.task == Task::Generate;
    let speculation = options.speculation.as_ref();
    if !(1..=max_tp_size).contains(&tp_size) {
        refuse(&format!(
            "--tensor-parallel-size is {tp_size}, but must be from 1 to the model's {max_tp_size} \
             attention heads, counted in the layer that has fewest"
        ));
    }
    if !(1..=num_layers).contains(&pp_size) {
        refuse(&format!(
            "--pipeline-parallel-size is {pp_size}, but must be from 1 to the model's \
             {num_layers} layers"
        ));
    } else if generates && pp_size > max_pp_size {
        refuse(&format!(
            "--pipeline-parallel-size is {pp_size}, but must be at most {max_pp_size}: layers \
             that share a KV cache stay in one stage"
        ));
    }
    if !generates && pp_size > 1 {
        refuse("pipeline stages are for models that generate; use -tp or -dp");
    }
    if !generates && speculation.is_some() {
        refuse("--speculative-config is for models that generate; leave it out");
    }
    if dp_size == 0 {
        refuse("--data-parallel-size must be at least 1");
    }
    let has_draft_model = speculation.is_some_and(SpeculativeConfig::uses_draft_model);
    if has_draft_model && (pp_size > 1 || dp_size > 1 || options.cluster.is_some()) {
        refuse("a draft model cannot run with stages, replicas or mpirun; use the ngram method");
    }
}

fn check_scheduler_limits(options: &Options, diagnostics: &mut Diagnostics) {
    if options.max_num_seqs == 0 || options.token_budget() == 0 || options.max_model_len == Some(0)
    {
        diagnostics.error(error!(
            "bad-flag",
            "--max-num-seqs, --max-num-batched-tokens and --max-model-len must be at least 1"
        ));
    }
}

fn check_kv_cache_dtype(model: &Architecture, options: &Options, diagnostics: &mut Diagnostics) {
    if options.kv_cache_dtype != KvCacheDtype::Int8 {
        return;
    }
    if let Device::Cuda { .. } = options.device {
        diagnostics.error(error!(
            "bad-flag",
            "--kv-cache-dtype int8_per_token_head has no GPU kernel; use --kv-cache-dtype fp8"
        ));
    } else if model.has_mla() {
        diagnostics.error(error!(
            "not-for-this-model",
            "{} has MLA, whose RoPE dimensions cannot share an int8 scale with the others; use \
             --kv-cache-dtype fp8",
            model.family
        ));
    }
}

fn check_kv_cache_dir(model: &Architecture, options: &Options, diagnostics: &mut Diagnostics) {
    if options.kv_cache_dir.is_none() {
        return;
    }
    if model.is_encoder() {
        diagnostics.error(error!(
            "not-for-this-model",
            "an encoder reads each prompt whole, and has no prefixes to keep; leave out \
             --kv-cache-dir"
        ));
    } else if !options.enable_prefix_caching {
        diagnostics.error(error!(
            "bad-flag",
            "--kv-cache-dir needs prefix caching; leave out --no-enable-prefix-caching"
        ));
    }
}

fn check_gpu_support(model: &Architecture, options: &Options, diagnostics: &mut Diagnostics) {
    if max_num_batched_tokens(model, options) > cuda::MAX_ROWS {
        diagnostics.error(error!(
            "bad-flag",
            "an encoder's --max-model-len may be at most {} on a GPU",
            cuda::MAX_ROWS
        ));
    }
    let features = model.features().into_iter();
    let lacking = features.filter(|&feature| !cuda::GpuFootprint.supports(feature));
    let names = Vec::from_iter(lacking.map(Feature::name));
    if !names.is_empty() {
        diagnostics.error(error!(
            "not-for-this-model",
            "{} has {}, for which there is no GPU kernel; use --device cpu",
            model.family,
            names.join(", ")
        ));
    }
}

fn report_ignored_flags(model: &Architecture, options: &Options, diagnostics: &mut Diagnostics) {
    let mut notice = |message: &str| diagnostics.notice(error!("no-effect", "{message}"));
    if matches!(options.device, Device::Cuda { .. }) && options.dtype == Some(Float::F32) {
        notice("--dtype float32 has no effect: a GPU multiplies in bfloat16");
    }
    if let Some(tokens) = options.max_num_batched_tokens
        && tokens < max_num_batched_tokens(model, options)
    {
        notice(
            "--max-num-batched-tokens has no effect below the context: an encoder reads a prompt \
             whole",
        );
    }
    if options.token_budget() > max_num_batched_tokens(model, options) {
        notice(&format!(
            "--max-num-batched-tokens has no effect above {} on a GPU",
            cuda::MAX_ROWS
        ));
    }
    if options.device == Device::Cpu && options.enforce_eager {
        notice("--enforce-eager has no effect: a CPU has no graphs");
    }
    if options.device == Device::Cpu && options.cpu_offload_bytes > 0 {
        notice("--cpu-offload-gb has no effect: on a CPU the weights are already in host memory");
    }
}
