//! Post-training quantization of a checkpoint, one layer at a time.

mod calibration;
mod experts;
mod gptq;
mod layer;
mod manifest;
mod observer;
mod recipe;
mod report;
mod rtn;
mod smoothing;
mod verify;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Instant;

pub use calibration::Calibration;
use checkpoint::{Export, Scheme};
use engine::Options;
use layer::QuantizedLayer;
use models::Wiring;
use observer::{LayerStats, observe};
use ops::{Result, Source, bail, error};
use output::{Inputs, OutputFolder};
use recipe::Method;
pub use recipe::Recipe;
pub use report::QuantizeReport;

use crate::layerwise::{Activations, HiddenStates, Layerwise, Storage};
use crate::{Progress, model_files};

pub(crate) use manifest::Replace;

/// The settings that only some recipes read.
#[derive(Clone, Debug)]
pub struct Tuning {
    pub calibration: Calibration,
    pub alpha: f32,
    /// By default 128, or the largest power of two that divides every projection's inputs.
    pub group_size: Option<usize>,
}

pub struct Quantize {
    pub model: Options,
    pub recipe: Recipe,
    pub tuning: Tuning,
    pub output: PathBuf,
    pub force: bool,
}

#[derive(Clone, Copy)]
struct Schemes {
    linear: Scheme,
    /// `None` leaves the routed experts unquantized.
    experts: Option<Scheme>,
}

/// What a recipe will do to a model.
struct Targets {
    schemes: Schemes,
    /// The size of the quantized weights, without their scales.
    code_bytes: u64,
    /// Modules that stay unquantized, although the model counts them as projections.
    ignored: BTreeSet<String>,
}

impl Tuning {
    pub const ALPHA: f32 = 0.5;
}

impl Quantize {
    pub fn run(&self, progress: Progress) -> Result<QuantizeReport> {
        let model = Layerwise::open(&self.model, Activations::Served)?;
        let inputs = Inputs::default()
            .with(model_files(&self.model))
            .with(self.tuning.calibration.file.clone());
        let replace = if self.force {
            Replace::Unchanged
        } else {
            Replace::Nothing
        };
        self.run_on(&model, &inputs, replace, &mut None, progress)
    }

    /// `sequences` keeps the calibration's tokens for the next recipe.
    pub(crate) fn run_on(
        &self,
        model: &Layerwise,
        inputs: &Inputs,
        replace: Replace,
        sequences: &mut Option<Vec<Vec<u32>>>,
        progress: Progress,
    ) -> Result<QuantizeReport> {
        let began = Instant::now();
        let before = model.storage()?;
        let num_layers = model.architecture().num_layers();
        self.check_model(model, &before)?;
        let targets = self.targets(model)?;
        let (folder, config, checkpoint) = model.files()?;
        let companions = Export::companions(folder)?;
        let staging = self.claim_output()?;
        manifest::displaced(&self.output, &companions, replace, inputs)?;
        // The codes are on the disk twice, while they move from the spool to the shards.
        staging.expect_room(2 * targets.code_bytes)?;
        let mut samples: Vec<&[u32]> = Vec::new();
        if self.recipe.is_calibrated() {
            if sequences.is_none() {
                *sequences = Some(self.tuning.calibration.sequences(model, progress)?);
            }
            samples.extend(sequences.iter().flatten().map(Vec::as_slice));
        }
        model.fetch()?;

        let mut export = Export::new(&staging.staged(), checkpoint, targets.schemes.linear)?;
        let fingerprints =
            self.quantize_layers(model, targets.schemes, &samples, &mut export, progress)?;
        export.finish(model.architecture().family, config, &companions)?;
        manifest::write(&staging.staged())?;

        let written = Options {
            model: staging.staged().display().to_string(),
            formats: self.model.formats.of_export(),
            ..self.model.clone()
        };
        let after = verify::verify(&written, &fingerprints, &targets.ignored, &|done| {
            progress("reading back", done, num_layers)
        })?;
        // The folder may have changed since the work began.
        let displaced = manifest::displaced(&self.output, &companions, replace, inputs)?;
        staging.publish(&displaced)?;
        for (name, aside) in &displaced.renamed {
            tracing::warn!(
                "{name} may belong to the model that was replaced, so it is now {aside}"
            );
        }
        Ok(QuantizeReport {
            recipe: self.recipe,
            output: self.output.clone(),
            before,
            after,
            calibration_tokens: samples.iter().map(|tokens| tokens.len()).sum(),
            seconds: began.elapsed().as_secs_f64(),
        })
    }

    fn claim_output(&self) -> Result<OutputFolder> {
        if let Ok(output) = self.output.canonicalize()
            && Path::new(&self.model.model)
                .canonicalize()
                .is_ok_and(|source| source.starts_with(output))
        {
            let shown = self.output.display();
            bail!(
                "output-exists",
                "--output {shown} holds the model that is being quantized; choose another folder"
            );
        }
        OutputFolder::claim(&self.output)
    }

