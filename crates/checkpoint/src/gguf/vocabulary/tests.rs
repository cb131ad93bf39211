use serde_json::{Value, json};
use tokenizers::Tokenizer;

use crate::Config;
use crate::gguf::tokens::GgufVocab;
use crate::tokenizer::pipeline::byte_level_name;

/// `keys` follow `tokenizer.ggml.`.
fn vocab(keys: &Value) -> GgufVocab {
    let entries = keys.as_object().unwrap().iter();
    let entries = entries.map(|(key, value)| (format!("tokenizer.ggml.{key}"), value.clone()));
    let metadata = Config::new("a.gguf", Value::Object(entries.collect()));
    GgufVocab::read(&metadata.unwrap().into()).unwrap()
}

fn load(keys: &Value) -> Tokenizer {
    let file = super::tokenizer(&vocab(keys)).unwrap();
    file.parse().unwrap()
}

fn refusal(keys: &Value) -> String {
    super::tokenizer(&vocab(keys)).unwrap_err().to_string()
}

fn tokens(keys: &Value, text: &str) -> String {
    let encoding = load(keys).encode(text, true).unwrap();
    encoding.get_tokens().join(" ")
}

fn with(keys: &Value, key: &str, value: impl Into<Value>) -> Value {
    let mut keys = keys.clone();
    keys[key] = value.into();
    keys
}

/// One token for each byte.
fn byte_level(pre: &str) -> Value {
    let tokens = Vec::from_iter((0..=255).map(|byte| byte_level_name(&[byte])));
    json!({"model": "gpt2", "pre": pre, "tokens": tokens})
}

#[test]
fn each_pre_tokenizer_cuts_its_own_words() {
    // A `|` stands between words.
    let cases = [
        ("mpt", "It|'s| 12345| '|S"),
        ("starcoder", "a| |1|2|3| b"),
        ("", "a|``|#| |123|4"),
        ("falcon", "a|`#| |123|4"),
        ("chameleon", "a|!|?|  |b|1|2"),
        ("bloom", "a-1| b|,| c"),
        ("viking", "a-|1|2| b"),
        ("glm4", "IT|'S| |123|45|!\n"),
        ("hunyuan", "IT|'S| |1|2|!\n"),
        ("qwen35", "ne\u{301}e| |1|2"),
        ("laguna", "a|!|\n\n|b"),
        ("seed-coder", "a|!|\n|1|2"),
        ("ufakzeka", "Ali|'den| |1|2"),
        ("minicpm5", "a|  |123|4"),
        ("k2-horizon", "a\u{200c}b| |123|4"),
        ("exaone-moe", "a b c|!\n|\n"),
        ("jais-2", "a|    |  | b"),
        ("pixtral", "camel|Case|'s|1|2|!\n/"),
        ("tekken-num3", "a|12|345|678"),
        ("gpt-4o", "camel|Case's|123|45|!\n/"),
        ("tiny_aya", "a| |12|345| b"),
        ("youtu", "a|한글|漢字|1|2"),
        ("flint", "a|漢か|B's|123|4"),
        ("kimi-k2", "a|漢字|B's|123|4"),
        ("deepseek-llm", "é| b|!?|\n|漢|1234|  "),
        ("deepseek-coder", "a| b|!?|\n|1|2"),
        ("deepseek-v3", "a|.b|漢か|123|4|!\n"),
        ("spark2_5", "a|.b|1|2|!|\n"),
        ("afmoe", "a|한글|1|234|.b"),
        ("superbpe", "a b |1|234| c"),
        ("zonos3", "a b|!?|c, d|123|4"),
    ];
    for (pre, words) in cases {
        let text = words.replace('|', "");
        let tokenizer = load(&byte_level(pre));
        let encoding = tokenizer.encode(text.as_str(), false).unwrap();
        let tokens = Vec::from_iter(encoding.get_ids().iter().zip(encoding.get_word_ids()));
        let cut = tokens.chunk_by(|a, b| a.1 == b.1).map(|word| {
            String::from_utf8(word.iter().map(|&(&id, _)| id as u8).collect()).unwrap()
        });
        assert_eq!(Vec::from_iter(cut).join("|"), words, "{pre}");
    }
}

