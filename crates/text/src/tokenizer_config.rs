//! Applies `tokenizer_config.json` to a `tokenizer.json`, as transformers and so vLLM do.

use checkpoint::{Config, EXTRA_TOKEN_KEYS, Folder, SPECIAL_TOKEN_KEYS};
use serde_json::{Map, Value};
use tokenizers::normalizers::BertNormalizer;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{AddedToken, NormalizerWrapper, PreTokenizerWrapper, Result, Tokenizer};

/// For these model types, transformers uses `tokenizer.json` as it is and ignores
/// `tokenizer_class`.
const CLASS_IS_IGNORED: [&str; 3] = ["mistral", "mixtral", "phi3"];

pub fn apply(tokenizer: &mut Tokenizer, config: &Config, folder: &Folder) -> Result<()> {
    // A config that cannot be read is reported with the model.
    let model = folder.model_config().unwrap_or_default();
    let class = config
        .raw("tokenizer_class")
        .or(model.raw("tokenizer_class"))
        .and_then(Value::as_str);
    let is_ignored = model
        .raw("model_type")
        .is_some_and(|model_type| CLASS_IS_IGNORED.iter().any(|name| model_type == name));
    let class = if is_ignored {
        ""
    } else {
        class.unwrap_or_default()
    };
    match class.trim_end_matches("Fast") {
        "GPT2Tokenizer" | "RobertaTokenizer" => apply_gpt2(tokenizer, config),
        "Qwen2Tokenizer" => apply_qwen2(tokenizer, config),
        "LlamaTokenizer" => apply_llama(tokenizer, config)?,
        "BertTokenizer" => apply_bert(tokenizer, config)?,
        _ => {}
    }
    add_listed_tokens(tokenizer, config)?;
    add_special_tokens(tokenizer, config)
}

fn flag(config: &Config, key: &str) -> Option<bool> {
    config.raw(key)?.as_bool()
}

/// Keeps only the byte-level pre-tokenizer, if it splits with GPT-2's regex.
fn apply_gpt2(tokenizer: &mut Tokenizer, config: &Config) {
    let last = match tokenizer.get_pre_tokenizer() {
        Some(PreTokenizerWrapper::Sequence(steps)) => steps.as_ref().last(),
        only => only,
    };
    if let Some(&PreTokenizerWrapper::ByteLevel(last)) = last
        && last.use_regex
    {
        tokenizer.with_pre_tokenizer(Some(
            last.add_prefix_space(config.is_on("add_prefix_space")),
        ));
    }
}

fn apply_qwen2(tokenizer: &mut Tokenizer, config: &Config) {
    if let Some(PreTokenizerWrapper::Sequence(mut steps)) = tokenizer.get_pre_tokenizer().cloned()
        && let Some(PreTokenizerWrapper::ByteLevel(last)) = steps.as_mut().last_mut()
    {
        last.add_prefix_space = config.is_on("add_prefix_space");
        tokenizer.with_pre_tokenizer(Some(steps));
    }
}

/// Older files prepend a space after every special token. Only `legacy` keeps that.
fn apply_llama(tokenizer: &mut Tokenizer, config: &Config) -> Result<()> {
    let first_normalizer = match tokenizer.get_normalizer() {
        Some(NormalizerWrapper::Sequence(steps)) => steps.as_ref().first(),
        _ => None,
    };
    let has_prepend = matches!(first_normalizer, Some(NormalizerWrapper::Prepend(_)));
    let has_metaspace = matches!(
        tokenizer.get_pre_tokenizer(),
        Some(PreTokenizerWrapper::Metaspace(_))
    );
    if !has_prepend && !has_metaspace {
        return Ok(());
    }
    let scheme = if flag(config, "add_prefix_space") == Some(false) {
        PrependScheme::Never
    } else if config.is_on("legacy") {
        PrependScheme::Always
    } else {
        PrependScheme::First
    };
    tokenizer.with_normalizer(None::<NormalizerWrapper>)?;
    tokenizer.with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false)));
    Ok(())
}

