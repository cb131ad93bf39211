//! Damaged GGUF files must give errors, and never a panic.

use checkpoint::{Adapter, Checkpoint, Config, Declared, Folder, HubSettings};
use fastrand::Rng;
use ops::{Result, Role, Source};
use serde_json::json;

use crate::fuzz;

const INPUTS: usize = 256;
const OUTPUTS: usize = 4;
/// Every tensor begins at the first of these.
const DATA_BYTES: usize = 2 * OUTPUTS * INPUTS * 4 + 8;
const TYPES: [u32; 29] = [
    0, 1, 2, 3, 6, 7, 8, 10, 11, 12, 13, 14, 16, 17, 18, 19, 20, 21, 22, 23, 29, 30, 34, 35, 39,
    40, 41, 42, 43,
];
/// NVFP4 and F8_E4M3.
const SCALED_TYPES: [u32; 2] = [40, 43];
const TOKENIZERS: [&str; 6] = ["llama", "gpt2", "gemma4", "whitespace", "t5", "bert"];

#[derive(Clone, Copy)]
struct Seed {
    ggml_type: u32,
    tokenizer: &'static str,
    is_adapter: bool,
}

impl Seed {
    const PLAIN: Self = Self {
        ggml_type: 8,
        tokenizer: "llama",
        is_adapter: false,
    };

    fn random(random: &mut Rng) -> Self {
        Self {
            ggml_type: random.choice(TYPES).unwrap(),
            tokenizer: random.choice(TOKENIZERS).unwrap(),
            is_adapter: random.u8(..4) == 0,
        }
    }

    /// Their names, sizes from the innermost, and types.
    fn tensors(self) -> Vec<(&'static str, &'static [usize], u32)> {
        let matrix = &[INPUTS, OUTPUTS][..];
        if self.is_adapter {
            return vec![
                ("blk.0.attn_q.weight.lora_a", &[INPUTS, 2], self.ggml_type),
                ("blk.0.attn_q.weight.lora_b", &[2, OUTPUTS], 0),
            ];
        }
        let mut tensors = vec![
            ("blk.0.attn_q.weight", matrix, self.ggml_type),
            (
                "blk.0.ffn_up_exps.weight",
                &[INPUTS, OUTPUTS, 2],
                self.ggml_type,
            ),
            ("token_embd.weight", matrix, 1),
            ("rope_freqs.weight", &[1], 0),
        ];
        if SCALED_TYPES.contains(&self.ggml_type) {
            tensors.push(("blk.0.attn_q.scale", &[1], 0));
            tensors.push(("blk.0.ffn_up_exps.scale", &[2], 0));
        }
        tensors
    }
}

fn u64_bytes(number: u64) -> Vec<u8> {
    number.to_le_bytes().into()
}

fn u32_bytes(number: u32) -> Vec<u8> {
    number.to_le_bytes().into()
}

fn text(text: &str) -> Vec<u8> {
    [u64_bytes(text.len() as u64), text.into()].concat()
}

fn valid_file(seed: Seed) -> Vec<u8> {
    let number = |value| [u32_bytes(4), u32_bytes(value)].concat();
    let string = |value| [u32_bytes(8), text(value)].concat();
    let list = |type_id, items: [Vec<u8>; 3]| {
        [
            u32_bytes(9),
            u32_bytes(type_id),
            u64_bytes(3),
            items.concat(),
        ]
        .concat()
    };
    let file_type = if seed.is_adapter { "adapter" } else { "model" };
    let metadata = [
        ("general.architecture", string("llama")),
        ("general.type", string(file_type)),
        ("adapter.lora.alpha", number(8)),
        ("general.alignment", number(8)),
        ("llama.embedding_length", number(256)),
        ("llama.attention.head_count", number(128)),
        ("llama.block_count", number(1)),
        ("tokenizer.ggml.model", string(seed.tokenizer)),
        ("tokenizer.ggml.pre", string("llama-bpe")),
        (
            "tokenizer.ggml.merges",
            list(8, ["a é", "é a", " "].map(text)),
        ),
        (
            "tokenizer.ggml.token_type",
            list(5, [2, 1, 4].map(u32_bytes)),
        ),
        ("tokenizer.ggml.tokens", list(8, ["a", "é", "aé"].map(text))),
        ("tokenizer.ggml.scores", list(6, [0, 0, 0].map(u32_bytes))),
        ("tokenizer.ggml.bos_token_id", number(2)),
        ("tokenizer.ggml.unknown_token_id", number(0)),
        ("tokenizer.ggml.seperator_token_id", number(1)),
    ];
    let tensors = seed.tensors();
    let mut bytes = [
        b"GGUF".into(),
        u32_bytes(3),
        u64_bytes(tensors.len() as u64),
        u64_bytes(metadata.len() as u64),
    ]
    .concat();
    bytes.extend(
        metadata
            .into_iter()
            .flat_map(|(key, value)| [text(key), value].concat()),
    );
    for (name, shape, type_id) in tensors {
        let sizes = shape
            .iter()
            .flat_map(|&size| u64_bytes(size as u64))
            .collect();
        bytes.extend(
            [
                text(name),
                u32_bytes(shape.len() as u32),
                sizes,
                u32_bytes(type_id),
                u64_bytes(0),
            ]
            .concat(),
        );
    }
    bytes.resize(bytes.len() + DATA_BYTES, 1);
    bytes
}