#[test]
fn a_pre_tokenizer_implies_bos_and_whole_words() {
    let keys = json!({
        "model": "gpt2", "tokens": ["<s>", "a", "b", "ab"], "bos_token_id": 0,
        "merges": ["a missing", "b a"],
    });
    for (pre, expected) in [("falcon3", "<s> ab"), ("glm4", "ab"), ("dbrx", "a b")] {
        assert_eq!(tokens(&with(&keys, "pre", pre), "ab"), expected);
    }
    let keys = with(&with(&keys, "pre", "falcon3"), "add_bos_token", false);
    assert_eq!(tokens(&keys, "ab"), "ab");
}

#[test]
fn recorded_normalizers_apply() {
    let keys = byte_level("gpt-2");
    let normalized = |key: &str, text: &str| {
        let tokenizer = load(&with(&keys, &format!("normalizer.{key}"), true));
        let encoding = tokenizer.encode(text, false).unwrap();
        tokenizer.decode(encoding.get_ids(), false).unwrap()
    };
    assert_eq!(normalized("nfc", "E\u{301}"), "É");
    assert_eq!(normalized("lowercase", "E\u{301}"), "e\u{301}");
    assert_eq!(normalized("strip_accents", "É"), "E");
}

#[test]
fn gemma4_merges_characters_and_falls_back_to_bytes() {
    let keys = json!({
        "model": "gemma4", "bos_token_id": 0, "add_bos_token": false,
        "tokens": ["<bos>", "▁", "a", "▁a", "\n", "\n\n", "<0xC3>", "<0xA9>"],
        "token_type": [3, 1, 1, 1, 1, 1, 6, 6],
        "merges": ["▁ a", "\n \n"],
    });
    assert_eq!(tokens(&keys, "a a\n\né"), "<bos> a ▁a \n\n <0xC3> <0xA9>");
    assert_eq!(load(&keys).decode(&[3, 5, 6, 7], false).unwrap(), " a\n\né");
    let first = with(&keys, "metaspace.prepend_scheme", "first");
    assert_eq!(tokens(&first, "a\na<bos>a"), "<bos> ▁a \n a <bos> a");
    let mmbert = with(&with(&keys, "model", "gpt2"), "pre", "mmbert");
    assert_eq!(tokens(&mmbert, "a\n\na"), "▁a \n\n ▁a");
}

#[test]
fn bert_gets_its_pieces_back() {
    let keys = json!({
        "model": "bert", "unknown_token_id": 0, "cls_token_id": 1, "seperator_token_id": 2,
        "tokens": ["[UNK]", "[CLS]", "[SEP]", "▁tea", "pot", "▁!", "▁Tea", "▁téa"],
        "token_type": [3, 3, 3, 1, 1, 1, 1, 1],
    });
    assert_eq!(
        tokens(&keys, "Téapot! pot"),
        "[CLS] tea ##pot ! [UNK] [SEP]"
    );
    let cased = with(&keys, "normalizer.lowercase", false);
    assert_eq!(tokens(&cased, "Tea téa"), "[CLS] Tea téa [SEP]");
    let accented = with(&keys, "normalizer.strip_accents", false);
    assert_eq!(tokens(&accented, "Téa"), "[CLS] téa [SEP]");
    for (count, second) in [(1, 0), (2, 1)] {
        let tokenizer = load(&with(&keys, "token_type_count", count));
        let pair = tokenizer.encode(("tea", "!"), true).unwrap();
        assert_eq!(pair.get_ids(), [1, 3, 2, 5, 2]);
        assert_eq!(pair.get_type_ids(), [0, 0, 0, second, second]);
    }
    assert!(refusal(&with(&keys, "seperator_token_id", 8)).contains("seperator_token_id"));
}

