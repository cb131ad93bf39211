//! SentencePiece's precompiled normalizer: a trie's length in bytes, the trie as a double array,
//! and the replacements that its leaves point into.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ops::Result;
use serde_json::{Value, json};

use super::damaged;

const IS_LEAF: u32 = 1 << 31;
const HAS_LEAF: u32 = 1 << 8;

/// `name` is where the bytes are from. There may be none.
pub fn normalizer(name: &str, bytes: &[u8]) -> Result<Option<Value>> {
    if bytes.is_empty() {
        return Ok(None);
    }
    if is_in_bounds(bytes) != Some(true) {
        return Err(damaged(name, "its table of characters is malformed"));
    }
    let encoded = BASE64_STANDARD.encode(bytes);
    Ok(Some(
        json!({"type": "Precompiled", "precompiled_charsmap": encoded}),
    ))
}

/// The library follows the trie unchecked, and would panic on a request's text.
fn is_in_bounds(bytes: &[u8]) -> Option<bool> {
    let (len, rest) = bytes.split_first_chunk()?;
    let (trie, replacements) = rest.split_at_checked(u32::from_le_bytes(*len) as usize / 4 * 4)?;
    let replacements = str::from_utf8(replacements).ok()?;
    let units = Vec::from_iter(
        trie.as_chunks()
            .0
            .iter()
            .map(|&unit| u32::from_le_bytes(unit)),
    );
    let is_sound = |(index, &unit): (usize, &u32)| {
        if unit & IS_LEAF != 0 && index > 0 {
            return true;
        }
        let offset = (unit as usize >> 10) << ((unit & 1 << 9) >> 6);
        let children = index ^ offset;
        (children | 0xff) < units.len()
            && (unit & HAS_LEAF == 0
                || replacements.is_char_boundary((units[children] & !IS_LEAF) as usize))
    };
    Some(!units.is_empty() && units.iter().enumerate().all(is_sound))
}
