//! Gives a model the draft head that `--speculative-config` asks for: its own MTP head, or an
//! EAGLE-3 head from another checkpoint.

use std::sync::Arc;

use checkpoint::{Checkpoint, Declared, Folder, OnLoad, Quantization};
use config::{Device, Options, SpeculativeConfig, SpeculativeMethod};
use models::{Architecture, DraftHead, Eagle3Config, Task};
use ops::{Error, Result, Role, Source, Stored, bail, error};

use crate::diagnostics::Diagnostics;
use crate::model::{Model, open_folder};
use crate::{DraftPlan, TensorInventory};

/// The weights of an EAGLE-3 head.
pub struct HeadCheckpoint {
    pub checkpoint: Checkpoint,
    /// What its dense weights are converted to.
    pub quantization: Option<Quantization>,
    folder: Folder,
}

impl HeadCheckpoint {
    pub fn fetch(&self) -> Result<()> {
        self.checkpoint.fetch()?;
        self.folder.remember_revision();
        Ok(())
    }
}

/// Why speculation is off, although nothing is wrong with the flags.
type Obstacle = String;

/// What a model gives up with its draft head.
pub(crate) struct DetachedHead {
    head: Option<Arc<DraftHead>>,
    checkpoint: Option<HeadCheckpoint>,
    inventory: TensorInventory,
}

/// Afterwards `options` has the method that runs, or none, with a notice. A head changes only the
/// speed, so one that cannot run never keeps the model from starting.
pub fn attach(model: &mut Model, options: &mut Options, diagnostics: &mut Diagnostics) {
    if !model.inventory.errors.is_empty() {
        return;
    }
    let Some(speculation) = &options.speculation else {
        return;
    };
    let mut method = speculation.method.clone();
    if is_eagle3_head(&method, options) {
        if let SpeculativeMethod::Draft {
            max_model_len: Some(_),
            ..
        } = method
        {
            diagnostics.notice(error!(
                "no-effect",
                "\"max_model_len\" in --speculative-config has no effect: a head has the model's \
                 context"
            ));
        }
        method = method.into_eagle3();
    }
    let outcome = match &method {
        SpeculativeMethod::Ngram(_) | SpeculativeMethod::Draft { .. } => return,
        _ if model.architecture.task != Task::Generate => {
            Ok(Some("a draft head is for models that generate".into()))
        }
        _ if options.device != Device::Cpu => Ok(Some("draft heads run only on a CPU".into())),
        _ if options.pipeline_parallel_size > 1 => {
            Ok(Some("a draft head cannot run with pipeline stages".into()))
        }
        SpeculativeMethod::Mtp { model: name } => {
            if name.as_ref().is_some_and(|name| *name != options.model) {
                diagnostics.notice(error!("no-effect", "\"model\" in --speculative-config has no effect: an MTP head is read from the model's own checkpoint"));
            }
            Ok(attach_mtp(model))
        }
        SpeculativeMethod::Eagle3 {
            model: name,
            revision,
            quantization,
        } => attach_eagle3(
            model,
            name,
            revision.as_deref(),
            quantization.as_deref(),
            options,
        ),
    };
    let speculation = SpeculativeConfig {
        method,
        ..speculation.clone()
    };
    options.speculation = None;
    match outcome {
        Ok(None) => options.speculation = Some(speculation),
        Ok(Some(obstacle)) => diagnostics.notice(error!(
            "no-effect",
            "--speculative-config has no effect: {obstacle}. The method \"ngram\" works with any \
             model that generates"
        )),
        Err(cause) => {
            model.head_checkpoint = None;
            let message = format!(
                "--speculative-config has no effect, since its EAGLE-3 head cannot be loaded: {}",
                cause.message
            );
            diagnostics.warning(Error::new(cause.code, message));
        }
    }
}

/// As in vLLM, a head needs no `method`. What cannot be read is left to the draft model's plan.
fn is_eagle3_head(method: &SpeculativeMethod, options: &Options) -> bool {
    let SpeculativeMethod::Draft {
        model, revision, ..
    } = method
    else {
        return false;
    };
    open_folder(model, revision.as_deref().unwrap_or("main"), options)
        .and_then(|folder| Eagle3Config::read(&folder.model_config()?))
        .is_ok_and(|config| config.is_some())
}

/// Quantizers often drop the head or break it, and the model is sound without it.
fn attach_mtp(model: &mut Model) -> Option<Obstacle> {
    let architecture = &model.architecture;
    let Some(head) = architecture.mtp_head.clone() else {
        return Some(format!(
            "this {} model has no MTP head that is supported",
            architecture.family
        ));
    };
    if model.checkpoint.is_some() && !architecture.is_stored(&head, model.weights()) {
        return Some("the checkpoint has no MTP head".into());
    }
    let error = model.set_draft_head(head).err()?;
    Some(format!("the MTP head cannot be loaded ({})", error.message))
}

