//! A model as its headers describe it.

use checkpoint::{Checkpoint, Config, Declared, Dummy, Folder, OnLoad};
use models::Architecture;
use ops::{Error, Float, Result, Source, error};

use crate::Options;

pub struct Model {
    pub folder: Folder,
    pub config: Config,
    pub architecture: Architecture,
    /// Absent with dummy weights.
    pub checkpoint: Option<Checkpoint>,
    dummy: Dummy,
}

impl Model {
    pub fn open(options: &Options, warnings: &mut Vec<Error>) -> Result<Self> {
        let folder = Folder::open(&options.model, &options.hub)?;
        let mut config = folder.model_config()?;
        config.overlay(&options.hf_overrides);
        let architecture = Architecture::from_config(&config)?;
        let declared = Declared::read(&folder, &config)?;
        let checkpoint = if options.dummy_weights {
            None
        } else {
            let checkpoint =
                Checkpoint::open(&folder, declared.clone(), warnings).map_err(|mut errors| errors.remove(0))?;
            Some(checkpoint.ok_or_else(|| {
                error!(
                    "no-weights",
                    "{} has no weight files; download them, or pass --load-format dummy for random ones", folder.name
                )
            })?)
        };
        Ok(Self { folder, config, architecture, checkpoint, dummy: Dummy { float: Float::Bf16, declared } })
    }

    pub fn source(&self, options: &Options) -> OnLoad<'_> {
        let source: &dyn Source = self.checkpoint.as_ref().map_or(&self.dummy, |checkpoint| checkpoint);
        OnLoad { source, quantization: options.quantization, float: options.dtype }
    }
}
