//! How a BPE tokenizer cuts a text into words. GGUF stores only a name, in `tokenizer.ggml.pre`.
//! Where llama.cpp adapts a model's regular expression to its own engine, the model's is used.

use crate::tokenizer::pipeline::{CONTRACTION, LEAD, LOWER, SPACES, SplitPattern, UPPER};

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const BLOOM: &str = r" ?[^(\s|.,!?…。，、।۔،)]+";
const DIGIT: &str = r"\p{N}";
const NUMBER: &str = r"\p{N}+";
const UP_TO_3_DIGITS: &str = r"\p{N}{1,3}";
const THREE_ASCII_DIGITS: &str = "[0-9]{3}";
/// Groups of three digits, counted from a number's end.
const THOUSANDS: &str = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))";
/// Anything but letters, digits and whitespace, with the space before it.
const OTHERS: &str = r" ?[^\s\p{L}\p{N}]+";
const PUNCTUATION: &str = r" ?[\p{P}\p{S}]+";
const LINES: &str = r"\n+";
const HAN_AND_KANA: &str = r"[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+";
const DEEPSEEK_CJK: &str = r"[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]+";
const DEEPSEEK_V3_WORD: &str = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+";
/// The letters that have case, in an older Unicode.
const DEEPSEEK_LETTERS: &str = concat!(
    r"\s?[A-Za-z\x{B5}\x{C0}-\x{D6}\x{D8}-\x{F6}\x{F8}-\x{1BA}\x{1BC}-\x{1BF}\x{1C4}-\x{293}",
    r"\x{295}-\x{2AF}\x{370}-\x{373}\x{376}\x{377}\x{37B}-\x{37D}\x{37F}\x{386}\x{388}-\x{38A}",
    r"\x{38C}\x{38E}-\x{3A1}\x{3A3}-\x{3F5}\x{3F7}-\x{481}\x{48A}-\x{52F}\x{531}-\x{556}",
    r"\x{10A0}-\x{10C5}\x{13A0}-\x{13F5}\x{13F8}-\x{13FD}\x{1C90}-\x{1CBA}\x{1CBD}-\x{1CBF}",
    r"\x{1D00}-\x{1D2B}\x{1D6B}-\x{1D77}\x{1D79}-\x{1D9A}\x{1E00}-\x{1F15}\x{1F18}-\x{1F1D}",
    r"\x{1F20}-\x{1F45}\x{1F48}-\x{1F4D}\x{1F50}-\x{1F57}\x{1F59}\x{1F5B}\x{1F5D}\x{1F5F}-\x{1F7D}",
    r"\x{1F80}-\x{1FB4}\x{1FB6}-\x{1FBC}\x{1FBE}\x{1FC2}-\x{1FC4}\x{1FC6}-\x{1FCC}",
    r"\x{1FD0}-\x{1FD3}\x{1FD6}-\x{1FDB}\x{1FE0}-\x{1FEC}\x{1FF2}-\x{1FF4}\x{1FF6}-\x{1FFC}",
    r"\x{2102}\x{2107}\x{210A}-\x{2113}\x{2115}\x{2119}-\x{211D}\x{2124}\x{2126}\x{2128}",
    r"\x{212A}-\x{212D}\x{212F}-\x{2134}\x{2139}\x{213C}-\x{213F}\x{2145}-\x{2149}\x{214E}\x{2183}",
    r"\x{2184}\x{2C00}-\x{2C7B}\x{2C7E}-\x{2CE4}\x{2CEB}-\x{2CEE}\x{2CF2}\x{2CF3}\x{A640}-\x{A66D}",
    r"\x{A680}-\x{A69B}\x{A722}-\x{A76F}\x{A771}-\x{A787}\x{A78B}-\x{A78E}\x{AB70}-\x{ABBF}",
    r"\x{FB00}-\x{FB06}\x{FB13}-\x{FB17}\x{FF21}-\x{FF3A}\x{FF41}-\x{FF5A}\x{10400}-\x{1044F}",
    r"\x{104B0}-\x{104D3}\x{104D8}-\x{104FB}\x{10C80}-\x{10CB2}\x{10CC0}-\x{10CF2}",
    r"\x{118A0}-\x{118DF}\x{1E900}-\x{1E943}]+",
);
/// Hangul, CJK punctuation, Bopomofo, and Han with kana, each on its own.
const YOUTU_SCRIPTS: &str = concat!(
    r"[\x{AC00}-\x{D7A3}\x{3131}-\x{318E}]+|[\x{FF01}\x{2026}\x{201C}\x{201D}\x{2018}\x{2019}",
    r"\x{2014}\x{FF1A}\x{FF1B}\x{FF0C}\x{3001}-\x{303F}\x{FE30}-\x{FE4F}]+|[\x{3105}-\x{312F}]+|[",
    r"\x{4E00}-\x{9FA5}\x{3040}-\x{309F}\x{30A0}-\x{30FF}]+",
);
/// The scripts of East and Southeast Asia.
const AFMOE_SCRIPTS: &str = concat!(
    r"[\x{4E00}-\x{9FFF}\x{3400}-\x{4DBF}\x{8C48}-\x{FAFF}\x{3040}-\x{309F}\x{30A0}-\x{30FF}",
    r"\x{FF65}-\x{FF9F}\x{2F00}-\x{2FDF}\x{E40}-\x{E7F}\x{E80}-\x{EFF}\x{1780}-\x{17FF}",
    r"\x{1000}-\x{109F}\x{AA60}-\x{AA7F}\x{A9E0}-\x{A9FF}\x{AC00}-\x{D7AF}\x{1100}-\x{11FF}]+",
);