fn load(path: &std::path::Path, bytes: &[u8], hub: &HubSettings) -> Result<()> {
    std::fs::remove_file(path).ok();
    std::fs::write(path, bytes).unwrap();
    let folder = Folder::open(path.to_str().unwrap(), hub)?;
    if !folder.has("config.json") {
        return load_adapter(&folder);
    }
    for name in [
        "config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "generation_config.json",
    ] {
        folder.config(name)?;
    }
    let declared = Declared::read(&folder, &folder.model_config()?)?;
    let checkpoint = Checkpoint::open(&folder, declared, &mut Vec::new())
        .unwrap()
        .unwrap();
    for module in [
        "layers.0.self_attn.q_proj",
        "layers.0.mlp.experts.1.up_proj",
        "embed_tokens",
    ] {
        checkpoint
            .matrix(
                &format!("model.{module}"),
                OUTPUTS,
                INPUTS,
                Role::Projection,
            )?
            .values()?;
    }
    Ok(())
}

fn load_adapter(folder: &Folder) -> Result<()> {
    let base = Config::new("config.json", json!({"head_dim": 4}))?;
    let adapter = Adapter::open("a", folder, &base)?;
    adapter.content_hash()?;
    if let Some(pair) = adapter.find("llama", "layers.0.self_attn.q_proj", OUTPUTS, INPUTS)? {
        pair.down.values()?;
        pair.up.values()?;
    }
    adapter.expect_all_used()
}

#[test]
fn only_tokens_may_be_invalid_utf8() {
    let folder = tempfile::tempdir().unwrap();
    let load_with_invalid = |string: &str| {
        let mut bytes = valid_file(Seed::PLAIN);
        let encoded = text(string);
        let start = bytes
            .windows(encoded.len())
            .position(|window| window == encoded)
            .unwrap();
        bytes[start + encoded.len() - 1] = 0xff;
        load(
            &folder.path().join("a.gguf"),
            &bytes,
            &HubSettings::from_env(),
        )
    };
    load_with_invalid("aé").unwrap();
    for string in ["llama", "general.alignment", "token_embd.weight"] {
        let error = load_with_invalid(string).unwrap_err();
        assert!(error.message.contains("is not UTF-8"), "{error}");
    }
}

#[test]
fn mutations_never_panic() {
    let folder = tempfile::tempdir().unwrap();
    let hub = HubSettings::from_env();
    let path = folder.path().join("a.gguf");
    for (index, ggml_type) in TYPES.into_iter().enumerate() {
        for is_adapter in [false, true] {
            let seed = Seed {
                ggml_type,
                tokenizer: TOKENIZERS[index % TOKENIZERS.len()],
                is_adapter,
            };
            load(&path, &valid_file(seed), &hub).unwrap();
        }
    }
    fuzz(8_000, |random| {
        let mut bytes = valid_file(Seed::random(random));
        let header = bytes.len() - DATA_BYTES;
        // The first blocks.
        random.fill(&mut bytes[header..header + 256]);
        for _ in 0..random.usize(1..3) {
            let position = random.usize(..header);
            match random.u8(..4) {
                0 => bytes[position] = random.u8(..),
                1 => bytes[position] = random.u8(..40),
                2 => bytes[position..position + 8]
                    .copy_from_slice(&u64_bytes(random.u64(..) >> random.u8(..64))),
                _ => bytes[position..position + 8].fill(255 * random.u8(..2)),
            }
        }
        bytes.truncate(random.usize(..20 * bytes.len()));
        load(&path, &bytes, &hub).is_ok()
    });
}
