//! A model as its headers describe it, held against its config and the flags.

use std::sync::Arc;

use checkpoint::{Adapter, Checkpoint, Config, Declared, Dummy, Folder, HubSettings, OnLoad, Quantization};
use models::Architecture;
use ops::{Bytes, Error, Float, Form, Result, Role, Source, Stored, WeightSpec, bail, error};
use plan::Survey;

use crate::Options;
use crate::findings::{Findings, Severity};
use crate::pooling::PoolerFiles;
use crate::sight::Sight;

pub struct Model {
    pub folder: Folder,
    pub config: Config,
    pub architecture: Architecture,
    /// Absent with dummy weights, and where only the config is known.
    pub checkpoint: Option<Checkpoint>,
    pub survey: Survey,
    /// What `--quantization` does to the weights as they load.
    pub on_load: Option<Quantization>,
    /// Absent where the model takes no images.
    pub sight: Option<Sight>,
    /// Absent where it generates.
    pub pooler: Option<PoolerFiles>,
    dummy: Dummy,
}

impl Model {
    /// Without `needs_weights`, a folder that has none is described from its config.
    pub fn open(folder: Folder, options: &Options, needs_weights: bool, findings: &mut Findings) -> Option<Self> {
        let config = findings.attempt(read_config(&folder, options))?;
        let architecture = findings.attempt(Architecture::from_config(&config));
        let declared = findings.attempt(Declared::read(&folder, &config))?;
        let mut warnings = Vec::new();
        let checkpoint =
            if options.dummy_weights { Ok(None) } else { Checkpoint::open(&folder, declared.clone(), &mut warnings) };
        findings.add(Severity::Warning, warnings);
        let checkpoint = checkpoint.map_err(|errors| findings.add(Severity::Error, errors)).ok()?;
        if checkpoint.is_none() && !options.dummy_weights {
            let (severity, rest) = match needs_weights {
                true => (Severity::Error, "; download them, or pass --load-format dummy for random ones"),
                false => (Severity::Notice, ", so their sizes come from its config"),
            };
            findings.add(
                severity,
                [error!("no-weights", "{} has no weight files (.safetensors or .bin){rest}", folder.name)],
            );
        }
        let float = match config.raw("dtype").or(config.raw("torch_dtype")).and_then(|name| name.as_str()) {
            Some("float32") => Float::F32,
            Some("float16") => Float::F16,
            _ => Float::Bf16,
        };
        let (mut architecture, dummy) = (architecture?, Dummy { float, declared });
        let source: &dyn Source = checkpoint.as_ref().map_or(&dummy, |checkpoint| checkpoint);
        let pooler = PoolerFiles::open((&folder, &config, source), &mut architecture, options, findings);
        let pooler = findings.attempt(pooler)?;
        let sight = Sight::open(&folder, &mut architecture, options, findings);
        let adapters = options.adapters.iter().map(|(name, folder)| {
            let folder = Folder::open(folder, &HubSettings { revision: "main".into(), ..options.hub.clone() })?;
            Adapter::open(name, &folder).map(Arc::new)
        });
        architecture.adapters = adapters.filter_map(|adapter| findings.attempt(adapter)).collect();
        let mut survey = Survey::take(&architecture, source);
        // The first survey has counted the tower's tensors as used, so that leaving it out draws no warning.
        if architecture.vision.take_if(|_| sight.is_none()).is_some() {
            survey = Survey::take(&architecture, source);
        }
        if architecture.tied_head
            && pooler.is_none()
            && survey.errors.is_empty()
            && has_own_head(source, &survey.entries[0].stored)
        {
            let finding = error!(
                "untied-head",
                "config.json ties the head to the embedding, but the stored lm_head differs, and is used"
            );
            findings.add(Severity::Warning, [finding]);
            architecture.tied_head = false;
            survey = Survey::take(&architecture, source);
        }
        findings.add(Severity::Error, survey.errors.clone());
        let mut model = Self { folder, config, architecture, checkpoint, survey, on_load: None, sight, pooler, dummy };
        if model.survey.errors.is_empty() {
            let adapters = model.architecture.adapters.iter();
            findings.add(Severity::Error, adapters.filter_map(|adapter| adapter.expect_all_used().err()));
            findings.add(Severity::Warning, model.disagreement().into_iter().chain(model.unused()));
            let notice = || {
                error!(
                    "text-only",
                    "only the text part of this model is loaded; requests with images or sound are refused"
                )
            };
            findings.add(
                Severity::Notice,
                (model.architecture.is_text_part && options.images.per_prompt != Some(0)).then(notice),
            );
            model.on_load = findings.attempt(model.conversion(options.quantization.as_deref())).flatten();
        }
        Some(model)
    }

