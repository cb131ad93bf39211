//! Converts GPT-2's pair of files, `vocab.json` and `merges.txt`.

use std::collections::BTreeMap;

use ops::Result;
use serde_json::{Value, json};

use super::class::GENERIC;
use super::damaged;
use super::files::{MERGES, VOCAB};
use super::merges::Merge;
use super::pipeline::{self, SplitPattern};
use super::settings::Settings;
use super::vocab::Vocab;

const KNOWN_CLASSES: &str =
    "GPT2Tokenizer, GPTNeoXTokenizer, Qwen2Tokenizer, Qwen3_5Tokenizer and RobertaTokenizer";
const END: &str = "<|endoftext|>";

pub fn convert(vocab: &str, merges: &str, settings: &mut Settings) -> Result<Value> {
    let class = match settings.resolved_class() {
        GENERIC => settings.default_class(),
        class => class,
    };
    let is_roberta = class == "RobertaTokenizer";
    let gpt2 = json!({"bos_token": END, "eos_token": END, "unk_token": END});
    let qwen = json!({"eos_token": END, "unk_token": END, "pad_token": END});
    let (pattern, is_normalized, defaults) = match class {
        "GPT2Tokenizer" | "CodeGenTokenizer" => (None, false, gpt2),
        "GPTNeoXTokenizer" => {
            let mut defaults = gpt2;
            defaults["pad_token"] = "<|padding|>".into();
            (None, true, defaults)
        }
        "Qwen2Tokenizer" => (Some(SplitPattern::Qwen2), true, qwen),
        "Qwen3_5Tokenizer" => (Some(SplitPattern::Qwen3_5), true, qwen),
        "RobertaTokenizer" => {
            let defaults = json!({
                "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "sep_token": "</s>",
                "pad_token": "<pad>", "cls_token": "<s>", "mask_token": "<mask>",
            });
            (None, false, defaults)
        }
        _ => return Err(settings.unknown_class(VOCAB, KNOWN_CLASSES)),
    };
    settings.set_defaults(defaults);

    let ids: BTreeMap<String, u32> =
        serde_json::from_str(vocab).map_err(|cause| damaged(VOCAB, cause))?;
    let mut vocab = Vocab::new(VOCAB, ids.into_iter().map(|(token, id)| (id, token)))?;
    let merges = read_merges(merges, &vocab)?;
    settings.add_tokens(&mut vocab);
    let add_prefix_space = settings.config.or("add_prefix_space", false)?;
    let pre_tokenizer = match pattern {
        Some(pattern) => pattern.pre_tokenizer(add_prefix_space),
        None => pipeline::byte_level(true, add_prefix_space),
    };
    let post_processor = if is_roberta {
        settings.roberta_post_processor("cls_token", "sep_token", &vocab)
    } else {
        settings.post_processor(&vocab)?
    };
    let mut file = json!({
        "added_tokens": vocab.added_tokens(),
        "normalizer": pipeline::nfc(is_normalized),
        "pre_tokenizer": pre_tokenizer,
        "post_processor": post_processor,
        "decoder": pipeline::byte_level_decoder(),
    });
    file["model"] = vocab.bpe(merges, json!({}));
    Ok(file)
}

fn read_merges<'a>(text: &'a str, vocab: &Vocab) -> Result<Vec<Merge<'a>>> {
    let mut merges = Vec::new();
    for (number, line) in (1..).zip(text.lines()) {
        if line.is_empty() || line.starts_with("#version") {
            continue;
        }
        let pair = line.split_once(' ').filter(|&(left, right)| {
            let tokens = [left, right, &format!("{left}{right}")];
            tokens.iter().all(|token| vocab.contains(token))
        });
        let Some(pair) = pair else {
            let cause = format!("line {number} does not join two tokens of {VOCAB} into a third");
            return Err(damaged(MERGES, cause));
        };
        merges.push(pair.into());
    }
    Ok(merges)
}
