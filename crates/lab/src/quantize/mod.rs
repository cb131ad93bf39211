//! From a plain checkpoint to a quantized one, a layer at a time.

mod calibration;
mod gptq;
mod grid;
mod layer;
mod manifest;
mod observe;
mod recipe;
mod smoothing;
mod verify;

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Instant;

pub use calibration::Calibration;
use checkpoint::{Export, Scheme};
use engine::Options;
use layer::Layer;
use ops::{Result, Source, bail, error};
use output::{Inputs, OutputFolder};
use recipe::Method;
pub use recipe::Recipe;
use serde_json::{Value, json};

use crate::layerwise::{Activations, Layerwise, States, Storage};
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

pub struct QuantizeReport {
    recipe: Recipe,
    output: PathBuf,
    before: Storage,
    after: Storage,
    calibration_tokens: usize,
    seconds: f64,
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
        let layers = model.architecture().num_layers();
        let (scheme, code_bytes) = self.scheme(model, &before)?;
        let (folder, config, checkpoint) = model.files()?;
        let companions = Export::companions(folder)?;
        let staging = self.claim_output()?;
        manifest::displaced(&self.output, &companions, replace, inputs)?;
        // The codes are on the disk twice, while they move from the spool to the shards.
        staging.expect_room(2 * code_bytes)?;
        if self.recipe.is_calibrated() && sequences.is_none() {
            *sequences = Some(self.tuning.calibration.sequences(model, progress)?);
        }
        model.fetch()?;
        let sequences: Vec<&[u32]> = sequences
            .iter()
            .flatten()
            .filter(|_| self.recipe.is_calibrated())
            .map(Vec::as_slice)
            .collect();
        let mut states = self
            .recipe
            .is_calibrated()
            .then(|| model.embed(&sequences))
            .transpose()?;
        let mut export = Export::new(&staging.staged(), scheme)?;
        let mut replaced = BTreeSet::new();
        let mut fingerprints = Vec::new();
        let threads = rayon::ThreadPoolBuilder::new()
            .num_threads(model.threads())
            .build();
        let threads =
            threads.map_err(|cause| error!("out-of-threads", "cannot start threads: {cause}"))?;
        for index in 0..layers {
            progress("quantizing", index, layers);
            let layer = model.with_source(|source| {
                threads.install(|| self.layer(model, (index, source), scheme, states.as_mut()))
            })?;
            layer.export(&mut export)?;
            fingerprints.push(verify::fingerprint(model, index, &layer)?);
            replaced.extend(model.layer_names(index));
        }
        progress("quantizing", layers, layers);
        drop(states);
        export.finish(config, checkpoint, &companions, &replaced)?;
        manifest::write(&staging.staged())?;
        let written = Options {
            model: staging.staged().display().to_string(),
            ..self.model.clone()
        };
        let after = verify::verify(&written, &fingerprints, &|done| {
            progress("reading back", done, layers)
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
            calibration_tokens: sequences.iter().map(|tokens| tokens.len()).sum(),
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

    /// Gives the scheme and the bytes of its codes. Refuses a model that the recipe cannot be
    /// applied to.
    fn scheme(&self, model: &Layerwise, storage: &Storage) -> Result<(Scheme, u64)> {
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
        let mut widths = Vec::new();
        let mut weights = 0;
        for index in 0..architecture.num_layers() {
            let wiring = model.with_source(|source| architecture.wiring(source, index))?;
            widths.extend(wiring.matrices.values().map(|stored| stored.spec.inputs));
            weights += wiring
                .matrices
                .values()
                .map(|stored| stored.spec.inputs * stored.spec.outputs)
                .sum::<usize>();
        }
        let scheme = self.recipe.scheme(self.tuning.group_size, &widths)?;
        let bits = if matches!(scheme, Scheme::W4A16 { .. } | Scheme::Nvfp4) {
            4
        } else {
            8
        };
        Ok((scheme, weights as u64 * bits / 8))
    }

    /// Quantizes one layer, and takes the states past it.
    fn layer(
        &self,
        model: &Layerwise,
        (index, source): (usize, &dyn Source),
        scheme: Scheme,
        states: Option<&mut States>,
    ) -> Result<Layer> {
        let wiring = model.architecture().wiring(source, index)?;
        let method = self.recipe.method;
        let mut products = model.products();
        let mut layer = Layer::new(&wiring, scheme)?;
        // GPTQ fits each layer to the inputs that it will really get, which have passed through
        // quantized layers.
        let mut observed = HashMap::new();
        let mut unmoved = None;
        match (states, method) {
            (None, _) => {}
            (Some(states), Method::Gptq) => {
                (observed, unmoved) = (
                    observe::observe(model, (index, source), &mut states.clone(), true)?,
                    Some(states),
                )
            }
            (Some(states), _) => {
                observed = observe::observe(model, (index, source), states, method == Method::Awq)?
            }
        }
        for group in &wiring.groups {
            layer.smooth(group, &observed, (method, self.tuning.alpha), &mut products)?;
        }
        for modules in wiring.groups.iter().flat_map(|group| &group.readers) {
            layer.quantize(
                modules,
                observed.remove(&*modules[0]).as_ref(),
                method,
                &mut products,
            )?;
        }
        if let Some(states) = unmoved.filter(|_| index + 1 < model.architecture().num_layers()) {
            model.layer(index, &layer, states, None)?;
        }
        Ok(layer)
    }
}

impl QuantizeReport {
    pub fn json(&self) -> Value {
        json!({
            "recipe": self.recipe.name,
            "output": self.output.display().to_string(),
            "format": self.after.format,
            "projections": self.after.quantized,
            "bits_per_weight": self.after.bits_per_weight,
            "bytes": self.after.file_bytes,
            "source_bytes": self.before.file_bytes,
            "calibration_tokens": self.calibration_tokens,
            "seconds": self.seconds,
        })
    }
}

impl fmt::Display for QuantizeReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            recipe,
            output,
            before,
            after,
            calibration_tokens,
            seconds,
        } = self;
        let calibrated = if recipe.is_calibrated() {
            format!(", calibrated on {calibration_tokens} tokens")
        } else {
            String::new()
        };
        writeln!(
            f,
            "Wrote {} in {seconds:.1} s: {recipe}{calibrated}",
            output.display()
        )?;
        writeln!(
            f,
            "Read back {} projections at {:.2} bits a weight ({})",
            after.quantized, after.bits_per_weight, after.format
        )?;
        writeln!(
            f,
            "{} of weights, from {}",
            ops::Bytes(after.file_bytes),
            ops::Bytes(before.file_bytes)
        )
    }
}
