//! Builds a model's pooler from its class, sentence-transformers' files, GGUF's keys and the flags.

use checkpoint::{Checkpoint, Config, Folder};
use config::{Options, Runner};
use models::{Architecture, Context, Task};
use ops::{Result, Role, Source, Stored, bail, error};
use text::Tokenizer;

use super::format::{InputFormat, Layout};
use super::matryoshka::Matryoshka;
use super::modules::Module;
use super::sentence_transformers::SentenceTransformersConfig;
use super::task::{POOLING_TYPE_KEYS, expect_one_vector, resolve_task};
use super::token_head::TokenHead;
use super::{Dense, POOLING_MODES, Pooler, PoolerActivation, PoolingType};
use crate::diagnostics::{Diagnostics, Severity};

/// A pooler whose weights have been found and not read.
pub struct PoolerFiles {
    pub(super) pooler: Pooler,
    /// The pooler gets these as they are read.
    pub(super) dense: Vec<Dense<Stored>>,
    pub(super) token_head: Option<TokenHead>,
    pub(super) modules: Vec<Checkpoint>,
    /// Whether the default prompt's tokens are pooled with the text's.
    pub(super) include_prompt: bool,
    pub(super) st_config: SentenceTransformersConfig,
}

/// Where a pooler's settings and weights are found.
pub(super) struct Origin<'a> {
    pub folder: &'a Folder,
    pub config: &'a Config,
    pub model: &'a Architecture,
    pub source: &'a dyn Source,
}

impl PoolerFiles {
    /// Also resolves the model's task and context length. Returns `None` for a generative model.
    pub fn open(
        folder: &Folder,
        config: &Config,
        source: &dyn Source,
        model: &mut Architecture,
        options: &Options,
        diagnostics: &mut Diagnostics,
    ) -> Result<Option<Self>> {
        let modules = if options.runner == Runner::Generate {
            Vec::new()
        } else {
            Module::list(folder)?
        };
        let gguf_type = if folder.is_gguf() {
            config.get::<String>("pooling_type")?
        } else {
            None
        };
        model.task = resolve_task(
            folder,
            model,
            options.runner,
            &modules,
            gguf_type.as_deref(),
        )?;
        if model.task == Task::Generate {
            if !options.pooler_config.entries().is_empty() {
                diagnostics.notice(error!(
                    "no-effect",
                    "--pooler-config has no effect: this model generates; add --runner pooling"
                ));
            }
            return Ok(None);
        }
        refuse_custom_code(config)?;
        let st_config = SentenceTransformersConfig::read(folder, diagnostics)?;
        // It is not a hard limit, so --max-model-len may ask for more.
        if let Some((length, source)) = st_config.max_seq_length
            && length < model.context.length
            && options.max_model_len.is_none()
        {
            model.context = Context {
                length,
                source: source.into(),
                is_hard: false,
            };
        }
        let mut files = Self::new(model, st_config);
        let origin = Origin {
            folder,
            config,
            model,
            source,
        };
        files.add_modules(&origin, &modules)?;
        if let Some(kind) = &gguf_type {
            files.apply_gguf_type(config, kind)?;
        }
        if model.task == Task::Classify {
            files.add_classifier(&origin, gguf_type.as_deref() == Some("RANK"))?;
            files.choose_pair_layout(&origin, options, diagnostics)?;
        } else {
            expect_one_vector(&modules, gguf_type.as_deref(), options)?;
            files.pooler.matryoshka = Matryoshka::read(config)?;
            files.pooler.truncate_dim = files
                .st_config
                .truncate_dim
                .filter(|&width| width < files.pooler.width);
        }
        files.apply_pooler_config(&options.pooler_config, diagnostics)?;
        Ok(Some(files))
    }

    fn new(model: &Architecture, st_config: SentenceTransformersConfig) -> Self {
        let pooler = Pooler {
            task: model.task,
            width: model.hidden_size(),
            labels: Vec::new(),
            format: InputFormat {
                prompt: st_config.prompt.clone(),
                layout: Layout::Separated,
            },
            truncation_side: "right",
            first_pooled: 0,
            hidden_size: model.hidden_size(),
            modes: vec![if model.is_encoder() {
                PoolingType::Cls
            } else {
                PoolingType::Last
            }],
            dense: Vec::new(),
            matryoshka: Matryoshka::No,
            dimensions: None,
            truncate_dim: None,
            logit_mean: 0.0,
            logit_sigma: 1.0,
            activation: PoolerActivation::Normalize,
            use_activation: true,
            lowercases: st_config.do_lower_case,
            per_token: false,
        };
        Self {
            pooler,
            dense: Vec::new(),
            token_head: None,
            modules: Vec::new(),
            include_prompt: true,
            st_config,
        }
    }

