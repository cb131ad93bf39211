//! A model as its config and tensor headers describe it, checked against each other and the flags.

use std::sync::Arc;

use checkpoint::{
    Adapter, Checkpoint, Config, Declared, Dummy, Folder, Formats, HubSettings, OnLoad,
    Quantization,
};
use config::Options;
use models::{Architecture, LoraSlots};
use ops::{Float, Form, Result, Role, Source, Stored, WeightSpec, error};

use crate::diagnostics::{Diagnostics, Severity};
use crate::draft_head::HeadCheckpoint;
use crate::multimodal::MultimodalProcessor;
use crate::overrides::{read_config, unread_overrides};
use crate::pooling::PoolerFiles;
use crate::{TensorInventory, unused_tensors};

pub struct Model {
    pub folder: Folder,
    pub config: Config,
    pub architecture: Architecture,
    /// `None` with dummy weights, or if there is only a config.
    pub checkpoint: Option<Checkpoint>,
    pub head_checkpoint: Option<HeadCheckpoint>,
    pub inventory: TensorInventory,
    /// What `--quantization` does to the weights as they load.
    pub on_load: Option<Quantization>,
    /// `None` if the model takes no images.
    pub mm_processor: Option<MultimodalProcessor>,
    /// `None` for a generative model.
    pub pooler: Option<PoolerFiles>,
    dummy: Dummy,
}

impl Model {
    /// Without `needs_weights`, a folder that has none is described from its config.
    pub fn open(
        folder: Folder,
        options: &Options,
        needs_weights: bool,
        diagnostics: &mut Diagnostics,
    ) -> Option<Self> {
        let mut config = diagnostics.attempt(read_config(&folder, options))?;
        let architecture = diagnostics.attempt(Architecture::from_config(&config));
        let declared = diagnostics.attempt(Declared::read(&folder, &config))?;
        let mut checkpoint = if options.dummy_weights {
            None
        } else {
            open_checkpoint(&folder, &declared, needs_weights, diagnostics).ok()?
        };
        let mut architecture = architecture?;
        if let Some(checkpoint) = &mut checkpoint
            && let Some(restored) = diagnostics.attempt(checkpoint.undo_mlx(&config))?
        {
            config = restored;
            architecture = diagnostics.attempt(Architecture::from_config(&config))?;
        }
        let dummy = Dummy {
            float: config_dtype(&config),
            declared,
        };
        let source: &dyn Source = checkpoint.as_ref().map_or(&dummy, |checkpoint| checkpoint);
        let pooler = PoolerFiles::open(
            &folder,
            &config,
            source,
            &mut architecture,
            options,
            diagnostics,
        );
        let pooler = diagnostics.attempt(pooler)?;
        // Pooling requests have no images.
        let mm_processor = match pooler {
            Some(_) => None,
            None => MultimodalProcessor::open(&folder, &mut architecture, options, diagnostics),
        };
        architecture.adapters = open_adapters(&config, options, diagnostics);
        if options.max_loras > 0 {
            architecture.lora_slots = LoraSlots {
                count: options.max_loras,
                max_rank: options.max_lora_rank,
            };
        }
        if mm_processor.is_none() {
            drop_vision_encoder(&mut architecture, source);
        }
        let mut model = Self {
            inventory: TensorInventory::take(&architecture, source),
            folder,
            config,
            architecture,
            checkpoint,
            head_checkpoint: None,
            on_load: None,
            mm_processor,
            pooler,
            dummy,
        };
        model.untie_differing_lm_head(diagnostics);
        diagnostics.add(Severity::Error, model.inventory.errors.clone());
        if model.inventory.errors.is_empty() {
            model.check_tensors(diagnostics);
            model.apply_options(options, diagnostics);
        }
        Some(model)
    }

    fn untie_differing_lm_head(&mut self, diagnostics: &mut Diagnostics) {
        let source = self.weights();
        if self.architecture.tie_word_embeddings
            && self.pooler.is_none()
            && self.inventory.errors.is_empty()
            && models::embedding_table(&self.architecture, source)
                .is_ok_and(|embedding| has_distinct_lm_head(source, &embedding))
        {
            diagnostics.warning(error!(
                "untied-head",
                "config.json ties the head to the embedding, but the stored lm_head differs, and \
                 is used"
            ));
            self.architecture.tie_word_embeddings = false;
            self.inventory = TensorInventory::take(&self.architecture, self.weights());
        }
    }

    /// Reports tensors that are unused, or are not quantized as the config declares.
    fn check_tensors(&self, diagnostics: &mut Diagnostics) {
        let adapters = self.architecture.adapters.iter();
        let errors = adapters.filter_map(|adapter| adapter.expect_all_used().err());
        diagnostics.add(Severity::Error, errors);
        if let Some(mismatch) = self.quantization_mismatch() {
            diagnostics.warning(mismatch);
        }
        unused_tensors::report(self, diagnostics);
    }

