//! Damaged GGUF files must give errors, and never a panic.

use checkpoint::{Checkpoint, Declared, Folder, HubSettings};
use ops::{Result, Role, Source};

use crate::fuzz;

fn u64_bytes(number: u64) -> Vec<u8> {
    number.to_le_bytes().into()
}

fn u32_bytes(number: u32) -> Vec<u8> {
    number.to_le_bytes().into()
}

fn text(text: &str) -> Vec<u8> {
    [u64_bytes(text.len() as u64), text.into()].concat()
}

fn valid_file() -> Vec<u8> {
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
    let metadata = [
        ("general.architecture", string("llama")),
        ("general.alignment", number(8)),
        ("llama.embedding_length", number(32)),
        ("llama.attention.head_count", number(8)),
        ("llama.block_count", number(1)),
        ("tokenizer.ggml.model", string("llama")),
        ("tokenizer.ggml.tokens", list(8, ["a", "é", "aé"].map(text))),
        ("tokenizer.ggml.scores", list(6, [0, 0, 0].map(u32_bytes))),
        ("tokenizer.ggml.bos_token_id", number(2)),
    ];
    let tensors = [
        ("blk.0.attn_q.weight", &[32, 8][..], 8),
        ("blk.0.ffn_up_exps.weight", &[32, 8, 2], 2),
        ("token_embd.weight", &[32, 8], 1),
        ("rope_freqs.weight", &[2], 0),
    ];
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
        let sizes = shape.iter().flat_map(|&size| u64_bytes(size)).collect();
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
    bytes.resize(bytes.len() + 600, 1);
    bytes
}

fn load(path: &std::path::Path, bytes: &[u8], hub: &HubSettings) -> Result<()> {
    std::fs::remove_file(path).ok();
    std::fs::write(path, bytes).unwrap();
    let folder = Folder::open(path.to_str().unwrap(), hub)?;
    for name in [
        "config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "generation_config.json",
    ] {
        folder.config(name)?;
    }
    let checkpoint = Checkpoint::open(&folder, Declared::default(), &mut Vec::new())
        .unwrap()
        .unwrap();
    for module in [
        "layers.0.self_attn.q_proj",
        "layers.0.mlp.experts.1.up_proj",
        "embed_tokens",
    ] {
        checkpoint
            .matrix(&format!("model.{module}"), 8, 32, Role::Projection)?
            .values()?;
    }
    Ok(())
}

#[test]
fn only_tokens_may_be_invalid_utf8() {
    let folder = tempfile::tempdir().unwrap();
    let load_with_invalid = |string: &str| {
        let mut bytes = valid_file();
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
    load(&path, &valid_file(), &hub).unwrap();
    fuzz(20_000, |random| {
        let mut bytes = valid_file();
        let header = bytes.len() - 600;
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
