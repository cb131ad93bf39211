//! The ways in which codes narrower than a byte are packed into 32-bit words.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WordLayout {
    /// One stream of bits, the lowest first, so a code may lie across two words.
    Stream,
    /// As many whole codes as fit in each word. Earlier compressed-tensors packs so.
    Padded,
    /// GPTQModel's `gptq_p`: each 32 codes are cut into fields of 4, 2 and 1 bits, from the lowest
    /// bits up, and the fields of one width lie together.
    Planar,
}

/// All layouts are the same if `bits` is a power of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packing {
    /// From 1 to 8.
    pub bits: u8,
    pub layout: WordLayout,
}

impl Packing {
    pub const fn stream(bits: u8) -> Self {
        Self {
            bits,
            layout: WordLayout::Stream,
        }
    }

    /// How many words hold `count` codes.
    pub fn words(self, count: usize) -> usize {
        let bits = usize::from(self.bits);
        match self.layout {
            WordLayout::Padded => count.div_ceil(32 / bits),
            WordLayout::Planar if !bits.is_power_of_two() => count.div_ceil(32) * bits,
            _ => (count * bits).div_ceil(32),
        }
    }

    /// The first `count` codes out of each run of `row_bytes`, a byte each.
    pub fn unpack(self, bytes: Vec<u8>, row_bytes: usize, count: usize) -> Vec<u8> {
        if self.bits == 8 && row_bytes == count {
            return bytes;
        }
        let mut codes = vec![0; bytes.len() / row_bytes * count];
        let rows = bytes.chunks_exact(row_bytes);
        for (bytes, codes) in rows.zip(codes.chunks_exact_mut(count)) {
            match self.layout {
                WordLayout::Padded => unpack_padded(self.bits, bytes, codes),
                WordLayout::Planar if !self.bits.is_power_of_two() => {
                    unpack_planar(self.bits, bytes, codes);
                }
                _ => unpack_stream(self.bits, bytes, codes),
            }
        }
        codes
    }
}

fn unpack_stream(bits: u8, bytes: &[u8], codes: &mut [u8]) {
    match bits {
        1 => unpack_eights::<1>(bytes, codes),
        2 => unpack_eights::<2>(bytes, codes),
        3 => unpack_eights::<3>(bytes, codes),
        4 => unpack_eights::<4>(bytes, codes),
        5 => unpack_eights::<5>(bytes, codes),
        6 => unpack_eights::<6>(bytes, codes),
        7 => unpack_eights::<7>(bytes, codes),
        _ => codes.copy_from_slice(&bytes[..codes.len()]),
    }
}

/// Eight codes take `BITS` bytes.
fn unpack_eights<const BITS: usize>(bytes: &[u8], codes: &mut [u8]) {
    let spread = |bytes: &[u8]| {
        let mut word = [0; 8];
        word[..bytes.len()].copy_from_slice(bytes);
        let word = u64::from_le_bytes(word);
        let mask = |width: usize, lanes: u64| ((1 << (width * BITS)) - 1) * lanes;
        // Each step moves the upper half of every lane's codes into a lane of its own.
        let split = |word: u64, width: usize, lanes: u64| {
            word & mask(width, lanes) | (word >> (width * BITS) & mask(width, lanes)) << (width * 8)
        };
        let fours = split(word, 4, 1);
        let pairs = split(fours, 2, 0x1_0000_0001);
        split(pairs, 1, 0x1_0001_0001_0001).to_le_bytes()
    };
    let (eights, rest) = codes.as_chunks_mut::<8>();
    let (whole, last) = bytes.split_at(eights.len() * BITS);
    for (codes, bytes) in eights.iter_mut().zip(whole.as_chunks::<BITS>().0) {
        *codes = spread(bytes);
    }
    rest.copy_from_slice(&spread(&last[..last.len().min(BITS)])[..rest.len()]);
}

fn unpack_padded(bits: u8, bytes: &[u8], codes: &mut [u8]) {
    let per_word = 32 / usize::from(bits);
    for (codes, word) in codes.chunks_mut(per_word).zip(bytes.chunks_exact(4)) {
        unpack_stream(bits, word, codes);
    }
}

fn unpack_planar(bits: u8, bytes: &[u8], codes: &mut [u8]) {
    let blocks = bytes.chunks_exact(4 * usize::from(bits));
    for (codes, block) in codes.chunks_mut(32).zip(blocks) {
        let mut shift = 0;
        for width in [4, 2, 1].into_iter().filter(|width| bits & width != 0) {
            let mut fields = [0; 32];
            unpack_stream(width, &block[4 * usize::from(shift)..], &mut fields);
            for (code, field) in codes.iter_mut().zip(fields) {
                *code |= field << shift;
            }
            shift += width;
        }
    }
}
