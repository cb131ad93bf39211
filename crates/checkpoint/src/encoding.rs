//! Decodes text files: UTF-8, or UTF-16 with a byte order mark.

use std::borrow::Cow;

use ops::{Result, bail, error};

const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b];
const ZSTD_MAGIC: &[u8] = &[0x28, 0xb5, 0x2f, 0xfd];

/// Drops the byte order mark. Invalid text is an error, and is never replaced.
pub fn decode_text(name: &str, bytes: Vec<u8>) -> Result<String> {
    if bytes.starts_with(GZIP_MAGIC) || bytes.starts_with(ZSTD_MAGIC) {
        bail!("bad-file", "{name} is compressed; unpack it first");
    }
    let invalid = || error!("bad-file", "{name} is not UTF-8 text; save it as UTF-8");
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    match text {
        _ if is_malformed => Err(invalid()),
        // Plain UTF-8 reuses its buffer, since a data set can be large.
        Cow::Borrowed(text) if text.len() == bytes.len() => {
            String::from_utf8(bytes).map_err(|_| invalid())
        }
        text => Ok(text.into_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn invalid_text_is_an_error_in_every_encoding() {
        let utf8 = b"a\xff".as_slice();
        let marked_utf8 = b"\xef\xbb\xbfa\xff";
        let lone_surrogate = b"\xff\xfe\x00\xd8a\x00";
        let half_a_unit = b"\xfe\xff\x00a\x00";
        for bytes in [utf8, marked_utf8, lone_surrogate, half_a_unit] {
            assert!(decode_text("a.txt", bytes.into()).is_err(), "{bytes:?}");
        }
    }

    #[test]
    fn a_replacement_character_in_the_file_is_valid() {
        let text = decode_text("a.txt", b"\xfe\xff\xff\xfd".into());
        assert_eq!(text.unwrap(), "\u{fffd}");
    }
}
