//! Holds the flags against what the model can do.

use config::{Device, Options};
use models::{Architecture, Task};
use ops::{Footprint, error};

use crate::diagnostics::{Diagnostics, Severity};

pub fn step_tokens(model: &Architecture, options: &Options) -> usize {
    let whole = if model.is_encoder() {
        options.max_model_len.unwrap_or(model.context.length)
    } else {
        0
    };
    options.step_tokens().max(whole)
}

pub fn check(model: &Architecture, options: &Options, diagnostics: &mut Diagnostics) {
    let context = &model.context;
    let ranks = options.tensor_parallel_size;
    let heads = model.max_tensor_parallel_size();
    if let Some(length) = options
        .max_model_len
        .filter(|&length| length > context.length)
    {
        let limit = context.length;
        let source = &context.source;
        let (severity, advice) = match (context.is_hard, options.allow_long_max_model_len) {
            (true, _) => (Severity::Error, "Lower it"),
            (false, true) => (
                Severity::Warning,
                "Answers past that length are likely to be poor",
            ),
            (false, false) => (
                Severity::Error,
                "Lower it, add --rope-scaling, or set VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 to try \
                 anyway",
            ),
        };
        diagnostics.add(
            severity,
            [error!(
                "too-long",
                "--max-model-len {length} is more than the model's {limit} tokens ({source}). \
                 {advice}"
            )],
        );
    }
    if !(1..=heads).contains(&ranks) {
        diagnostics.add(
            Severity::Error,
            [error!(
                "bad-flag",
                "--tensor-parallel-size is {ranks}, but must be from 1 to the model's {heads} \
                 attention heads"
            )],
        );
    }
    let stages = options.pipeline_parallel_size;
    let replicas = options.data_parallel_size;
    let layers = model.num_layers();
    let max_stages = model.max_pipeline_parallel_size();
    let has_draft = options
        .speculation
        .as_ref()
        .is_some_and(|speculation| speculation.draft_options(options, 1).is_some());
    let refusals = [
        (
            !(1..=layers).contains(&stages),
            format!(
                "--pipeline-parallel-size is {stages}, but must be from 1 to the model's {layers} \
                 layers"
            ),
        ),
        (
            model.task == Task::Generate && stages > max_stages && stages <= layers,
            format!(
                "--pipeline-parallel-size is {stages}, but must be at most {max_stages}: layers that share a KV cache stay in one stage"
            ),
        ),
        (
            stages > 1 && model.task != Task::Generate,
            "pipeline stages are for models that generate; use -tp or -dp".into(),
        ),
        (
            model.task != Task::Generate && options.speculation.is_some(),
            "--speculative-config is for models that generate; leave it out".into(),
        ),
        (
            replicas == 0,
            "--data-parallel-size must be at least 1".into(),
        ),
        (
            has_draft && (stages > 1 || replicas > 1 || options.cluster.is_some()),
            "a draft model cannot run with stages, replicas or mpirun; use the ngram method".into(),
        ),
    ];
    diagnostics.add(
        Severity::Error,
        refusals
            .into_iter()
            .filter(|(holds, _)| *holds)
            .map(|(_, message)| error!("bad-flag", "{message}")),
    );
    if options.max_num_seqs == 0 || options.step_tokens() == 0 || options.max_model_len == Some(0) {
        diagnostics.add(
            Severity::Error,
            [error!(
                "bad-flag",
                "--max-num-seqs, --max-num-batched-tokens and --max-model-len must be at least 1"
            )],
        );
    }
    if matches!(options.device, Device::Cuda { .. })
        && step_tokens(model, options) > cuda::MOST_ROWS
    {
        diagnostics.add(
            Severity::Error,
            [error!(
                "bad-flag",
                "--max-num-batched-tokens may be at most {} on a GPU",
                cuda::MOST_ROWS
            )],
        );
    }
    if matches!(options.device, Device::Cuda { .. })
        && let Some(state) = model
            .recurrent_states()
            .find(|state| !cuda::GpuFootprint.supports(state))
    {
        diagnostics.add(
            Severity::Error,
            [error!(
                "not-for-this-model",
                "{} has {} layers, which have no GPU kernel; use --device cpu",
                model.family,
                state.name()
            )],
        );
    }
    if matches!(options.device, Device::Cuda { .. }) && options.dtype == Some(ops::Float::F32) {
        diagnostics.add(
            Severity::Notice,
            [error!(
                "no-effect",
                "--dtype float32 has no effect: a GPU multiplies in bfloat16"
            )],
        );
    }
    if options
        .max_num_batched_tokens
        .is_some_and(|tokens| tokens < step_tokens(model, options))
    {
        diagnostics.add(
            Severity::Notice,
            [error!(
                "no-effect",
                "--max-num-batched-tokens has no effect below the context: an encoder reads a \
                 prompt whole"
            )],
        );
    }
    if options.device == Device::Cpu && options.enforce_eager {
        diagnostics.add(
            Severity::Notice,
            [error!(
                "no-effect",
                "--enforce-eager has no effect: a CPU has no graphs"
            )],
        );
    }
    if options.device == Device::Cpu && options.cpu_offload_bytes > 0 {
        diagnostics.add(
            Severity::Notice,
            [error!(
                "no-effect",
                "--cpu-offload-gb has no effect: on a CPU the weights are already in host memory"
            )],
        );
    }
}
