//! Damaged pickles give an error or a weight, and never a panic or a hang.

use std::io::{Cursor, Write};
use std::path::Path;

use checkpoint::{Checkpoint, Declared, Folder, HubSettings};
use fastrand::Rng;
use ops::{Result, Role, Source};

use crate::fuzz;

const DATA: [u8; 32] = *b"0123456789:;<=>?0123456789:;<=>?";

fn text(text: &str) -> Vec<u8> {
    [
        &b"X"[..],
        &(text.len() as u32).to_le_bytes()[..],
        text.as_bytes(),
    ]
    .concat()
}

fn global(name: &str) -> Vec<u8> {
    let (module, name) = name.rsplit_once('.').unwrap();
    format!("c{module}\n{name}\n").into_bytes()
}

fn number(number: u8) -> Vec<u8> {
    vec![b'K', number]
}

fn tuple(items: &[Vec<u8>]) -> Vec<u8> {
    [b"(".to_vec(), items.concat(), b"t".to_vec()].concat()
}

fn call(name: &str, arguments: &[Vec<u8>]) -> Vec<u8> {
    [global(name), tuple(arguments), b"Rq\x01".to_vec()].concat()
}

fn dict(entries: &[(&str, Vec<u8>)]) -> Vec<u8> {
    [
        b"}q\x02(".to_vec(),
        entries
            .iter()
            .flat_map(|(key, value)| [text(key), value.clone()].concat())
            .collect(),
        b"u".to_vec(),
    ]
    .concat()
}

fn tensor(storage: &str, len: u8, shape: [u8; 2], strides: [u8; 2]) -> Vec<u8> {
    let storage = [
        tuple(&[
            text("storage"),
            global(storage),
            text("0"),
            text("cpu"),
            number(len),
        ]),
        b"Q".to_vec(),
    ]
    .concat();
    call(
        "torch._utils._rebuild_tensor_v2",
        &[
            storage,
            number(0),
            tuple(&shape.map(number)),
            tuple(&strides.map(number)),
        ],
    )
}

/// A transposed dense weight, and a torchao subclass.
fn state_dict() -> Vec<u8> {
    let state = dict(&[
        ("qdata", tensor("torch.CharStorage", 32, [2, 8], [8, 1])),
        ("scale", tensor("torch.BFloat16Storage", 16, [2, 2], [2, 1])),
        (
            "zero_point",
            tensor("torch.CharStorage", 32, [2, 2], [2, 1]),
        ),
        ("block_size", tuple(&[1, 4].map(number))),
    ]);
    let rebuild = global("torch._utils._rebuild_wrapper_subclass");
    let subclass = call(
        "torch._tensor._rebuild_from_type_v2",
        &[
            rebuild,
            global("torchao.quantization.Int8Tensor"),
            tuple(&[]),
            state,
        ],
    );
    [
        b"\x80\x02".to_vec(),
        dict(&[
            (
                "a.weight",
                tensor("torch.BFloat16Storage", 16, [2, 8], [1, 2]),
            ),
            ("b.weight", subclass),
        ]),
        b".".to_vec(),
    ]
    .concat()
}

fn archive(pickle: &[u8]) -> Vec<u8> {
    let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in [("model/data.pkl", pickle), ("model/data/0", &DATA)] {
        zip.start_file(name, zip::write::SimpleFileOptions::default())
            .unwrap();
        zip.write_all(bytes).unwrap();
    }
    zip.finish().unwrap().into_inner()
}

fn legacy_file(pickle: &[u8]) -> Vec<u8> {
    [
        &b"K\x01.K\x02.}."[..],
        pickle,
        &tuple(&[text("0")]),
        b".",
        &[0; 8],
        &DATA,
    ]
    .concat()
}

fn load(folder: &Path, file: &[u8], hub: &HubSettings) -> Result<[Vec<f32>; 2]> {
    std::fs::remove_file(folder.join("pytorch_model.bin")).ok();
    std::fs::write(folder.join("pytorch_model.bin"), file).unwrap();
    let folder = Folder::open(folder.to_str().unwrap(), hub)?;
    let checkpoint = Checkpoint::open(&folder, Declared::default(), &mut Vec::new())
        .map_err(|mut errors| errors.remove(0))?
        .unwrap();
    let [a, b] = ["a", "b"].map(|name| checkpoint.matrix(name, 2, 8, Role::Projection)?.values());
    Ok([a?, b?])
}