    /// Refuses a model that no recipe can be applied to.
    fn check_model(&self, model: &Layerwise, storage: &Storage) -> Result<()> {
        let name = &self.model.model;
        let architecture = model.architecture();
        if storage.quantized > 0 {
            bail!(
                "already-quantized",
                "{name} is already quantized ({}); give the model that it was made from",
                storage.format
            );
        }
        if model.files()?.0.is_gguf() {
            bail!(
                "not-for-this-model",
                "{name} is GGUF; give the model's safetensors version, or serve it with \
                 --quantization"
            );
        }
        if architecture.has_transposed_projections() {
            bail!(
                "not-for-this-model",
                "{name} has Conv1D projections, which compressed-tensors cannot hold; serve it \
                 with --quantization int8 or int4"
            );
        }
        Ok(())
    }

    fn targets(&self, model: &Layerwise) -> Result<Targets> {
        let architecture = model.architecture();
        let quantizes_experts = experts::are_quantized(architecture);
        let mut widths = Vec::new();
        let mut num_weights = 0;
        let mut ignored = BTreeSet::new();
        let mut has_dense_experts = false;
        for index in 0..architecture.num_layers() {
            let wiring = model.with_source(|source| wiring(model, index, source))?;
            for module in wiring.targets() {
                let spec = wiring.matrices[module].spec;
                widths.push(spec.inputs);
                num_weights += spec.inputs * spec.outputs;
            }
            ignored.extend(wiring.block_diagonal.iter().map(|name| name.to_string()));
            if !quantizes_experts {
                has_dense_experts |= !wiring.experts.is_empty();
                let experts = wiring.experts.iter().chain(&wiring.expert_stacks);
                ignored.extend(experts.map(|name| name.to_string()));
            }
        }
        let linear = self.recipe.scheme(self.tuning.group_size, &widths)?;
        if has_dense_experts {
            tracing::warn!(
                "the experts stay unquantized, since transformers cannot load this architecture's \
                 in compressed-tensors; to quantize them too, serve {} with --quantization",
                self.model.model
            );
        }
        ignored.extend(model.embedding_modules());
        let experts = quantizes_experts.then(|| experts::scheme(architecture, linear, &widths));
        Ok(Targets {
            schemes: Schemes { linear, experts },
            code_bytes: (num_weights * linear.num_bits() / 8) as u64,
            ignored,
        })
    }

    /// Returns each layer's fingerprint.
    fn quantize_layers(
        &self,
        model: &Layerwise,
        schemes: Schemes,
        samples: &[&[u32]],
        export: &mut Export,
        progress: Progress,
    ) -> Result<Vec<blake3::Hash>> {
        let num_layers = model.architecture().num_layers();
        let mut states = None;
        if self.recipe.is_calibrated() {
            states = Some(model.embed(samples)?);
        }
        let threads = rayon::ThreadPoolBuilder::new()
            .num_threads(model.threads())
            .build()
            .map_err(|cause| error!("out-of-threads", "cannot start threads: {cause}"))?;
        let mut fingerprints = Vec::new();
        for index in 0..num_layers {
            progress("quantizing", index, num_layers);
            let layer = model.with_source(|source| {
                threads
                    .install(|| self.quantize_layer(model, index, source, schemes, states.as_mut()))
            })?;
            layer.export(export)?;
            fingerprints.push(verify::fingerprint(model, index, &layer)?);
        }
        progress("quantizing", num_layers, num_layers);
        Ok(fingerprints)
    }

    /// Also advances the calibration's states past the layer.
    fn quantize_layer(
        &self,
        model: &Layerwise,
        index: usize,
        source: &dyn Source,
        schemes: Schemes,
        mut states: Option<&mut HiddenStates>,
    ) -> Result<QuantizedLayer> {
        let wiring = wiring(model, index, source)?;
        let method = self.recipe.method;
        let mut matmul = model.matmul();
        let mut layer = QuantizedLayer::new(&wiring, schemes)?;
        let mut stats = match &mut states {
            None => LayerStats::new(),
            Some(states) if method == Method::Gptq => {
                observe(model, index, source, &wiring, &mut states.clone(), true)?
            }
            Some(states) => observe(model, index, source, &wiring, states, method == Method::Awq)?,
        };
        for group in &wiring.groups {
            layer.smooth(group, &stats, method, self.tuning.alpha, &mut matmul)?;
        }
        for modules in wiring.groups.iter().flat_map(|group| &group.readers) {
            layer.quantize(
                modules,
                stats.remove(&modules[0]).as_ref(),
                method,
                &mut matmul,
            )?;
        }
        // GPTQ fits the next layer to the inputs that it will really get, from quantized layers.
        if let Some(states) = states
            && method == Method::Gptq
            && index + 1 < model.architecture().num_layers()
        {
            model.layer(index, &layer, states, None)?;
        }
        Ok(layer)
    }
}

/// A layer's wiring, with only the modules that are to be quantized as its targets.
fn wiring(model: &Layerwise, index: usize, source: &dyn Source) -> Result<Wiring> {
    let mut wiring = model.architecture().wiring(source, index)?;
    if !experts::are_quantized(model.architecture()) {
        wiring.ignore_experts();
    }
    Ok(wiring)
}