    /// The weights to load, each of which frees what it has read when it is dropped.
    pub fn source(&self, options: &Options) -> OnLoad<'_> {
        let source: &dyn Source = self.checkpoint.as_ref().map_or(&self.dummy, |checkpoint| checkpoint);
        OnLoad { source, quantization: self.on_load, float: options.dtype }
    }

    pub fn declared(&self) -> &Declared {
        &self.dummy.declared
    }

    /// The format of the first quantized weight, if there is one.
    pub fn stored_quantization(&self) -> Option<&'static str> {
        self.survey
            .matrices()
            .map(|(entry, _)| &entry.stored)
            .find(|stored| !matches!(stored.spec.form, Form::Dense(_)))
            .map(|stored| stored.format)
    }

    /// Whether it was made for 8-bit activations, as `--quantization fp8` is in vLLM too.
    pub fn declares_narrow_activations(&self) -> bool {
        let first = self.survey.matrices().find(|(entry, _)| !matches!(entry.stored.spec.form, Form::Dense(_)));
        match (first, &self.checkpoint) {
            (None, _) => self.on_load == Some(Quantization::Fp8),
            (Some((entry, _)), None) => entry.stored.spec.form == Form::Fp8,
            (Some((entry, role)), Some(checkpoint)) => {
                let declared = checkpoint::AsDeclared(checkpoint).matrix(
                    &entry.name,
                    entry.stored.spec.outputs,
                    entry.stored.spec.inputs,
                    role,
                );
                declared.is_ok_and(|stored| stored.rounding.is_some_and(|rounding| rounding.outliers.is_none()))
            }
        }
    }

    /// What `--quantization` would do to the weights as they load.
    pub fn conversion(&self, flag: Option<&str>) -> Result<Option<Quantization>> {
        let Some(method) = flag.map(Declared::canonical) else {
            return Ok(None);
        };
        let is_declared = self.dummy.declared.method() == Some(method);
        match (self.stored_quantization(), Quantization::named(method)) {
            (Some(format), _) if is_declared || format.starts_with(method) => Ok(None),
            (Some(format), _) => bail!(
                "flag-contradicts",
                "--quantization {method} contradicts the checkpoint, which is {format}; leave the flag out"
            ),
            (None, None) if !is_declared => bail!(
                "flag-contradicts",
                "--quantization {method} contradicts the checkpoint, which is not quantized; leave the flag out, or \
                 quantize on load with int8, int4, fp8 or bitsandbytes"
            ),
            (None, on_load) => Ok(on_load),
        }
    }

    /// Where the config and the tensors tell different stories about quantization.
    fn disagreement(&self) -> Option<Error> {
        let declared = &self.dummy.declared;
        let (method, format) = match (declared.method(), self.stored_quantization()) {
            (None, None) => return None,
            (Some(method), Some(format)) => (method, format),
            (None, Some(format)) => {
                return Some(error!(
                    "undeclared-quantization",
                    "config.json declares no quantization, but the tensors are {format}, and run as that"
                ));
            }
            (Some(method), None) => {
                let (float, bytes) = (
                    self.survey.entries[0].stored.format,
                    self.survey.entries.iter().map(|entry| entry.stored.spec.bytes()).sum(),
                );
                return Some(error!(
                    "declared-but-plain",
                    "config.json declares {} quantization, but it was never applied: the tensors are plain {float} ({}), and run \
                     as an unquantized model. Quantize it again, or pass --quantization int8",
                    declared.recipe().map_or(method.into(), |recipe| format!("{method} {recipe}")),
                    Bytes(bytes)
                ));
            }
        };
        let differs = |(entry, role): (&plan::Entry, Role)| {
            let stored = entry.stored.spec;
            let said = declared.spec(&entry.name, stored.outputs, stored.inputs, role).ok()??.1;
            let is_quantized = !matches!(stored.form, Form::Dense(_));
            (is_quantized && said.form.bits() != stored.form.bits()).then(|| {
                error!(
                    "quantization-mismatch",
                    "config.json declares {}-bit {method}, but {} is {}-bit {format}, and runs as that",
                    said.form.bits(),
                    entry.name,
                    stored.form.bits()
                )
            })
        };
        self.survey.matrices().take(32).find_map(differs)
    }

    fn unused(&self) -> Option<Error> {
        let mut unused = self.checkpoint.as_ref()?.unused();
        unused.retain(|name| !self.architecture.left_out.iter().any(|part| name.contains(part)));
        (!unused.is_empty()).then(|| {
            let (count, some) = (unused.len(), unused[..unused.len().min(3)].join(", "));
            error!("unused-tensors", "the model that config.json describes does not use {count} of the tensors, such as {some}; check that it is the right config")
        })
    }
}