fn apply_bert(tokenizer: &mut Tokenizer, config: &Config) -> Result<()> {
    if let Some(NormalizerWrapper::BertNormalizer(_)) = tokenizer.get_normalizer() {
        let chinese = flag(config, "tokenize_chinese_chars").unwrap_or(true);
        let lowercase = flag(config, "do_lower_case").unwrap_or(true);
        let normalizer =
            BertNormalizer::new(true, chinese, flag(config, "strip_accents"), lowercase);
        tokenizer.with_normalizer(Some(normalizer))?;
    }
    Ok(())
}

/// Adds `added_tokens_decoder`. If both files have a token, the config's options win.
fn add_listed_tokens(tokenizer: &mut Tokenizer, config: &Config) -> Result<()> {
    let Some(Value::Object(entries)) = config.raw("added_tokens_decoder") else {
        return Ok(());
    };
    let existing = tokenizer.get_added_vocabulary().get_added_tokens_decoder();
    let mut listed = Vec::new();
    for (id, token) in entries {
        if let Ok(id) = id.parse::<u32>()
            && let Ok(token) = serde_json::from_value::<AddedToken>(token.clone())
            && existing.get(&id) != Some(&token)
        {
            listed.push((id, token));
        }
    }
    listed.sort_by_key(|&(id, _)| id);
    if !listed.is_empty() {
        tokenizer.add_tokens(listed.into_iter().map(|(_, token)| token))?;
    }
    Ok(())
}

/// Adds the special tokens that the config names, so that they are never split.
fn add_special_tokens(tokenizer: &mut Tokenizer, config: &Config) -> Result<()> {
    let named = special_tokens(config);
    let extra = EXTRA_TOKEN_KEYS
        .iter()
        .find(|key| config.is_on(key))
        .and_then(|key| config.raw(key)?.as_array());
    let existing = tokenizer.get_added_vocabulary().get_vocab();
    let missing: Vec<_> = named
        .values()
        .chain(extra.into_iter().flatten())
        .filter_map(token_text)
        .filter(|text| !existing.contains_key(*text))
        .map(|text| AddedToken::from(text, true))
        .collect();
    if !missing.is_empty() {
        tokenizer.add_tokens(missing)?;
    }
    Ok(())
}

pub fn token_text(token: &Value) -> Option<&str> {
    token.as_str().or_else(|| token["content"].as_str())
}

/// The text of each token with a role, such as `eos_token` or a model's own `image_token`.
pub fn special_tokens(config: &Config) -> Map<String, Value> {
    let custom = config
        .entries()
        .iter()
        .filter(|(role, _)| role.ends_with("_token"));
    let extra = config
        .raw("extra_special_tokens")
        .and_then(Value::as_object)
        .into_iter()
        .flatten();
    // Tokens without an id get one in this order.
    let mut tokens = Vec::from_iter(
        SPECIAL_TOKEN_KEYS
            .into_iter()
            .filter_map(|role| Some((role, config.raw(role)?))),
    );
    tokens.extend(
        custom
            .chain(extra)
            .map(|(role, token)| (role.as_str(), token)),
    );
    tokens
        .into_iter()
        .filter_map(|(role, token)| Some((role.into(), token_text(token)?.into())))
        .collect()
}

/// A chat template other than the default one, such as `tool_use`.
pub fn named_template(folder: &Folder, config: &Config, name: &str) -> ops::Result<Option<String>> {
    let file = folder.text(&format!("additional_chat_templates/{name}.jinja"))?;
    if file.is_some() || folder.has("chat_template.jinja") {
        return Ok(file);
    }
    let mut listed = config
        .raw("chat_template")
        .and_then(Value::as_array)
        .into_iter()
        .flatten();
    Ok(listed
        .find(|entry| entry["name"] == name)
        .and_then(|entry| entry["template"].as_str())
        .map(String::from))
}
