//! From options to a running engine.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use checkpoint::{Folder, HubSettings};
use cpu::{Arena, Cpu, CpuFootprint, Level, Settings};
use models::Decoder;
use ops::{BLOCK_TOKENS, Backend, Bytes, Result, bail};
use plan::{Hardware, Memory, Plan, Wishes};
use scheduler::{Limits, Scheduler};
use text::{ChatTemplate, Tokenizer};

use crate::defaults::Defaults;
use crate::model::Model;
use crate::ranks::Shard;
use crate::run_loop::RunLoop;
use crate::{Engine, Options, machine};

impl Engine {
    pub fn start(options: Options) -> Result<Self> {
        let (began, mut warnings) = (Instant::now(), Vec::new());
        let level = options.level.map_or_else(Level::chosen, Ok)?;
        let threads = options.threads.map_or_else(machine::threads, Ok)?;
        let model = Model::open(&options, &mut warnings)?;
        let (architecture, source) = (&model.architecture, model.source(&options));
        if let Some(length) = options.max_model_len.filter(|&length| length > architecture.context.length) {
            bail!("too-long", "--max-model-len {length} is more than the model's {}", architecture.context.length);
        }
        let wishes = Wishes {
            length: options.max_model_len,
            sequences: options.max_num_seqs,
            step_tokens: options.max_num_batched_tokens,
            ranks: 1,
            kv_float: options.kv_cache_dtype,
            kv_bytes: options.kv_cache_memory_bytes,
        };
        let memory =
            Memory::Shared { budget: machine::available_memory() / 10 * 9, allowance: 64 << 20, dedicated: false };
        let hardware = Hardware { footprint: Box::new(CpuFootprint { level, threads, ranks: 1 }), memory };
        let plan = Plan::new(architecture, &source, &wishes, &hardware)?;
        if !plan.fits {
            bail!(
                "does-not-fit",
                "the model needs {}; the longest context that fits is {}",
                Bytes(plan.peak_bytes),
                plan.longest
            );
        }
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));

        let hub = HubSettings { revision: "main".into(), ..options.hub.clone() };
        let other = options
            .tokenizer
            .as_ref()
            .filter(|&name| *name != options.model)
            .map(|name| Folder::open(name, &hub))
            .transpose()?;
        let folder = other.as_ref().unwrap_or(&model.folder);
        let skipped =
            options.skip_tokenizer_init || options.tokenizer_optional && Tokenizer::expect_in(folder).is_err();
        let tokenizer = if skipped { None } else { Some(Arc::new(Tokenizer::load(folder)?)) };
        let template = match (&tokenizer, &options.chat_template) {
            (Some(tokenizer), Some(source)) => Ok(Some(ChatTemplate::new(source, tokenizer)?)),
            (Some(tokenizer), None) => {
                ChatTemplate::load(folder, tokenizer).inspect_err(|error| tracing::warn!("{error}"))
            }
            (None, _) => Ok(None),
        };
        let defaults = Defaults::read(&model, tokenizer.as_deref(), &options)?;

        model.checkpoint.iter().try_for_each(|checkpoint| checkpoint.fetch())?;
        let rank = &plan.ranks[0];
        let settings = Settings { level, threads, max_rows: plan.step.rows, shared: None };
        let mut backend = Cpu::new(settings, Arena::new(rank.packed_bytes)?)?;
        let decoder = Decoder::load(&mut backend, &source, architecture, plan.step)?;
        backend.create_cache(&rank.cache, plan.blocks)?;
        let executor =
            Box::new(Shard { backend, decoder, layers: architecture.layer_count(), logit_rows: plan.step.logit_rows });
        tracing::info!(
            "loaded {} in {:.2} s: {} of weights, a context of {} tokens, a KV cache of up to {} tokens, {threads} threads, {}",
            options.model,
            began.elapsed().as_secs_f64(),
            Bytes(rank.weights_bytes),
            plan.length,
            plan.blocks * BLOCK_TOKENS,
            level.name()
        );
        let limits = Limits {
            step_tokens: plan.step.rows,
            sequences: options.max_num_seqs,
            blocks: plan.blocks,
            groups: rank.cache.groups.clone(),
            prefix_caching: options.enable_prefix_caching,
        };
        let run_loop = RunLoop {
            scheduler: Scheduler::new(limits),
            executor,
            tokenizer,
            length_rule: architecture.length_rule(),
            seeds: options.seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed),
            generations: HashMap::new(),
            stats: Arc::default(),
        };
        Self::spawn(run_loop, template, defaults, architecture.vocabulary, plan.length, options.max_logprobs)
    }
}