    fn scores_pairs(&self) -> bool {
        self.pooler.task == Task::Classify && self.pooler.width == 1
    }

    fn apply_gguf_type(&mut self, config: &Config, kind: &str) -> Result<()> {
        let key = if kind == "RANK" {
            "classifier_pooling_type"
        } else {
            "pooling_type"
        };
        if kind != "NONE" {
            self.pooler.modes = vec![read_pooling_type(config, key)?];
        }
        Ok(())
    }

    pub(super) fn add_dense(
        &mut self,
        source: &dyn Source,
        module: &str,
        outputs: usize,
        has_tanh: bool,
    ) -> Result<()> {
        let weight = source
            .matrix(module, outputs, self.pooler.width, Role::Exact)?
            .named(module);
        if outputs * self.pooler.width > 1 << 26 {
            bail!(
                "bad-config",
                "{module} would have {outputs} × {} weights, and the limit is 2^26",
                self.pooler.width
            );
        }
        let bias = format!("{module}.bias");
        let bias = if source.contains(&bias) {
            Some(source.vector(&bias, outputs)?)
        } else {
            None
        };
        self.dense.push(Dense {
            weight,
            bias,
            has_tanh,
        });
        self.pooler.width = outputs;
        Ok(())
    }

    fn apply_pooler_config(&mut self, flag: &Config, diagnostics: &mut Diagnostics) -> Result<()> {
        let mut flag = flag.clone();
        flag.track_reads();
        for key in POOLING_TYPE_KEYS
            .into_iter()
            .filter(|key| flag.raw(key).is_some())
        {
            let mode = read_pooling_type(&flag, key)?;
            if self.pooler.modes.len() > 1 {
                return Err(flag.invalid(
                    key,
                    "absent for a model that joins several kinds of pooling",
                ));
            }
            self.pooler.modes = vec![mode];
        }
        for key in ["normalize", "activation", "use_activation"] {
            self.pooler.use_activation = flag.or(key, self.pooler.use_activation)?;
        }
        let (task, token_task) = match self.pooler.task {
            Task::Classify => ("classify", "token_classify"),
            _ => ("embed", "token_embed"),
        };
        match flag.get::<String>("task")? {
            Some(name) if name == token_task => self.pooler.per_token = true,
            Some(name) if name != task => diagnostics.notice(error!(
                "no-effect",
                "the task {name:.80?} in --pooler-config has no effect: this model's are {task} \
                 and {token_task}"
            )),
            _ => {}
        }
        if self.pooler.task == Task::Classify {
            self.pooler.logit_mean = flag.or("logit_mean", 0.0f64)? as f32;
            self.pooler.logit_sigma = flag.or("logit_sigma", 1.0f64)? as f32;
            if !self.pooler.logit_sigma.is_normal() {
                return Err(flag.invalid("logit_sigma", "a number other than 0"));
            }
        } else if let Some(dimensions) = flag.get("dimensions")? {
            let checked = self.pooler.matryoshka.check(dimensions, self.pooler.width);
            self.pooler.dimensions = Some(
                checked.map_err(|invalid| error!("bad-config", "--pooler-config: {invalid}"))?,
            );
        }
        let reads = flag.read_paths();
        let unread = flag.entries().keys().filter(|key| !reads.contains(*key));
        diagnostics.add(
            Severity::Notice,
            unread.map(|key| error!("no-effect", "{key:?} in --pooler-config has no effect")),
        );
        Ok(())
    }

    /// Its output, in words.
    pub fn describe(&self) -> String {
        let Pooler {
            task,
            width,
            modes,
            use_activation,
            dimensions,
            truncate_dim,
            ..
        } = &self.pooler;
        let width = dimensions.or(*truncate_dim).unwrap_or(*width);
        let modes = POOLING_MODES
            .iter()
            .filter(|mode| modes.contains(&mode.pooling_type))
            .map(|mode| mode.name)
            .collect::<Vec<_>>()
            .join(" and ");
        match task {
            Task::Classify => format!("{width} score(s) a prompt, by {modes} pooling"),
            _ => format!(
                "{}embeddings of {width}, by {modes} pooling",
                if *use_activation { "normalized " } else { "" }
            ),
        }
    }

