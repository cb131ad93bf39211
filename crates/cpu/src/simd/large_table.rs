//! A table of 16-bit entries, for [`super::Simd::look_up_large`].

#[repr(C, align(64))]
pub struct LargeTable {
    pub(super) entries: [u16; Self::MAX_LEN],
    /// For byte shuffles: the low bytes and the high bytes of each sixteen of the first 256
    /// entries. Within 128 entries, each sixteen are XORed with those before.
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    pub(super) differences: [[[u8; 16]; 2]; 16],
    len: usize,
}

impl LargeTable {
    pub const MAX_LEN: usize = 2048;

    /// The first `len` entries count.
    pub const fn new(entries: [u16; Self::MAX_LEN], len: usize) -> Self {
        assert!(len.is_power_of_two() && len >= 256 && len <= Self::MAX_LEN);
        let mut differences = [[[0; 16]; 2]; 16];
        let mut index = 0;
        while index < 256 {
            let before = if index % 128 < 16 {
                0
            } else {
                entries[index - 16]
            };
            let [low, high] = (entries[index] ^ before).to_le_bytes();
            differences[index / 16][0][index % 16] = low;
            differences[index / 16][1][index % 16] = high;
            index += 1;
        }
        Self {
            entries,
            differences,
            len,
        }
    }

    #[inline(always)]
    pub(super) const fn index_mask(&self) -> usize {
        self.len - 1
    }
}