fn mutate(bytes: &mut Vec<u8>, random: &mut Rng) {
    for _ in 0..random.usize(1..4) {
        let position = random.usize(..bytes.len());
        let source = random.usize(..bytes.len());
        let numbers: Vec<_> = (1..bytes.len())
            .filter(|&index| bytes[index - 1] == b'K')
            .collect();
        match (random.u8(..7), random.choice(numbers)) {
            (0, Some(number)) => bytes[number] = random.u8(..20),
            (1, Some(number)) => {
                let large = random.u64(..) >> random.u8(..64);
                let long1 = [&[0x8a, 8][..], &large.to_le_bytes()].concat();
                bytes.splice(number - 1..=number, long1);
            }
            (2, _) => bytes[position] = random.u8(..),
            (3, _) => {
                let opcode = random
                    .choice(*b"()}]tuesabRQN0hq\x85\x86\x81\x93\x94")
                    .unwrap();
                bytes.insert(position, opcode);
            }
            (4, _) => {
                let memo_lookup = [b'h', random.u8(1..3)];
                bytes.splice(position..position, memo_lookup);
            }
            (5, _) => {
                let end = bytes.len().min(source + random.usize(..200));
                let copy = bytes[source..end].to_vec();
                bytes.splice(position..position, copy);
            }
            _ => {
                let start = position.max(1);
                let end = bytes.len().min(start + random.usize(..30));
                bytes.drain(start..end);
            }
        }
    }
}

#[test]
fn strings_must_be_utf8_but_bytes_need_not() {
    let folder = tempfile::tempdir().unwrap();
    let load_with_entry = |value: &[u8]| {
        let mut pickle = state_dict();
        let stop = pickle.pop().unwrap();
        pickle.extend([&text("extra"), value, b"s", &[stop]].concat());
        load(folder.path(), &archive(&pickle), &HubSettings::from_env())
    };
    load_with_entry(b"C\x01\xff").unwrap();
    let error = load_with_entry(b"\x8c\x01\xff").unwrap_err();
    assert!(error.message.contains("is not UTF-8"), "{error}");
}

#[test]
fn both_containers_give_the_same_weights() {
    let folder = tempfile::tempdir().unwrap();
    let hub = HubSettings::from_env();
    let [dense, quantized] = load(folder.path(), &archive(&state_dict()), &hub).unwrap();
    let stored = ops::Float::Bf16.decode_all(&DATA);
    assert_eq!(
        [dense[1], dense[8], quantized[5]],
        [stored[2], stored[1], 4.0 * stored[1]]
    );
    assert_eq!(
        load(folder.path(), &legacy_file(&state_dict()), &hub).unwrap(),
        [dense, quantized]
    );
}

#[test]
fn mutations_never_panic() {
    let folder = tempfile::tempdir().unwrap();
    let hub = HubSettings::from_env();
    fuzz(20_000, |random| {
        let container = if random.bool() { archive } else { legacy_file };
        let mut pickle = state_dict();
        let damages_container = random.u8(..4) == 0;
        if !damages_container {
            mutate(&mut pickle, random);
        }
        let mut file = container(&pickle);
        if damages_container {
            mutate(&mut file, random);
        }
        load(folder.path(), &file, &hub).is_ok()
    });
}

#[test]
fn cycles_depth_and_repetition_are_bounded() {
    let folder = tempfile::tempdir().unwrap();
    let hub = HubSettings::from_env();
    let values = [
        b"]q\x05h\x05a".to_vec(),
        [&b"N"[..], &[0x85; 100_000]].concat(),
        [&b"N"[..], &b"q\x050(h\x05h\x05h\x05h\x05t".repeat(22)].concat(),
    ];
    for value in values {
        let error = load(
            folder.path(),
            &archive(&[dict(&[("x", value)]), b".".to_vec()].concat()),
            &hub,
        )
        .unwrap_err();
        assert!(error.message.contains("at most 24 levels"), "{error}");
    }
}