/// Each regular expression cuts the pieces that those before it have left.
pub fn regexes(pre: &str) -> Option<Vec<String>> {
    let list = |regexes: &[&str]| regexes.iter().map(|&regex| regex.into()).collect();
    let llama3_with = |letters: &str, number: &str, others: &str, spaces: &str| {
        format!("{CONTRACTION}|{LEAD}{letters}+|{number}|{others}|{spaces}")
    };
    let others_to_line_end = format!(r"{OTHERS}[\r\n]*");
    let cased =
        |end: &str| format!("{LEAD}[{UPPER}]*[{LOWER}]+{end}|{LEAD}[{UPPER}]+[{LOWER}]*{end}");
    let o200k_word = cased(&format!("{CONTRACTION}?"));
    let o200k_with =
        |word: &str, number: &str| format!(r"{word}|{number}|{OTHERS}[\r\n/]*|{SPACES}");
    let deepseek_v3 = format!(r"{DEEPSEEK_V3_WORD}|{PUNCTUATION}[\r\n]*|{SPACES}");
    Some(match pre {
        "gpt-2" | "a.x-4.0" | "exaone4" | "gigachat" | "granite-docling" | "jais" | "jina-de"
        | "jina-es" | "jina-v1-en" | "jina-v2-code" | "jina-v2-de" | "jina-v2-es" | "mellum"
        | "modern-bert" | "mpt" | "olmo" | "phi-2" | "roberta-bpe" | "trillion" => list(&[GPT2]),
        "starcoder" | "codeshell" | "command-r" | "exaone" | "mellum2" | "minerva-7b"
        | "refact" | "smollm" => list(&[DIGIT, GPT2]),
        "default" => list(&[r"[\p{P}$+<=>^~|]+", GPT2, NUMBER, THREE_ASCII_DIGITS]),
        "falcon" => list(&[r"[\p{P}$+<=>^~|`]+", GPT2, THREE_ASCII_DIGITS]),
        "chameleon" => list(&[
            "<sentinel:[0-9]+>",
            "IMGIMG[A-I]{1,4}Z",
            r"[\t\n]| {4}| {2}",
            DIGIT,
            r"[\p{P}!-/:-@\[-`{-~]",
            GPT2,
        ]),
        "bloom" | "gpt3-finnish" | "poro-chat" => list(&[BLOOM]),
        "viking" => list(&[BLOOM, DIGIT]),

        "llama-bpe" | "chatglm-bpe" | "dbrx" | "falcon-h1" | "falcon3" | "glm4" | "glm5"
        | "jina-v5-nano" | "lfm2" | "llama-v3" | "llama3" | "midm-2.0" | "smaug-bpe" => {
            vec![SplitPattern::Llama3.regex()]
        }
        "qwen2" | "bailingmoe" | "bailingmoe2" | "deepseek-r1-qwen" | "domyn-edge" | "f2llmv2"
        | "grok-2" | "hunyuan" | "kormo" | "llada-moe" | "megrez" | "solar-open" | "stablelm2" => {
            vec![SplitPattern::Qwen2.regex()]
        }
        "qwen35" => vec![SplitPattern::Qwen3_5.regex()],
        "laguna" => list(&[LINES, &SplitPattern::Qwen2.regex()]),
        "seed-coder" => vec![llama3_with(r"\p{L}", DIGIT, OTHERS, SPACES)],
        "ufakzeka" => vec![format!(
            r"{LEAD}\p{{L}}+|{DIGIT}|{others_to_line_end}|{SPACES}"
        )],
        "minicpm5" => list(&[UP_TO_3_DIGITS, &SplitPattern::Llama3.regex()]),
        "k2-horizon" => {
            let letters = r"[\p{L}\p{M}\x{200C}\x{200D}]";
            vec![llama3_with(
                letters,
                UP_TO_3_DIGITS,
                &others_to_line_end,
                SPACES,
            )]
        }
        "exaone-moe" => {
            // Its words go on over single spaces.
            let letters = r"\p{L}\p{M}*(?: ?\p{L}\p{M}*)*";
            let others = format!(r"{OTHERS}[\r\n/]?");
            vec![format!(
                "{CONTRACTION}|{LEAD}{letters}|{DIGIT}|{others}|{SPACES}"
            )]
        }
        "jais-2" => {
            let runs = (2..=9)
                .rev()
                .map(|power| format!(r"\s{{{}}}(?!\S)|", 1 << power));
            let spaces = format!(r"\s*[\r\n]+|{}\s{{1,2}}(?!\S)|\s", String::from_iter(runs));
            vec![llama3_with(
                r"\p{L}",
                UP_TO_3_DIGITS,
                &others_to_line_end,
                &spaces,
            )]
        }

        "tekken" | "nemotron-3.5-embed" | "pixtral" => vec![SplitPattern::Tekken.regex()],
        "tekken-num3" => vec![o200k_with(&cased(""), THOUSANDS)],
        "gpt-4o"
        | "granite-embed-multi-97m"
        | "inkling2"
        | "kanana2"
        | "llama4"
        | "minimax-m2"
        | "talkie" => vec![o200k_with(&o200k_word, UP_TO_3_DIGITS)],
        "tiny_aya" | "cohere2moe" => list(&[
            r"\d{1,3}(?=(?:\d{3})*\b)",
            &o200k_with(&o200k_word, UP_TO_3_DIGITS),
        ]),
        "youtu" => list(&[YOUTU_SCRIPTS, &o200k_with(&o200k_word, DIGIT)]),
        "flint" => list(&[
            UP_TO_3_DIGITS,
            HAN_AND_KANA,
            &format!(r"{o200k_word}|{PUNCTUATION}[\r\n]*|{SPACES}"),
        ]),
        "kimi-k2" => vec![SplitPattern::Kimi.regex()],

        "deepseek-llm" => list(&[
            r"[\r\n]",
            DEEPSEEK_LETTERS,
            r"\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}]+",
            r"\s+\z",
            DEEPSEEK_CJK,
            NUMBER,
        ]),
        "deepseek-coder" => list(&[r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_CJK, DIGIT]),
        "deepseek-v3" | "hunyuan-dense" | "hy_v4" | "joyai-llm" => {
            list(&[UP_TO_3_DIGITS, HAN_AND_KANA, &deepseek_v3])
        }
        "spark2_5" => list(&[
            UP_TO_3_DIGITS,
            HAN_AND_KANA,
            &format!(r"{DEEPSEEK_V3_WORD}|{PUNCTUATION}|[\r\n]|\s+(?!\S)|\s+"),
            DIGIT,
        ]),
        "afmoe" => list(&[THOUSANDS, AFMOE_SCRIPTS, &deepseek_v3]),

        "superbpe" => list(&[THOUSANDS]),
        "zonos3" => list(&[r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)"]),
        "gemma4" | "domyn-small" | "granite-embed-multi-311m" | "sarvam-moe" => list(&[LINES]),
        "soprano" => list(&[DIGIT, r"\s+|[\p{L}\p{N}_]+|[^\p{L}\p{N}_\s]+"]),
        // These cut at spaces, with no regular expression.
        "mmbert" | "whitespace" => Vec::new(),
        _ => return None,
    })
}
