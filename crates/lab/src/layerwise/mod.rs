//! A model that runs a layer at a time over many sequences, for calibration and evaluation. Only
//! one layer's weights are in memory at once, so memory does not grow with depth. The arithmetic is
//! the server's.

mod matmul;
mod pass;
mod steps;
mod storage;

use checkpoint::{AsDeclared, Checkpoint, Config, Folder};
use config::{Options, machine};
use cpu::{Arena, Cpu, CpuFootprint, CpuSettings, Level};
pub use matmul::Matmul;
use models::{Architecture, Network, StepSize};
use ops::{KvCacheDtype, Result, Source, error};
pub use pass::{HiddenStates, LmHead, TokenScore};
use plan::{Diagnostics, MemoryProfile, Model, Severity, tokenizer_folder, validation};
pub use storage::Storage;
use text::Tokenizer;

const STEP: StepSize = StepSize {
    rows: Options::CPU_STEP_TOKENS,
    logit_rows: 96,
};

/// How the inputs of quantized projections are rounded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activations {
    /// As the checkpoint says, which is what other engines do.
    Declared,
    Served,
}

pub struct Layerwise {
    model: Model,
    options: Options,
    activations: Activations,
    tokenizer: Tokenizer,
    level: Level,
    threads: usize,
}

impl Layerwise {
    /// Reads the headers and the tokenizer. Weights that are quantized on load declare nothing, and
    /// run as served.
    pub fn open(options: &Options, activations: Activations) -> Result<Self> {
        let mut options = options.clone();
        let mut diagnostics = Diagnostics::default();
        options.images.per_prompt = Some(0);
        options.runner = config::Runner::Generate;
        let model = Model::open(options.model_folder()?, &options, true, &mut diagnostics);
        if let Some(model) = &model {
            validation::check(&model.architecture, &options, &mut diagnostics);
        }
        let model = diagnostics.into_result(model)?;
        let tokenizer = Tokenizer::load(
            tokenizer_folder(&options)?
                .as_ref()
                .unwrap_or(&model.folder),
        )?;
        let activations = if model.on_load.is_some() {
            Activations::Served
        } else {
            activations
        };
        if options.kv_cache_dtype == KvCacheDtype::Auto
            && activations == Activations::Declared
            && model.declared().has_fp8_cache()
        {
            options.kv_cache_dtype = KvCacheDtype::Fp8;
            diagnostics.add(
                Severity::Notice,
                [error!(
                    "fp8-cache",
                    "the KV cache is FP8, as the checkpoint declares"
                )],
            );
        }
        let level = options.level.map_or_else(Level::chosen, Ok)?;
        let threads = options.threads.map_or_else(machine::threads, Ok)?;
        diagnostics.into_result(Some(Self {
            model,
            options,
            activations,
            tokenizer,
            level,
            threads,
        }))
    }

    /// Downloads the weights, if they are still on the Hub.
    pub fn fetch(&self) -> Result<()> {
        if let Some(checkpoint) = &self.model.checkpoint {
            checkpoint.fetch()?;
        }
        self.model.folder.remember_revision();
        Ok(())
    }

    pub fn options(&self) -> &Options {
        &self.options
    }

    pub fn activations(&self) -> Activations {
        self.activations
    }

    pub fn architecture(&self) -> &Architecture {
        &self.model.architecture
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    pub fn max_model_len(&self) -> usize {
        self.options
            .max_model_len
            .unwrap_or(self.model.architecture.context.length)
    }

    /// Tokenizes text, and checks that the model has each token.
    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let tokens = self.tokenizer.encode(text, add_special_tokens)?;
        let vocabulary = self.architecture().vocab_size;
        match tokens.iter().find(|&&token| token as usize >= vocabulary) {
            None => Ok(tokens),
            Some(token) => Err(error!(
                "tokenizer-too-large",
                "the tokenizer gave token {token}, and the model has only {vocabulary}; check \
                 that it is this model's tokenizer"
            )),
        }
    }

    pub fn files(&self) -> Result<(&Folder, &Config, &Checkpoint)> {
        let checkpoint = self
            .model
            .checkpoint
            .as_ref()
            .ok_or(error!("no-weights", "dummy weights have no files"))?;
        Ok((&self.model.folder, &self.model.config, checkpoint))
    }

    /// Calls `read` with the model's weights.
    pub fn with_source<T>(&self, read: impl FnOnce(&dyn Source) -> T) -> T {
        match (&self.model.checkpoint, self.activations) {
            (Some(checkpoint), Activations::Declared) => read(&AsDeclared(checkpoint)),
            _ => read(&self.model.source(&self.options)),
        }
    }

    pub fn matmul(&self) -> Matmul {
        Matmul::new(self.level, self.threads)
    }

    fn load(&self, part: &Architecture, source: &dyn Source) -> Result<(Cpu, Network<Cpu>)> {
        let Self { level, threads, .. } = *self;
        let footprint = CpuFootprint {
            level,
            threads,
            ranks: 1,
        };
        let bytes = MemoryProfile::new(
            part,
            source,
            &Default::default(),
            &footprint,
            [1, 1],
            STEP.rows,
        )?
        .packed_bytes();
        let mut backend = Cpu::new(
            CpuSettings {
                level,
                threads,
                peers: None,
            },
            Arena::new(bytes)?,
        )?;
        let network = Network::load(&mut backend, source, part, STEP)?;
        Ok((backend, network))
    }
}
