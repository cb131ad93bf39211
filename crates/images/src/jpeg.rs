//! Checks that a JPEG file is complete, and counts its scans. The decoder does neither.

const END_OF_IMAGE: u8 = 0xd9;
const START_OF_SCAN: u8 = 0xda;

/// Returns `None` if the file stops before its end marker. The decoder would fill the rest with
/// grey.
pub fn count_scans(bytes: &[u8]) -> Option<usize> {
    let mut position = 2;
    let mut scans = 0;
    loop {
        position += match *bytes.get(position..position + 2)? {
            [0xff, END_OF_IMAGE] => return Some(scans),
            // Skip a segment whole, since it may hold a thumbnail with markers of its own.
            [0xff, marker @ (0xc0..=0xcf | 0xda..=0xfe)] => {
                if marker == START_OF_SCAN {
                    scans += 1;
                }
                let len = bytes.get(position + 2..position + 4)?.try_into().ok()?;
                2 + usize::from(u16::from_be_bytes(len))
            }
            _ => 1,
        };
    }
}