/// A table that replaces `A` with `a`.
fn charsmap(leaf: u32) -> Vec<u8> {
    let mut units = [0u32; 512];
    units[0] = 256 << 10;
    units[256 ^ 65] = 1 << 10 | 1 << 8 | 65;
    units[256 ^ 65 ^ 1] = 1 << 31 | leaf;
    let trie = units.map(u32::to_le_bytes);
    [&2048u32.to_le_bytes(), trie.as_flattened(), b"a\0"].concat()
}

fn unigram() -> Value {
    json!({
        "model": "t5", "add_space_prefix": true,
        "tokens": ["<pad>", "</s>", "<unk>", "▁", "a", "b", "▁a", "ab"],
        "token_type": [3, 3, 2, 1, 1, 1, 1, 1],
        "scores": [0, 0, 0, -1, -9, -5, -2, -3],
    })
}

#[test]
fn t5_takes_the_likeliest_pieces() {
    let keys = unigram();
    assert_eq!(tokens(&keys, "ab  a "), "▁ ab ▁ ▁a ▁ </s>");
    assert_eq!(load(&keys).encode("??", false).unwrap().get_ids(), [3, 2]);
    let tidy = with(&keys, "remove_extra_whitespaces", true);
    assert_eq!(tokens(&tidy, " ab  a "), "▁ ab ▁a </s>");
    assert_eq!(
        tokens(&with(&keys, "add_space_prefix", false), "a"),
        "a </s>"
    );
    let mapped = with(&keys, "precompiled_charsmap", charsmap(0));
    assert_eq!(tokens(&mapped, "Ab"), "▁ ab </s>");
    let roberta = load(&with(&keys, "seperator_token_id", 1));
    let pair = roberta.encode(("a", "a"), true).unwrap();
    assert_eq!(pair.get_ids(), [6, 1, 1, 6, 1]);
}

#[test]
fn what_is_not_understood_is_refused_by_name() {
    let mut wild_root = charsmap(0);
    wild_root[6] = 0xff;
    let cases = [
        (unigram(), "model", json!("rwkv")),
        (unigram(), "scores", json!([0])),
        (
            unigram(),
            "precompiled_charsmap",
            json!([255, 255, 255, 255]),
        ),
        (unigram(), "precompiled_charsmap", json!(charsmap(3))),
        (unigram(), "precompiled_charsmap", json!(wild_root)),
        (byte_level("gpt-2"), "pre", json!("new")),
        (
            byte_level("gpt-2"),
            "metaspace.prepend_scheme",
            json!("first"),
        ),
        (
            byte_level("gemma4"),
            "metaspace.prepend_scheme",
            json!("last"),
        ),
    ];
    for (keys, key, value) in cases {
        let message = refusal(&with(&keys, key, value));
        assert!(
            message.contains(&format!("tokenizer.ggml.{key}")),
            "{message}"
        );
    }
}

#[test]
fn a_tool_use_template_stands_in_for_the_default() {
    let keys = json!({"tokenizer.chat_template.tool_use": "T", "tokenizer.chat_template.rag": "R"});
    let metadata = Config::new("a.gguf", keys).unwrap();
    let config = super::tokenizer_config(&GgufVocab::read(&metadata.into()).unwrap());
    let templates = config["chat_template"].as_array().unwrap();
    for (name, template) in [("default", "T"), ("tool_use", "T"), ("rag", "R")] {
        assert!(templates.contains(&json!({"name": name, "template": template})));
    }
}

#[test]
fn tokens_are_written_once_and_in_order() {
    let keys = json!({
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": ["b", "a", "\"", "a", "ab", "c"],
        "merges": ["a b", "a c", "ab"],
    });
    let file = super::tokenizer(&vocab(&keys)).unwrap();
    let tables = r#""vocab":{"b":0,"a":1,"\"":2,"ab":4,"c":5},"merges":[["a","b"]]"#;
    assert!(file.contains(tables), "{file}");
    assert!(refusal(&with(&keys, "merges", [1])).contains("a list of strings"));
}
