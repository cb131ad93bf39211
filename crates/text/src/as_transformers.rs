//! What transformers, and so vLLM, changes in a `tokenizer.json` because of `tokenizer_config.json`.

use checkpoint::Config;
use serde_json::Value;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{AddedToken, NormalizerWrapper, PreTokenizerWrapper, Result, Tokenizer};

pub fn adjust(tokenizer: &mut Tokenizer, config: &Config) -> Result<()> {
    let class = config.raw("tokenizer_class").and_then(Value::as_str).unwrap_or_default();
    // This class gets GPT-2's split alone, without the steps that its file puts first. Files with a split of their own keep it.
    if class.starts_with("GPT2Tokenizer")
        && let Some(PreTokenizerWrapper::Sequence(steps)) = tokenizer.get_pre_tokenizer()
        && let Some(&PreTokenizerWrapper::ByteLevel(last)) = steps.as_ref().last()
        && last.use_regex
    {
        tokenizer.with_pre_tokenizer(Some(last));
    }
    // Older files put a space after every special token, which `legacy: false` turns off.
    if class.starts_with("LlamaTokenizer")
        && config.raw("legacy") == Some(&false.into())
        && let Some(NormalizerWrapper::Sequence(steps)) = tokenizer.get_normalizer()
        && matches!(steps.as_ref().first(), Some(NormalizerWrapper::Prepend(_)))
    {
        tokenizer.with_normalizer(None::<NormalizerWrapper>)?;
        tokenizer.with_pre_tokenizer(Some(Metaspace::new('▁', PrependScheme::First, false)));
    }
    let listed = config.raw("added_tokens_decoder").and_then(Value::as_object).into_iter().flatten();
    let mut listed: Vec<(u32, _)> = listed
        .filter_map(|(id, token)| Some((id.parse().ok()?, serde_json::from_value::<AddedToken>(token.clone()).ok()?)))
        .collect();
    listed.retain(|(_, token)| !tokenizer.get_added_vocabulary().get_vocab().contains_key(&token.content));
    listed.sort_by_key(|&(id, _)| id);
    if !listed.is_empty() {
        tokenizer.add_tokens(listed.into_iter().map(|(_, token)| token))?;
    }
    Ok(())
}
