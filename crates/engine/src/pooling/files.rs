//! What a model pools and how: from its class, sentence-transformers' files and the flags.

use checkpoint::{Checkpoint, Config, Folder, parse_json};
use models::{Architecture, Context, Task};
use ops::{Result, Role, Source, Stored, bail, error};
use serde_json::Value;

use super::{Dense, Ending, Mode, Pooler};
use crate::findings::{Findings, Severity};
use crate::{Options, Runner};

const MODULES: &str = "modules.json";
const MAX_MODULES: usize = 16;
/// Each with its name in sentence-transformers, and the end of its switch in that library's older files.
const MODES: [(Mode, &str, &str); 6] = [
    (Mode::First, "cls", "cls_token"),
    (Mode::Max, "max", "max_tokens"),
    (Mode::Mean, "mean", "mean_tokens"),
    (Mode::RootMean, "mean_sqrt_len_tokens", "mean_sqrt_len_tokens"),
    (Mode::WeightedMean, "weightedmean", "weightedmean_tokens"),
    (Mode::Last, "lasttoken", "lasttoken"),
];

/// A pooler whose weights have been found and not read.
pub struct PoolerFiles {
    pooler: Pooler<Stored>,
    modules: Vec<Checkpoint>,
}

impl PoolerFiles {
    /// Also settles the model's task and context. Gives nothing for one that generates.
    pub fn open(
        (folder, config, source): (&Folder, &Config, &dyn Source),
        model: &mut Architecture,
        options: &Options,
        findings: &mut Findings,
    ) -> Result<Option<Self>> {
        model.task = task(folder, model, options.runner)?;
        if model.task == Task::Generate {
            let notice =
                || error!("no-effect", "--pooler-config has no effect: this model generates; add --runner pooling");
            findings.add(Severity::Notice, (!options.pooler_config.entries().is_empty()).then(notice));
            return Ok(None);
        }
        let (task, hidden, modes) =
            (model.task, model.hidden(), vec![if model.is_encoder() { Mode::First } else { Mode::Last }]);
        let pooler = Pooler {
            task,
            width: hidden,
            labels: Vec::new(),
            hidden,
            modes,
            dense: Vec::new(),
            ending: Ending::Normalize,
            activates: true,
            lowercases: false,
        };
        let mut files = Self { pooler, modules: Vec::new() };
        if let Some(text) = folder.text(MODULES)? {
            files.add_modules(folder, &parse_json(MODULES, &text)?, task)?;
        }
        let own = folder.config("sentence_bert_config.json")?.unwrap_or_default();
        files.pooler.lowercases = own.or("do_lower_case", false)?;
        if let Some((length, source)) = trained_length(folder, &own)?
            && length < model.context.length
            && options.max_model_len.is_none()
        {
            model.context = Context { length, source: source.into(), is_hard: false };
        }
        if task == Task::Classify {
            let saved = folder.config("config_sentence_transformers.json")?.unwrap_or_default();
            files.add_classifier(config, saved.get("activation_fn")?, source, model.classifier)?;
        }
        files.apply_flag(&options.pooler_config, findings)?;
        Ok(Some(files))
    }

    fn add_modules(&mut self, folder: &Folder, list: &Value, task: Task) -> Result<()> {
        let Some(list) = list.as_array().filter(|list| list.len() <= MAX_MODULES) else {
            bail!("bad-config", "{MODULES} must be a list of at most {MAX_MODULES} modules");
        };
        self.pooler.activates = false;
        for (index, module) in list.iter().enumerate() {
            let module = Config::new(MODULES, module.clone())?;
            let (kind, path) = (module.require::<String>("type")?, module.or("path", String::new())?);
            let settings = || {
                let name = format!("{path}/config.json");
                folder.config(&name)?.ok_or_else(|| {
                    error!("missing-file", "{} lacks {name:?}, which {MODULES} names; download it again", folder.name)
                })
            };
            match kind.rsplit('.').next().unwrap_or_default() {
                "Transformer" if path.is_empty() && index == 0 => {}
                "Pooling" if self.pooler.dense.is_empty() => {
                    self.pooler.modes = modes(&settings()?)?;
                    self.pooler.width = self.pooler.modes.len() * self.pooler.hidden;
                }
                "Dense" if task == Task::Embed => {
                    self.add_module(Checkpoint::of_module(folder, &path)?, &settings()?)?
                }
                "Normalize" if index + 1 == list.len() => self.pooler.activates = true,
                _ => {
                    return Err(module.invalid(
                        "type",
                        "a Transformer in the folder itself, and then Pooling, Dense or a last Normalize",
                    ));
                }
            }
        }
        Ok(())
    }

