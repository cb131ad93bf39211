//! Bounds the digits of a JSON number, which a model could otherwise write without end. llguidance
//! has no setting for that, so tokens are taken out of its masks.

use llguidance::toktrie::{SimpleVob, TokTrie, TokenId};

/// Enough for any u64.
const INTEGER_DIGITS: usize = 20;
/// An f64's 17 significant digits, after a few zeros.
const FRACTION_DIGITS: usize = 24;
const EXPONENT_DIGITS: usize = 3;
/// A number with a minimum or a maximum gets no exponent, so the largest f64 needs this many digits,
/// and the smallest this many zeros.
const PLAIN_INTEGER_DIGITS: usize = 309;
const PLAIN_LEADING_ZEROS: usize = 323;
/// Beyond this, a number that still cannot end gets the lowest digits.
const PATIENT_BYTES: usize = 64;

/// The tokens that tell where in a number a sequence is.
pub struct DigitTokens {
    /// Each token that starts with digits, with those.
    runs: Vec<(TokenId, String)>,
    digits: Vec<TokenId>,
    point: Option<TokenId>,
    exponent: Option<TokenId>,
    /// Any text may have a letter, and any string may end, but nothing of the kind follows a number.
    text: Vec<TokenId>,
}

/// The end of a sequence's text, as far as it could be a number or a word.
#[derive(Clone, Default)]
pub struct Tail(String);

impl Tail {
    pub fn push(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            match byte {
                b'0'..=b'9' | b'.' | b'-' | b'+' | b'e' | b'E' if self.0.len() < 1024 => {
                    self.0.push(byte.into())
                }
                // It keeps what follows from being read as a number.
                b'"' | b'_' | b'a'..=b'z' | b'A'..=b'Z' => self.0 = "x".into(),
                _ => self.0.clear(),
            }
        }
    }
}

impl DigitTokens {
    pub fn new(trie: &TokTrie) -> Self {
        let run = |token| {
            let digits = trie
                .token(token)
                .iter()
                .take_while(|byte| byte.is_ascii_digit());
            let digits: String = digits.map(|&byte| char::from(byte)).collect();
            (!digits.is_empty()).then_some((token, digits))
        };
        let tokens = |bytes: &[u8]| {
            bytes
                .iter()
                .filter_map(|&byte| trie.token_id(&[byte]))
                .collect()
        };
        Self {
            runs: (0..trie.vocab_size() as TokenId).filter_map(run).collect(),
            digits: tokens(b"0123456789"),
            point: trie.token_id(b"."),
            exponent: trie.token_id(b"e"),
            text: tokens(b"x\""),
        }
    }

    /// `mask_after` gives the mask that would follow a token.
    pub fn limit(
        &self,
        mask: &mut SimpleVob,
        tail: &Tail,
        mask_after: impl Fn(TokenId) -> Option<SimpleVob>,
    ) {
        let number = tail.0.strip_prefix('-').unwrap_or(&tail.0);
        let is_allowed = |token: &TokenId| mask.is_allowed(*token);
        if !number.starts_with(|first: char| first.is_ascii_digit())
            || self.text.iter().any(is_allowed)
        {
            return;
        }
        let is_plain = !self.exponent.iter().any(is_allowed);
        let is_float = self.point.iter().any(is_allowed);
        let mut limited = mask.clone();
        for (token, digits) in &self.runs {
            if mask.is_allowed(*token) && !fits(&format!("{number}{digits}"), is_plain, is_float) {
                limited.disallow_token(*token);
            }
        }
        if limited.is_zero() {
            // The schema needs more digits, as `exclusiveMinimum` and `multipleOf` may.
            let mut digits = self.digits.iter().copied().filter(is_allowed);
            for digit in digits.clone() {
                if mask_after(digit).is_some_and(|next| self.can_end(next)) {
                    limited.allow_token(digit);
                }
            }
            if limited.is_zero() {
                match digits.next() {
                    Some(lowest) if number.len() > PATIENT_BYTES => limited.allow_token(lowest),
                    _ => return,
                }
            }
        }
        *mask = limited;
    }

    fn can_end(&self, mut mask: SimpleVob) -> bool {
        for (token, _) in &self.runs {
            mask.disallow_token(*token);
        }
        !mask.is_zero()
    }
}

fn fits(number: &str, is_plain: bool, is_float: bool) -> bool {
    let has_few_digits = if let Some((_, exponent)) = number.split_once(['e', 'E']) {
        exponent.trim_start_matches(['+', '-']).len() <= EXPONENT_DIGITS
    } else if let Some((integer, fraction)) = number.split_once('.') {
        let zeros = fraction.len() - fraction.trim_start_matches('0').len();
        let extra = if is_plain && integer == "0" {
            zeros.min(PLAIN_LEADING_ZEROS)
        } else {
            0
        };
        fraction.len() <= FRACTION_DIGITS + extra
    } else if is_plain && is_float {
        number.len() <= PLAIN_INTEGER_DIGITS
    } else {
        number.len() <= INTEGER_DIGITS
    };
    has_few_digits && !number.parse().is_ok_and(f64::is_infinite)
}