/// Whether a head is stored that is not a copy of the embedding. Training moves every row, so a few tell.
fn has_own_head(source: &dyn Source, embedding: &Stored) -> bool {
    let WeightSpec { outputs, inputs, form, .. } = embedding.spec;
    let Some(head) =
        source.contains("lm_head").then(|| source.matrix("lm_head", outputs, inputs, Role::Vocabulary).ok()).flatten()
    else {
        return false;
    };
    let row =
        |table: &Stored, row: usize| table.rows(row..row + 1).values().map(|values| Float::Bf16.encode_all(&values));
    match (form, head.spec.form) {
        (Form::Dense(_), Form::Dense(_)) => {
            [0, outputs / 2, outputs - 1].into_iter().any(|at| row(embedding, at) != row(&head, at))
        }
        _ => form.bits() != head.spec.form.bits(),
    }
}

fn read_config(folder: &Folder, options: &Options) -> Result<Config> {
    let mut config = folder.model_config()?;
    // Overrides are written for the decoder, whose config a vision model may nest.
    if let Some(mut text) = config.section("text_config")? {
        let is_outer = |key: &String| key.ends_with("_config") || key == "model_type" || key == "architectures";
        let flat = options.hf_overrides.entries().clone().into_iter().filter(|(key, _)| !is_outer(key));
        let mut overrides = Config::new("--hf-overrides", flat.collect())?;
        overrides.overlay(&options.hf_overrides.section("text_config")?.unwrap_or_default());
        apply_overrides(&mut text, &overrides);
        config.overlay(&options.hf_overrides);
        config.set("text_config", text.entries().clone().into());
    } else {
        apply_overrides(&mut config, &options.hf_overrides);
    }
    Ok(config)
}

fn apply_overrides(config: &mut Config, overrides: &Config) {
    config.overlay(overrides);
    // In the newer spelling the base lies inside rope_parameters, which would otherwise win.
    if let (Some(theta), Some(mut parameters)) = (overrides.raw("rope_theta"), config.raw("rope_parameters").cloned()) {
        let global = if parameters.get("full_attention").is_some() {
            parameters.get_mut("full_attention")
        } else {
            Some(&mut parameters)
        };
        global
            .and_then(|global| global.as_object_mut())
            .map(|global| global.insert("rope_theta".into(), theta.clone()));
        config.set("rope_parameters", parameters);
    }
}

/// The folder that `--tokenizer` names, unless it is the model's own.
pub fn tokenizer_folder(options: &Options) -> Result<Option<Folder>> {
    let name = options.tokenizer.as_ref().unwrap_or(&options.model);
    if *name == options.model && options.tokenizer_revision.is_none() {
        return Ok(None);
    }
    let revision = options.tokenizer_revision.clone().unwrap_or("main".into());
    Folder::open(name, &HubSettings { revision, ..options.hub.clone() }).map(Some)
}
