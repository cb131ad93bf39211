//! What the decoder does not tell about a JPEG file.

const END_OF_IMAGE: u8 = 0xd9;
const START_OF_SCAN: u8 = 0xda;

/// How many scans a file has, or nothing if it stops before its end marker. The decoder would fill
/// what is missing with grey.
pub fn count_scans(bytes: &[u8]) -> Option<usize> {
    let mut at = 2;
    let mut scans = 0;
    loop {
        at += match *bytes.get(at..at + 2)? {
            [0xff, END_OF_IMAGE] => return Some(scans),
            // A segment, which may hold a whole thumbnail.
            [0xff, marker @ (0xc0..=0xcf | 0xda..=0xfe)] => {
                scans += usize::from(marker == START_OF_SCAN);
                2 + usize::from(u16::from_be_bytes(
                    bytes.get(at + 2..at + 4)?.try_into().ok()?,
                ))
            }
            _ => 1,
        };
    }
}
