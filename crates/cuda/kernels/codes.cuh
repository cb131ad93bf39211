// The codes of a weight row, for the format that FORM and BITS describe.
//
// Weights are row-major and not swizzled. A dot product may add its terms in any order, so each
// lane reads a chunk of consecutive codes of a row, and the matching inputs of each token. Four
// chunks make a K tile. A fragment is eight weights, which feed two MMA instructions.
//
// A row of 3, 5 or 6 bits is two planes, of the codes' low and high bits. A chunk has 1, 2 or 4
// words in each, so it takes one aligned load a plane, and no code straddles a word. Even inputs
// are in a word's low half and odd ones in its high half, so that one mask unpacks a pair.

constexpr u32 CHUNK_K = BITS < 8 ? 32 : 128 / BITS;
constexpr u32 TILE_K = 4 * CHUNK_K;
constexpr u32 FRAGMENTS = CHUNK_K / 8;
constexpr u32 CHUNK_WORDS = CHUNK_K * BITS / 32;
// Under 8 bits, a chunk has as many words in a plane as a code has bits there.
constexpr u32 HIGH_WORDS = HIGH_BITS;
constexpr u32 LOW_WORDS = CHUNK_WORDS - HIGH_WORDS;

template <u32 WORDS>
DEVICE void load_words(const u8* from, u32* words) {
    if constexpr (WORDS == 4) {
        Vec128 loaded = load_streaming(from);
#pragma unroll
        for (u32 i = 0; i < WORDS; i++) {
            words[i] = loaded.word[i];
        }
    } else if constexpr (WORDS == 2) {
        u64 loaded = load_streaming_u64(from);
        words[0] = loaded;
        words[1] = loaded >> 32;
    } else if constexpr (WORDS == 1) {
        // A K tile is half a sector here. L1 keeps the other half for the next warp.
        words[0] = *(const u32*)from;
    }
}

template <u32 WORDS>
DEVICE void read_words(const u8* from, u32* words) {
    if constexpr (WORDS > 0) {
        struct alignas(4 * WORDS) Words {
            u32 word[WORDS];
        } read = *(const Words*)from;
#pragma unroll
        for (u32 i = 0; i < WORDS; i++) {
            words[i] = read.word[i];
        }
    }
}

// XORs one plane's bits of the codes of inputs 2 * pair and 2 * pair + 1 into the halves of `into`,
// from bit TO on.
template <u32 PLANE_BITS, u32 TO>
DEVICE u32 insert_pair(const u32* plane, u32 pair, u32 into) {
    if constexpr (PLANE_BITS > 0) {
        u32 word = plane[PLANE_BITS * pair / 16];
        u32 from = PLANE_BITS * pair % 16;
        u32 mask = (((1 << PLANE_BITS) - 1) << TO) * 0x10001u;
        into = and_xor(TO < from ? word >> (from - TO) : word << (TO - from), mask, into);
    }
    return into;
}

// `into`, with the codes of inputs 2 * pair and 2 * pair + 1 in the low bits of its halves.
DEVICE u32 code_pair(const u32* low, const u32* high, u32 pair, u32 into) {
    into = insert_pair<LOW_WORDS, 0>(low, pair, into);
    return insert_pair<HIGH_WORDS, LOW_WORDS>(high, pair, into);
}

// A row's planes end with its inputs, so its last K tile may reach into whatever follows. Those
// codes meet inputs of zero.
struct RowCodes {
    const u8* low;
    // From `low`.
    u32 high_plane;

    DEVICE u32 operator[](u32 input) const {
        if (BITS == 16) {
            return ((const u16*)low)[input];
        }
        if (BITS == 8) {
            return low[input];
        }
        if (FORM == FORM_CODEBOOK) {
            return low[input / 2] >> 4 * (input % 2) & 15;
        }
        u32 pair = code_pair((const u32*)low, (const u32*)(low + high_plane), input / 2, 0);
        return pair >> 16 * (input % 2) & 0xffff;
    }
};

// In shared memory, a K tile of TILE_N rows is their low planes, and then their high planes.
constexpr u32 STAGED_CODE_BYTES = TILE_N * 16 * CHUNK_WORDS;
constexpr u32 STAGED_HIGH_PLANE = TILE_N * 16 * LOW_WORDS;

template <u32 WORDS>
DEVICE void stage_plane(u8* stage, u32 n, const u8* plane, u32 k_tile, u32 piece) {
    if constexpr (WORDS > 0) {
        if (piece < WORDS) {
            cp_async(stage + 16 * (WORDS * n + piece), plane + 16 * (WORDS * k_tile + piece));
        }
    }
}

// The four lanes that share the `n`th row copy its K tile, in pieces of 16 bytes.
DEVICE void stage_codes(u8* stage, u32 n, const RowCodes& row, u32 k_tile, u32 piece) {
    stage_plane<LOW_WORDS>(stage, n, row.low, k_tile, piece);
    stage_plane<HIGH_WORDS>(stage + STAGED_HIGH_PLANE, n, row.low + row.high_plane, k_tile, piece);
}

struct Chunk {
    // The low plane's, and then the high plane's.
    u32 word[CHUNK_WORDS];

    // The `index`th chunk of a row in global memory.
    DEVICE void load(const RowCodes& row, u32 index) {
        load_words<LOW_WORDS>(row.low + 4 * LOW_WORDS * index, word);
        load_words<HIGH_WORDS>(row.low + row.high_plane + 4 * HIGH_WORDS * index, word + LOW_WORDS);
    }

    // The `index`th chunk of those in a stage.
    DEVICE void read_staged(const u8* stage, u32 index) {
        read_words<LOW_WORDS>(stage + 4 * LOW_WORDS * index, word);
        read_words<HIGH_WORDS>(stage + STAGED_HIGH_PLANE + 4 * HIGH_WORDS * index,
                               word + LOW_WORDS);
    }

    DEVICE u32 pair(u32 index, u32 into) const {
        return code_pair(word, word + LOW_WORDS, index, into);
    }
};