fn attach_eagle3(
    model: &mut Model,
    name: &str,
    revision: Option<&str>,
    quantization: Option<&str>,
    options: &Options,
) -> Result<Option<Obstacle>> {
    let folder = open_folder(name, revision.unwrap_or("main"), options)?;
    let config = folder.model_config()?;
    let Some(eagle3) = Eagle3Config::read(&config)? else {
        return Ok(Some(format!(
            "{name} is not an EAGLE-3 head with Llama's layers"
        )));
    };
    if !model.architecture.has_one_residual_stream() {
        return Ok(Some(
            "an EAGLE-3 head cannot read several residual streams".into(),
        ));
    }
    if !options.dummy_weights {
        let declared = Declared::read(&folder, &config)?;
        let checkpoint = Checkpoint::open(&folder, declared, &mut Vec::new());
        let checkpoint = checkpoint.map_err(|mut errors| errors.swap_remove(0))?;
        if checkpoint.is_none() && model.checkpoint.is_some() {
            bail!("no-weights", "{name} has no weight files; download them");
        }
        // Beside a quantized model, a 16-bit head would take much of what it saves.
        let default = model.stored_quantization().map(|_| Quantization::Int8);
        let quantization = quantization.map_or(default, Quantization::named);
        model.head_checkpoint = checkpoint.map(|checkpoint| HeadCheckpoint {
            checkpoint,
            quantization,
            folder,
        });
    }
    let head = eagle3.build(&model.architecture, model.weights())?;
    model.set_draft_head(Arc::new(head))?;
    Ok(None)
}

impl Model {
    /// Changes nothing if the head's tensors are not sound.
    fn set_draft_head(&mut self, head: Arc<DraftHead>) -> Result<()> {
        let mut architecture = self.architecture.clone();
        architecture.draft_head = Some(head);
        let mut inventory = TensorInventory::take(&architecture, self.weights());
        if !inventory.errors.is_empty() {
            return Err(inventory.errors.swap_remove(0));
        }
        self.draft_to_target(&architecture)?;
        // A head's format is not the model's.
        inventory.quantized_format = self.inventory.quantized_format;
        self.architecture = architecture;
        self.inventory = inventory;
        Ok(())
    }

    pub(crate) fn detach_draft_head(&mut self) -> DetachedHead {
        let head = self.architecture.draft_head.take();
        let checkpoint = self.head_checkpoint.take();
        let inventory = TensorInventory::take(&self.architecture, self.weights());
        DetachedHead {
            head,
            checkpoint,
            inventory: std::mem::replace(&mut self.inventory, inventory),
        }
    }

    pub(crate) fn restore_draft_head(&mut self, detached: DetachedHead) {
        self.architecture.draft_head = detached.head;
        self.head_checkpoint = detached.checkpoint;
        self.inventory = detached.inventory;
    }

    /// EAGLE-3's `d2t`: what to add to each of the head's tokens to get the model's.
    fn draft_to_target(&self, architecture: &Architecture) -> Result<Option<Stored>> {
        let vocab_size = architecture.draft_vocab_size();
        match &self.head_checkpoint {
            Some(head) if head.checkpoint.contains("d2t") => {
                head.checkpoint.vector("d2t", vocab_size).map(Some)
            }
            _ => Ok(None),
        }
    }

    /// The model's token for each of its draft head's, unless they are the same.
    pub fn read_draft_tokens(&self) -> Result<Option<Vec<u32>>> {
        let Some(d2t) = self.draft_to_target(&self.architecture)? else {
            return Ok(None);
        };
        let vocab_size = self.architecture.vocab_size;
        let to_token = |(index, offset): (usize, f32)| {
            let token = index as f64 + f64::from(offset);
            if (0.0..vocab_size as f64).contains(&token) {
                return Ok(token as u32);
            }
            Err(DraftPlan::blame(error!(
                "draft-mismatch",
                "its d2t names the token {token}, and the model has {vocab_size}; choose a head \
                 that was trained for this model"
            )))
        };
        let tokens: Result<_> = d2t
            .values()?
            .into_iter()
            .enumerate()
            .map(to_token)
            .collect();
        tokens.map(Some)
    }

    /// The EAGLE-3 head's weights and a name within them, if the name is one of the head's.
    fn head_part<'a>(&self, name: &'a str) -> Option<(OnLoad<'_>, &'a str)> {
        let head = self.head_checkpoint.as_ref()?;
        let name = name.strip_prefix(Eagle3Config::MODULE)?.strip_prefix('.')?;
        let source = OnLoad {
            source: &head.checkpoint,
            quantization: head.quantization,
            float: None,
        };
        Some((source, name))
    }
}

/// Its own weights, and any EAGLE-3 head's.
impl Source for Model {
    fn contains(&self, name: &str) -> bool {
        match self.head_part(name) {
            Some((head, name)) => head.contains(name),
            None => self.own_weights().contains(name),
        }
    }

    fn matrix(&self, module: &str, outputs: usize, inputs: usize, role: Role) -> Result<Stored> {
        match self.head_part(module) {
            Some((head, module)) => head.matrix(module, outputs, inputs, role),
            None => self.own_weights().matrix(module, outputs, inputs, role),
        }
    }

    fn vector(&self, name: &str, len: usize) -> Result<Stored> {
        match self.head_part(name) {
            Some((head, name)) => head.vector(name, len),
            None => self.own_weights().vector(name, len),
        }
    }
}
