//! What a model pools and how: from its class, sentence-transformers' files, GGUF's keys and the
//! flags.

use checkpoint::{Checkpoint, Config, Folder};
use config::{Options, Runner};
use models::{Architecture, Context, Task};
use ops::{Result, Role, Source, Stored, bail, error};
use text::Tokenizer;

use super::format::{InputFormat, Layout};
use super::matryoshka::Matryoshka;
use super::modules::{Module, class_name};
use super::saved::{MODULES, Saved};
use super::token_head::{TokenHead, difference};
use super::{Dense, Ending, MODES, Mode, Pooler};
use crate::diagnostics::{Diagnostics, Severity};

const POOLING_TYPE_KEYS: [&str; 2] = ["pooling_type", "seq_pooling_type"];

/// A pooler whose weights have been found and not read.
pub struct PoolerFiles {
    pub(super) pooler: Pooler,
    /// The pooler gets these as they are read.
    dense: Vec<Dense<Stored>>,
    pub(super) token_head: Option<TokenHead>,
    pub(super) modules: Vec<Checkpoint>,
    /// Whether the default prompt's tokens are pooled with the text's.
    pub(super) include_prompt: bool,
    saved: Saved,
}

/// Where a pooler's settings and weights are found.
pub(super) struct Origin<'a> {
    pub folder: &'a Folder,
    pub config: &'a Config,
    pub model: &'a Architecture,
    pub source: &'a dyn Source,
}

