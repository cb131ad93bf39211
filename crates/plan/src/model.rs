//! A model as its headers describe it, held against its config and the flags.

use std::sync::Arc;

use checkpoint::{
    Adapter, Checkpoint, Config, Declared, Dummy, Folder, HubSettings, OnLoad, Quantization,
};
use config::Options;
use models::Architecture;
use ops::{Float, Form, Result, Role, Source, Stored, WeightSpec, error};

use crate::diagnostics::{Diagnostics, Severity};
use crate::multimodal::MultimodalProcessor;
use crate::overrides::{read_config, unread_overrides};
use crate::pooling::PoolerFiles;
use crate::{TensorInventory, unused_tensors};

pub struct Model {
    pub folder: Folder,
    pub config: Config,
    pub architecture: Architecture,
    /// Absent with dummy weights, and where only the config is known.
    pub checkpoint: Option<Checkpoint>,
    pub inventory: TensorInventory,
    /// What `--quantization` does to the weights as they load.
    pub on_load: Option<Quantization>,
    /// Absent where the model takes no images.
    pub mm_processor: Option<MultimodalProcessor>,
    /// Absent where it generates.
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
        let config = diagnostics.attempt(read_config(&folder, options))?;
        let architecture = diagnostics.attempt(Architecture::from_config(&config));
        let declared = diagnostics.attempt(Declared::read(&folder, &config))?;
        let mut warnings = Vec::new();
        let checkpoint = if options.dummy_weights {
            Ok(None)
        } else {
            Checkpoint::open(&folder, declared.clone(), &mut warnings)
        };
        diagnostics.add(Severity::Warning, warnings);
        let checkpoint = checkpoint
            .map_err(|errors| diagnostics.add(Severity::Error, errors))
            .ok()?;
        if checkpoint.is_none() && !options.dummy_weights {
            let (severity, rest) = match needs_weights {
                true => (
                    Severity::Error,
                    "; download them, or pass --load-format dummy for random ones",
                ),
                false => (Severity::Notice, ", so their sizes come from its config"),
            };
            diagnostics.add(
                severity,
                [error!(
                    "no-weights",
                    "{} has no weight files (.safetensors or .bin){rest}", folder.name
                )],
            );
        }
        let float = match config
            .raw("dtype")
            .or(config.raw("torch_dtype"))
            .and_then(|name| name.as_str())
        {
            Some("float32") => Float::F32,
            Some("float16") => Float::F16,
            _ => Float::Bf16,
        };
        let mut architecture = architecture?;
        let dummy = Dummy { float, declared };
        let source: &dyn Source = checkpoint.as_ref().map_or(&dummy, |checkpoint| checkpoint);
        let pooler = PoolerFiles::open(
            (&folder, &config, source),
            &mut architecture,
            options,
            diagnostics,
        );
        let pooler = diagnostics.attempt(pooler)?;
        // A request for vectors has no images.
        let mm_processor = pooler
            .is_none()
            .then(|| MultimodalProcessor::open(&folder, &mut architecture, options, diagnostics))
            .flatten();
        let adapters = options.adapters.iter().map(|(name, folder)| {
            let folder = Folder::open(
                folder,
                &HubSettings {
                    revision: "main".into(),
                    ..options.hub.clone()
                },
            )?;
            Adapter::open(name, &folder).map(Arc::new)
        });
        architecture.adapters = adapters
            .filter_map(|adapter| diagnostics.attempt(adapter))
            .collect();
        let mut inventory = TensorInventory::take(&architecture, source);
        // The first survey has counted the tower's tensors as used, so that leaving it out draws no
        // warning.
        if architecture
            .vision
            .take_if(|_| mm_processor.is_none())
            .is_some()
        {
            inventory = TensorInventory::take(&architecture, source);
        }
        if architecture.tie_word_embeddings
            && pooler.is_none()
            && inventory.errors.is_empty()
            && models::embedding_table(&architecture, source)
                .is_ok_and(|table| has_own_head(source, &table))
        {
            let finding = error!(
                "untied-head",
                "config.json ties the head to the embedding, but the stored lm_head differs, and \
                 is used"
            );
            diagnostics.add(Severity::Warning, [finding]);
            architecture.tie_word_embeddings = false;
            inventory = TensorInventory::take(&architecture, source);
        }
        diagnostics.add(Severity::Error, inventory.errors.clone());
        let mut model = Self {
            folder,
            config,
            architecture,
            checkpoint,
            inventory,
            on_load: None,
            mm_processor,
            pooler,
            dummy,
        };
        if model.inventory.errors.is_empty() {
            let adapters = model.architecture.adapters.iter();
            diagnostics.add(
                Severity::Error,
                adapters.filter_map(|adapter| adapter.expect_all_used().err()),
            );
            diagnostics.add(Severity::Warning, model.disagreement());
            unused_tensors::report(&model, diagnostics);
            let notice = || {
                error!(
                    "text-only",
                    "only the text part of this model is loaded; requests with images or sound \
                     are refused"
                )
            };
            diagnostics.add(
                Severity::Notice,
                (model.architecture.is_text_part && options.images.per_prompt != Some(0))
                    .then(notice),
            );
            model.on_load = diagnostics
                .attempt(model.conversion(options.quantization.as_deref()))
                .flatten();
            diagnostics.add(
                Severity::Notice,
                unread_overrides(&model.folder, &model.config, options),
            );
        }
        Some(model)
    }

    /// The weights to load, each of which frees what it has read when it is dropped.
    pub fn source(&self, options: &Options) -> OnLoad<'_> {
        let source: &dyn Source = self
            .checkpoint
            .as_ref()
            .map_or(&self.dummy, |checkpoint| checkpoint);
        OnLoad {
            source,
            quantization: self.on_load,
            float: options.dtype,
        }
    }

    pub fn declared(&self) -> &Declared {
        &self.dummy.declared
    }
}

/// Whether a head is stored that is not a copy of the embedding. Training moves every row, so a few
/// tell.
fn has_own_head(source: &dyn Source, embedding: &Stored) -> bool {
    let WeightSpec {
        outputs,
        inputs,
        form,
        ..
    } = embedding.spec;
    let Some(head) = models::stored_head(source)
        .and_then(|name| source.matrix(name, outputs, inputs, Role::Vocabulary).ok())
    else {
        return false;
    };
    let row = |table: &Stored, row: usize| {
        table
            .rows(row..row + 1)
            .values()
            .map(|values| Float::Bf16.encode_all(&values))
    };
    match (form, head.spec.form) {
        (Form::Dense(_), Form::Dense(_)) => [0, outputs / 2, outputs - 1]
            .into_iter()
            .any(|at| row(embedding, at) != row(&head, at)),
        _ => form.bits() != head.spec.form.bits(),
    }
}

/// The folder that `--tokenizer` names, unless it is the model's own.
pub fn tokenizer_folder(options: &Options) -> Result<Option<Folder>> {
    let name = options.tokenizer.as_ref().unwrap_or(&options.model);
    if *name == options.model && options.tokenizer_revision.is_none() {
        return Ok(None);
    }
    let revision = options.tokenizer_revision.clone().unwrap_or("main".into());
    Folder::open(
        name,
        &HubSettings {
            revision,
            ..options.hub.clone()
        },
    )
    .map(Some)
}