    fn add_module(&mut self, weights: Checkpoint, settings: &Config) -> Result<()> {
        let activation = settings.or("activation_function", String::from("Tanh"))?;
        if !activation.ends_with("Tanh") && !activation.ends_with("Identity") {
            return Err(settings.invalid("activation_function", "Tanh or Identity"));
        }
        if settings.or("use_residual", false)? {
            return Err(settings.invalid("use_residual", "false"));
        }
        self.add_dense(&weights, "linear", settings.require("out_features")?, activation.ends_with("Tanh"))?;
        self.modules.push(weights);
        Ok(())
    }

    fn add_dense(&mut self, source: &dyn Source, module: &str, outputs: usize, has_tanh: bool) -> Result<()> {
        let (weight, bias) =
            (source.matrix(module, outputs, self.pooler.width, Role::Exact)?, format!("{module}.bias"));
        if outputs * self.pooler.width > 1 << 26 {
            bail!("bad-config", "{module} would have {outputs} × {} weights, and the limit is 2^26", self.pooler.width);
        }
        let bias = source.contains(&bias).then(|| source.vector(&bias, outputs)).transpose()?;
        self.pooler.dense.push(Dense { weight, bias, has_tanh });
        self.pooler.width = outputs;
        Ok(())
    }

    fn add_classifier(
        &mut self,
        config: &Config,
        activation: Option<String>,
        source: &dyn Source,
        modules: &[&str],
    ) -> Result<()> {
        let names = config.section("id2label")?.unwrap_or_default();
        let count = if names.entries().is_empty() { config.or("num_labels", 2)? } else { names.entries().len() };
        for (index, module) in modules.iter().enumerate() {
            let is_last = index + 1 == modules.len();
            self.add_dense(source, module, if is_last { count } else { self.pooler.hidden }, !is_last)?;
        }
        self.pooler.labels =
            (0..count).map(|id| names.or(&id.to_string(), format!("LABEL_{id}"))).collect::<Result<_>>()?;
        let newer = config.section("sentence_transformers")?.unwrap_or_default().get::<String>("activation_fn")?;
        let named = activation.or(newer).or(config.get("sbert_ce_default_activation_function")?).unwrap_or_default();
        let problem = config.or("problem_type", String::new())?;
        let is_apart = count == 1 || named.ends_with("Sigmoid") || problem == "multi_label_classification";
        self.pooler.ending = if is_apart { Ending::Sigmoid } else { Ending::Softmax };
        self.pooler.activates = !named.ends_with("Identity") && (problem != "regression" || !named.is_empty());
        Ok(())
    }

    fn apply_flag(&mut self, flag: &Config, findings: &mut Findings) -> Result<()> {
        let (types, switches) = (["pooling_type", "seq_pooling_type"], ["normalize", "activation", "use_activation"]);
        for key in types.into_iter().filter(|key| flag.raw(key).is_some()) {
            let mode = match flag.require::<String>(key)?.to_uppercase().as_str() {
                "CLS" => Mode::First,
                "MEAN" => Mode::Mean,
                "LAST" => Mode::Last,
                _ => return Err(flag.invalid(key, "CLS, MEAN or LAST")),
            };
            if self.pooler.modes.len() > 1 {
                return Err(flag.invalid(key, "absent for a model that joins several kinds of pooling"));
            }
            self.pooler.modes = vec![mode];
        }
        for key in switches {
            self.pooler.activates = flag.or(key, self.pooler.activates)?;
        }
        let unknown =
            flag.entries().keys().filter(|key| !types.contains(&key.as_str()) && !switches.contains(&key.as_str()));
        findings
            .add(Severity::Notice, unknown.map(|key| error!("no-effect", "{key:?} in --pooler-config has no effect")));
        Ok(())
    }