    fn apply_options(&mut self, options: &Options, diagnostics: &mut Diagnostics) {
        let is_text_part = self.architecture.is_text_part || self.folder.omits_mistral_encoder();
        if is_text_part && options.images.per_prompt != Some(0) {
            diagnostics.notice(error!(
                "text-only",
                "only the text part of this model is loaded; requests with images or sound are \
                 refused"
            ));
        }
        let quantization = self.online_quantization(options.quantization.as_deref());
        self.on_load = diagnostics.attempt(quantization).flatten();
        let unread = unread_overrides(&self.folder, &self.config, options);
        diagnostics.add(Severity::Notice, unread);
    }

    /// The weights as they are stored, or dummy ones.
    pub fn weights(&self) -> &dyn Source {
        self
    }

    /// Without those of an EAGLE-3 head.
    pub(crate) fn own_weights(&self) -> &dyn Source {
        match &self.checkpoint {
            Some(checkpoint) => checkpoint,
            None => &self.dummy,
        }
    }

    /// The weights, converted as the flags say. Each frees what it has read when it is dropped.
    pub fn source(&self, options: &Options) -> OnLoad<'_> {
        OnLoad {
            source: self.weights(),
            quantization: self.on_load,
            float: options.dtype,
        }
    }

    /// The quantization that the config declares.
    pub fn declared(&self) -> &Declared {
        &self.dummy.declared
    }
}

/// `Ok(None)` for a folder with no weight files. The causes of an `Err` are in `diagnostics`.
fn open_checkpoint(
    folder: &Folder,
    declared: &Declared,
    needs_weights: bool,
    diagnostics: &mut Diagnostics,
) -> std::result::Result<Option<Checkpoint>, ()> {
    let mut warnings = Vec::new();
    let checkpoint = Checkpoint::open(folder, declared.clone(), &mut warnings);
    diagnostics.add(Severity::Warning, warnings);
    let checkpoint = checkpoint.map_err(|errors| diagnostics.add(Severity::Error, errors))?;
    if checkpoint.is_none() {
        let cause = format!("{} has no weight files (.safetensors or .bin)", folder.name);
        if needs_weights {
            diagnostics.error(error!(
                "no-weights",
                "{cause}; download them, or pass --load-format dummy for random ones"
            ));
        } else {
            diagnostics.notice(error!(
                "no-weights",
                "{cause}, so their sizes come from its config"
            ));
        }
    }
    Ok(checkpoint)
}

/// Its inventory marks its tensors as used, so that they draw no warning.
fn drop_vision_encoder(architecture: &mut Architecture, source: &dyn Source) {
    if let Some(vision) = architecture.vision.take() {
        let mut without_layers = architecture.part(true, 0..0, false);
        without_layers.vision = Some(vision);
        TensorInventory::take(&without_layers, source);
    }
}

fn config_dtype(config: &Config) -> Float {
    let dtype = config.raw("dtype").or(config.raw("torch_dtype"));
    match dtype.and_then(|name| name.as_str()) {
        Some("float32") => Float::F32,
        Some("float16") => Float::F16,
        _ => Float::Bf16,
    }
}

pub(crate) fn open_folder(name: &str, revision: &str, options: &Options) -> Result<Folder> {
    let hub = HubSettings {
        revision: revision.into(),
        ..options.hub.clone()
    };
    Folder::open(name, &hub)
}

fn open_adapters(
    config: &Config,
    options: &Options,
    diagnostics: &mut Diagnostics,
) -> Vec<Arc<Adapter>> {
    let mut adapters = Vec::new();
    for (name, path) in &options.adapters {
        let adapter = open_folder(path, "main", options)
            .and_then(|folder| Adapter::open(name, &folder, config));
        if let Some(adapter) = diagnostics.attempt(adapter) {
            adapters.push(Arc::new(adapter));
        }
    }
    adapters
}

/// Whether the checkpoint has an `lm_head` that is not a copy of the embedding. Training changes
/// every row, so a few rows are enough to compare.
fn has_distinct_lm_head(source: &dyn Source, embedding: &Stored) -> bool {
    let WeightSpec {
        outputs,
        inputs,
        form,
        ..
    } = embedding.spec;
    let Some(name) = models::stored_head(source) else {
        return false;
    };
    let Ok(head) = source.matrix(name, outputs, inputs, Role::Vocabulary) else {
        return false;
    };
    let bf16_row = |table: &Stored, row: usize| {
        let values = table.rows(row..row + 1).values();
        values.map(|values| Float::Bf16.encode_all(&values))
    };
    match (form, head.spec.form) {
        (Form::Dense(_), Form::Dense(_)) => [0, outputs / 2, outputs - 1]
            .into_iter()
            .any(|row| bf16_row(embedding, row) != bf16_row(&head, row)),
        _ => form.bits() != head.spec.form.bits(),
    }
}

/// The folder that `--tokenizer` names, unless it is the model's folder.
pub fn tokenizer_folder(options: &Options) -> Result<Option<Folder>> {
    let name = options.tokenizer.as_ref().unwrap_or(&options.model);
    if *name == options.model && options.tokenizer_revision.is_none() {
        return Ok(None);
    }
    let revision = options.tokenizer_revision.as_deref().unwrap_or("main");
    let formats = Formats {
        tokenizer: options.formats.tokenizer,
        ..Formats::default()
    };
    Ok(Some(
        open_folder(name, revision, options)?.with_formats(formats),
    ))
}