    pub fn fetch(&self) -> Result<()> {
        for module in &self.modules {
            module.fetch()?;
        }
        Ok(())
    }

    /// The memory that its weights take.
    pub fn bytes(&self) -> u64 {
        let dense: usize = self
            .dense
            .iter()
            .map(|dense| dense.weight.spec.outputs * dense.weight.spec.inputs)
            .sum();
        let head = self
            .token_head
            .as_ref()
            .map_or(0, |head| head.label_count() * self.pooler.hidden_size);
        4 * (dense + head) as u64
    }

    /// Resolves what depends on the tokenizer, which `folder` holds. Reads no weight.
    pub fn for_tokenizer(
        &self,
        tokenizer: Option<&Tokenizer>,
        folder: &Folder,
        options: &Options,
    ) -> Result<UnloadedPooler> {
        let mut pooler = self.pooler.clone();
        let mut dense = self.dense.clone();
        if let Some(head) = &self.token_head {
            dense.push(Dense {
                weight: head.weight(tokenizer)?,
                bias: None,
                has_tanh: false,
            });
        }
        let Some(tokenizer) = tokenizer else {
            return Ok(UnloadedPooler { pooler, dense });
        };
        if tokenizer
            .settings()
            .get("truncation_side")
            .is_some_and(|side| side == "left")
        {
            pooler.truncation_side = "left";
        }
        if self.scores_pairs()
            && let Some(source) = &options.chat_template
        {
            pooler.format.layout = Layout::score_template(source, tokenizer)?;
        } else if let Some(variables) = &self.st_config.chat_template_kwargs {
            pooler.format.layout = Layout::messages(folder, tokenizer, variables.clone())?;
        } else if !self.include_prompt && !self.st_config.prompt.is_empty() {
            let prompt = if pooler.lowercases {
                self.st_config.prompt.to_lowercase()
            } else {
                self.st_config.prompt.clone()
            };
            let tokens = tokenizer.encode(&prompt, true)?;
            // A special token at the end is the one that follows the whole text.
            pooler.first_pooled = match tokens.last() {
                Some(&id) if tokenizer.is_special(id) => tokens.len() - 1,
                _ => tokens.len(),
            };
        }
        if self.scores_pairs() {
            pooler.format.check_pairs()?;
        }
        Ok(UnloadedPooler { pooler, dense })
    }
}

/// A pooler that lacks only its weights' values.
pub struct UnloadedPooler {
    pooler: Pooler,
    dense: Vec<Dense<Stored>>,
}

impl UnloadedPooler {
    /// Its own files and the model's must have been fetched.
    pub fn read(mut self) -> Result<Pooler> {
        let values = |stored: Stored| match stored.values()? {
            values if values.iter().all(|value| value.is_finite()) => Ok(values),
            _ => bail!(
                "not-finite",
                "{} holds values that are not finite; download it again",
                stored.origin.name
            ),
        };
        for Dense {
            weight,
            bias,
            has_tanh,
        } in self.dense
        {
            self.pooler.dense.push(Dense {
                weight: values(weight)?,
                bias: bias.map(values).transpose()?,
                has_tanh,
            });
        }
        Ok(self.pooler)
    }
}

/// A custom class often attends or pools differently from the transformers class of the same name.
fn refuse_custom_code(config: &Config) -> Result<()> {
    let auto_map = config.section("auto_map")?.unwrap_or_default();
    if let Some(class) = auto_map.get::<String>("AutoModel")? {
        bail!(
            "bad-config",
            "config.json's auto_map names custom code, {class:.80?}, which is not run. If it \
             answers as transformers' own class does, pass --hf-overrides '{{\"auto_map\": \
             null}}'"
        );
    }
    Ok(())
}

fn read_pooling_type(config: &Config, key: &str) -> Result<PoolingType> {
    match config.require::<String>(key)?.to_uppercase().as_str() {
        "CLS" => Ok(PoolingType::Cls),
        "MEAN" => Ok(PoolingType::Mean),
        "LAST" => Ok(PoolingType::Last),
        _ => Err(config.invalid(key, "CLS, MEAN or LAST")),
    }
}