    /// What it gives, for people.
    pub fn describe(&self) -> String {
        let Pooler { task, width, modes, activates, .. } = &self.pooler;
        let modes = MODES
            .iter()
            .filter(|(mode, ..)| modes.contains(mode))
            .map(|(_, name, _)| *name)
            .collect::<Vec<_>>()
            .join(" and ");
        match task {
            Task::Classify => format!("{width} score(s) a prompt, by {modes} pooling"),
            _ => format!("{}embeddings of {width}, by {modes} pooling", if *activates { "normalized " } else { "" }),
        }
    }

    pub fn fetch(&self) -> Result<()> {
        self.modules.iter().try_for_each(Checkpoint::fetch)
    }

    /// In memory.
    pub fn bytes(&self) -> u64 {
        self.pooler.dense.iter().map(|dense| 4 * (dense.weight.spec.outputs * dense.weight.spec.inputs) as u64).sum()
    }

    /// Its own files and the model's must have been fetched.
    pub fn read(&self) -> Result<Pooler> {
        let Pooler { task, width, labels, hidden, modes, dense, ending, activates, lowercases } = self.pooler.clone();
        let read = |Dense { weight, bias, has_tanh }: Dense<Stored>| {
            let values = |stored: Stored| match stored.values()? {
                values if values.iter().all(|value| value.is_finite()) => Ok(values),
                _ => bail!("not-finite", "{} holds values that are not finite; download it again", stored.origin.name),
            };
            Ok(Dense { weight: values(weight)?, bias: bias.map(values).transpose()?, has_tanh })
        };
        let dense = dense.into_iter().map(read).collect::<Result<_>>()?;
        Ok(Pooler { task, width, labels, hidden, modes, dense, ending, activates, lowercases })
    }
}

/// It is no limit, so a flag may ask for more. Since its version 6, sentence-transformers leaves it to the tokenizer.
fn trained_length(folder: &Folder, own: &Config) -> Result<Option<(usize, &'static str)>> {
    if let Some(length) = own.get("max_seq_length")? {
        return Ok(Some((length, "max_seq_length in sentence_bert_config.json")));
    }
    let tokenizer = if folder.has(MODULES) { folder.config("tokenizer_config.json")? } else { None };
    // Tokenizers with no length have an enormous one.
    let length = tokenizer.and_then(|tokenizer| tokenizer.get("model_max_length").ok().flatten());
    Ok(length.map(|length| (length, "model_max_length in tokenizer_config.json")))
}

fn task(folder: &Folder, model: &Architecture, runner: Runner) -> Result<Task> {
    Ok(match (runner, model.task) {
        (Runner::Generate, own) if model.is_encoder() || own == Task::Classify => {
            bail!(
                "cannot-generate",
                "{} gives embeddings or scores, and cannot generate or score text; choose a language model",
                folder.name
            )
        }
        (Runner::Generate, _) => Task::Generate,
        (Runner::Classify, _) => Task::Classify,
        (Runner::Embed, _) | (Runner::Pooling, Task::Generate) => Task::Embed,
        (Runner::Auto, Task::Generate) if folder.has(MODULES) => Task::Embed,
        (Runner::Auto | Runner::Pooling, own) => own,
    })
}

fn modes(settings: &Config) -> Result<Vec<Mode>> {
    let named = |name: &String| MODES.iter().find(|(_, own, _)| own == name).map(|(mode, ..)| *mode);
    let modes = settings.one_or_many::<String>("pooling_mode")?.iter().map(named).collect::<Option<Vec<_>>>();
    let unknown =
        || settings.invalid("pooling_mode", &format!("some of {}", MODES.map(|(_, name, _)| name).join(", ")));
    let mut modes = modes.filter(|modes| modes.len() <= MODES.len()).ok_or_else(unknown)?;
    for (mode, _, switch) in MODES.into_iter().filter(|_| settings.raw("pooling_mode").is_none()) {
        modes.extend(settings.or(&format!("pooling_mode_{switch}"), false)?.then_some(mode));
    }
    Ok(if modes.is_empty() { vec![Mode::Mean] } else { modes })
}