impl PoolerFiles {
    /// Also settles the model's task and context. Gives nothing for one that generates.
    pub fn open(
        (folder, config, source): (&Folder, &Config, &dyn Source),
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
        model.task = task(
            folder,
            model,
            options.runner,
            &modules,
            gguf_type.as_deref(),
        )?;
        if model.task == Task::Generate {
            let notice = || {
                error!(
                    "no-effect",
                    "--pooler-config has no effect: this model generates; add --runner pooling"
                )
            };
            diagnostics.add(
                Severity::Notice,
                (!options.pooler_config.entries().is_empty()).then(notice),
            );
            return Ok(None);
        }
        // Such a class often attends or pools otherwise than the one whose name it has.
        if let Some(class) = config
            .section("auto_map")?
            .unwrap_or_default()
            .get::<String>("AutoModel")?
        {
            bail!(
                "bad-config",
                "config.json's auto_map names custom code, {class:.80?}, which is not run. If it \
                 answers as transformers' own class does, pass --hf-overrides '{{\"auto_map\": \
                 null}}'"
            );
        }
        let saved = Saved::read(folder, diagnostics)?;
        // It is no limit, so a flag may ask for more.
        if let Some((length, source)) = saved.max_seq_length
            && length < model.context.length
            && options.max_model_len.is_none()
        {
            model.context = Context {
                length,
                source: source.into(),
                is_hard: false,
            };
        }
        let mut files = Self::new(model, saved);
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
                .saved
                .truncate_dim
                .filter(|&width| width < files.pooler.width);
        }
        if options.chat_template.is_some() && !files.scores_pairs() {
            let notice = error!(
                "no-effect",
                "--chat-template has no effect: this model does not score pairs of texts"
            );
            diagnostics.add(Severity::Notice, [notice]);
        }
        files.apply_flag(&options.pooler_config, diagnostics)?;
        Ok(Some(files))
    }

    fn new(model: &Architecture, saved: Saved) -> Self {
        let pooler = Pooler {
            task: model.task,
            width: model.hidden_size(),
            labels: Vec::new(),
            format: InputFormat {
                prompt: saved.prompt.clone(),
                layout: Layout::Separated,
            },
            truncation_side: "right",
            first_pooled: 0,
            hidden: model.hidden_size(),
            modes: vec![if model.is_encoder() {
                Mode::First
            } else {
                Mode::Last
            }],
            dense: Vec::new(),
            matryoshka: Matryoshka::No,
            dimensions: None,
            truncate_dim: None,
            logit_mean: 0.0,
            logit_sigma: 1.0,
            ending: Ending::Normalize,
            activates: true,
            lowercases: saved.do_lower_case,
        };
        Self {
            pooler,
            dense: Vec::new(),
            token_head: None,
            modules: Vec::new(),
            include_prompt: true,
            saved,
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
            self.pooler.modes = vec![named_mode(config, key)?];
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
        let bias = source
            .contains(&bias)
            .then(|| source.vector(&bias, outputs))
            .transpose()?;
        self.dense.push(Dense {
            weight,
            bias,
            has_tanh,
        });
        self.pooler.width = outputs;
        Ok(())
    }

    fn add_classifier(&mut self, origin: &Origin, is_gguf_reranker: bool) -> Result<()> {
        let Origin {
            config,
            model,
            source,
            ..
        } = *origin;
        if self.token_head.is_none() {
            self.token_head = TokenHead::from_config(config, model, source)?;
        }
        if self.saved.gives_logits && self.token_head.is_none() {
            bail!(
                "bad-config",
                "sentence_bert_config.json has the task text-generation, so {MODULES} needs a \
                 LogitScore"
            );
        }
        let names = config.section("id2label")?.unwrap_or_default();
        if let Some(head) = &self.token_head {
            if self.pooler.modes.len() > 1 {
                bail!(
                    "bad-config",
                    "a classifier made of tokens cannot follow several kinds of pooling"
                );
            }
            self.pooler.width = head.label_count();
        } else {
            let count = if names.entries().is_empty() {
                config.or("num_labels", 2)?
            } else {
                names.entries().len()
            };
            for (index, module) in model.classifier.iter().enumerate() {
                let is_last = index + 1 == model.classifier.len();
                self.add_dense(
                    source,
                    module,
                    if is_last { count } else { self.pooler.hidden },
                    !is_last,
                )?;
            }
        }
        // llama.cpp ranks by the first label's share of a softmax over "yes" and "no".
        if is_gguf_reranker
            && self.pooler.width == 2
            && let Some(Dense { weight, bias, .. }) = self.dense.last_mut()
        {
            *weight = difference(weight, 0, 1);
            *bias = bias.as_ref().map(|bias| difference(bias, 0, 1));
            self.pooler.width = 1;
        }
        let label = |id: usize| names.or(&id.to_string(), format!("LABEL_{id}"));
        self.pooler.labels = (0..self.pooler.width).map(label).collect::<Result<_>>()?;
        self.choose_activation(config)
    }

    fn choose_activation(&mut self, config: &Config) -> Result<()> {
        let newer = config
            .section("sentence_transformers")?
            .unwrap_or_default()
            .get::<String>("activation_fn")?;
        let older = config.get("sbert_ce_default_activation_function")?;
        let named = self
            .saved
            .activation_fn
            .clone()
            .or(newer)
            .or(older)
            .unwrap_or_default();
        let problem = config.or("problem_type", String::new())?;
        let is_apart = self.pooler.width == 1 || problem == "multi_label_classification";
        self.pooler.ending = if is_apart {
            Ending::Sigmoid
        } else {
            Ending::Softmax
        };
        self.pooler.activates = true;
        match class_name(&named) {
            "" => self.pooler.activates = problem != "regression",
            "Identity" => self.pooler.activates = false,
            "Sigmoid" => self.pooler.ending = Ending::Sigmoid,
            "Softmax" => {}
            _ => bail!(
                "bad-config",
                "the model's activation_fn is {named:.80?}, but must be Identity, Sigmoid or \
                 Softmax; change it in config_sentence_transformers.json"
            ),
        }
        Ok(())
    }

    /// Templates in Jinja need the tokenizer, and replace this layout in [`Self::for_tokenizer`].
    fn choose_pair_layout(
        &mut self,
        origin: &Origin,
        options: &Options,
        diagnostics: &mut Diagnostics,
    ) -> Result<()> {
        let config = origin.config;
        let older = config.get("use_pad_token")?;
        if !older.unwrap_or(config.or("use_sep_token", self.token_head.is_none())?) {
            self.pooler.format.layout = Layout::Concatenated;
        }
        if let Some(template) = config
            .get("rerank_template")?
            .filter(|_| origin.folder.is_gguf())
        {
            self.pooler.format.layout = Layout::Placeholders(template);
        }
        let has_template =
            options.chat_template.is_some() || self.saved.chat_template_kwargs.is_some();
        if config.is_on("is_original_qwen3_reranker") && !has_template {
            let warning = error!(
                "no-chat-template",
                "this reranker was trained with a prompt around each pair, and scores poorly \
                 without it; give vLLM's qwen3_reranker.jinja with --chat-template"
            );
            diagnostics.add(Severity::Warning, [warning]);
        }
        Ok(())
    }

    fn apply_flag(&mut self, flag: &Config, diagnostics: &mut Diagnostics) -> Result<()> {
        let mut flag = flag.clone();
        flag.track_reads();
        for key in POOLING_TYPE_KEYS
            .into_iter()
            .filter(|key| flag.raw(key).is_some())
        {
            let mode = named_mode(&flag, key)?;
            if self.pooler.modes.len() > 1 {
                return Err(flag.invalid(
                    key,
                    "absent for a model that joins several kinds of pooling",
                ));
            }
            self.pooler.modes = vec![mode];
        }
        for key in ["normalize", "activation", "use_activation"] {
            self.pooler.activates = flag.or(key, self.pooler.activates)?;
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

    /// What it gives, for people.
    pub fn describe(&self) -> String {
        let Pooler {
            task,
            width,
            modes,
            activates,
            dimensions,
            truncate_dim,
            ..
        } = &self.pooler;
        let width = dimensions.or(*truncate_dim).unwrap_or(*width);
        let modes = MODES
            .iter()
            .filter(|(mode, ..)| modes.contains(mode))
            .map(|(_, name, _)| *name)
            .collect::<Vec<_>>()
            .join(" and ");
        match task {
            Task::Classify => format!("{width} score(s) a prompt, by {modes} pooling"),
            _ => format!(
                "{}embeddings of {width}, by {modes} pooling",
                if *activates { "normalized " } else { "" }
            ),
        }
    }

    pub fn fetch(&self) -> Result<()> {
        self.modules.iter().try_for_each(Checkpoint::fetch)
    }

    /// In memory.
    pub fn bytes(&self) -> u64 {
        let dense: usize = self
            .dense
            .iter()
            .map(|dense| dense.weight.spec.outputs * dense.weight.spec.inputs)
            .sum();
        let head = self
            .token_head
            .as_ref()
            .map_or(0, |head| head.label_count() * self.pooler.hidden);
        4 * (dense + head) as u64
    }

    /// Settles what depends on the tokenizer, which `folder` holds. Reads no weight.
    pub fn for_tokenizer(
        &self,
        tokenizer: Option<&Tokenizer>,
        folder: &Folder,
        options: &Options,
    ) -> Result<Unread> {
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
            return Ok(Unread { pooler, dense });
        };
        if tokenizer
            .settings()
            .get("truncation_side")
            .is_some_and(|side| side == "left")
        {
            pooler.truncation_side = "left";
        }
        if let Some(source) = options
            .chat_template
            .as_ref()
            .filter(|_| self.scores_pairs())
        {
            pooler.format.layout = Layout::score_template(source, tokenizer)?;
        } else if let Some(variables) = &self.saved.chat_template_kwargs {
            pooler.format.layout = Layout::messages(folder, tokenizer, variables.clone())?;
        } else if !self.include_prompt && !self.saved.prompt.is_empty() {
            let prompt = if pooler.lowercases {
                self.saved.prompt.to_lowercase()
            } else {
                self.saved.prompt.clone()
            };
            let tokens = tokenizer.encode(&prompt, true)?;
            // A special token at the end is the one that follows the whole text.
            pooler.first_pooled = tokens.len()
                - usize::from(tokens.last().is_some_and(|&id| tokenizer.is_special(id)));
        }
        if self.scores_pairs() {
            pooler.format.check_pairs()?;
        }
        Ok(Unread { pooler, dense })
    }
}

/// A pooler that lacks only its weights' values.
pub struct Unread {
    pooler: Pooler,
    dense: Vec<Dense<Stored>>,
}

impl Unread {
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

fn named_mode(config: &Config, key: &str) -> Result<Mode> {
    match config.require::<String>(key)?.to_uppercase().as_str() {
        "CLS" => Ok(Mode::First),
        "MEAN" => Ok(Mode::Mean),
        "LAST" => Ok(Mode::Last),
        _ => Err(config.invalid(key, "CLS, MEAN or LAST")),
    }
}

/// Refuses a model whose own files give a vector for each token, unless a flag says how to pool
/// them.
fn expect_one_vector(modules: &[Module], gguf_type: Option<&str>, options: &Options) -> Result<()> {
    let is_flagged = POOLING_TYPE_KEYS
        .iter()
        .any(|key| options.pooler_config.raw(key).is_some());
    let lacks_pooling =
        !modules.is_empty() && modules.iter().all(|module| module.kind != "Pooling");
    let cause = match gguf_type {
        _ if is_flagged => return Ok(()),
        Some("NONE") => "the file's pooling_type is 0",
        // A cross-encoder lists none either, and may be converted.
        _ if lacks_pooling && options.runner != Runner::Embed => "modules.json lists no Pooling",
        _ => return Ok(()),
    };
    bail!(
        "bad-config",
        "{cause}, so the model gives a vector for each token and none for a text; to pool them \
         all the same, pass --pooler-config '{{\"pooling_type\": \"MEAN\"}}'"
    )
}

fn task(
    folder: &Folder,
    model: &Architecture,
    runner: Runner,
    modules: &[Module],
    gguf_type: Option<&str>,
) -> Result<Task> {
    let ranks =
        gguf_type == Some("RANK") || modules.iter().any(|module| module.kind == "LogitScore");
    let embeds = gguf_type.is_some_and(|kind| kind != "NONE") || folder.has(MODULES);
    Ok(match (runner, model.task) {
        (Runner::Generate, own) if model.is_encoder() || own == Task::Classify => {
            bail!(
                "cannot-generate",
                "{} gives embeddings or scores, and cannot generate or score text; choose a \
                 language model",
                folder.name
            )
        }
        (Runner::Generate, _) => Task::Generate,
        (Runner::Classify, _) => Task::Classify,
        (Runner::Embed, _) => Task::Embed,
        _ if ranks => Task::Classify,
        (Runner::Pooling, Task::Generate) => Task::Embed,
        (Runner::Auto, Task::Generate) if embeds => Task::Embed,
        (Runner::Auto | Runner::Pooling, own) => own,
    })
}
