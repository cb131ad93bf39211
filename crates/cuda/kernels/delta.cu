// The gated delta rule, for heads with KEY_DIM and VALUE_DIM numbers and a convolution of TAPS.
//
// A block takes one head of one slice, a token at a time. Four lanes keep each column of its matrix in registers. A cell
// holds the matrix, and then the rows that the convolution still sees.

constexpr u32 KEYS = (KEY_DIM + 15) / 16 * 16, VALUES = (VALUE_DIM + 15) / 16 * 16, CHANNELS = 2 * KEYS + VALUES;
constexpr u32 THREADS = 4 * VALUES, EACH = KEYS / 4, HISTORY = (TAPS - 1) * CHANNELS;

DEVICE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

KERNEL(recur, Recur, THREADS) {
    // The latest of the rows is the token's own.
    __shared__ float rows[TAPS * CHANNELS], token[CHANNELS];
    const Passage passage = job.passages[blockIdx.x];
    const u32 head = job.first_head + blockIdx.y, column = threadIdx.x / 4, lane = threadIdx.x % 4;
    const u32 keys = job.key_heads * KEY_DIM, values = job.value_heads * VALUE_DIM, gates = 2 * keys + values;
    auto cell_of = [&](const u32* state) {
        u32 cell = job.first_cell + blockIdx.y;
        return (float*)(job.cache + state[cell / job.cells_per_block] * job.block_bytes + cell % job.cells_per_block * job.cell_stride);
    };
    const float* before = passage.before ? cell_of(passage.before) : nullptr;
    float matrix[EACH];
#pragma unroll
    for (u32 at = 0; at < EACH; at++) matrix[at] = before && 4 * at + lane < KEY_DIM ? before[(4 * at + lane) * VALUES + column] : 0;
    for (u32 at = threadIdx.x; at + CHANNELS < TAPS * CHANNELS; at += THREADS) rows[CHANNELS + at] = before ? before[KEY_DIM * VALUES + at] : 0;
    __syncthreads();

    for (u32 stop = 0, done = 0; stop < passage.stop_count; stop++) {
        const u32* own = passage.stops + stop * (1 + job.state_blocks);
        for (; done < own[0]; done++) {
            const u32 row = passage.row + done;
            for (u32 at = threadIdx.x; at < CHANNELS; at += THREADS) {
                u32 part = least(at / KEYS, 2), index = at - part * KEYS;
                u32 from = part * keys + (part < 2 ? head / (job.value_heads / job.key_heads) * KEY_DIM : head * VALUE_DIM) + index;
                bool is_there = index < (part < 2 ? KEY_DIM : VALUE_DIM);
                float sum = 0;
                for (u32 tap = 0; tap < TAPS; tap++) {
                    float value = tap + 1 < TAPS ? rows[(tap + 1) * CHANNELS + at] : is_there ? get(job.projected, row, from) : 0;
                    rows[tap * CHANNELS + at] = value, sum += is_there ? value * job.convolution[tap * gates + from] : 0;
                }
                token[at] = sum * sigmoid(sum);
            }
            __syncthreads();
            const float *query = token + lane, *key = query + KEYS;
            float query_length = 0, key_length = 0, known = 0, read = 0;
#pragma unroll
            for (u32 at = 0; at < EACH; at++) {
                query_length += query[4 * at] * query[4 * at], key_length += key[4 * at] * key[4 * at], known += matrix[at] * key[4 * at];
            }
            const float query_factor = 1 / sqrtf((reduce<Sum, 4>(query_length) + 1e-6f) * KEY_DIM);
            const float key_factor = 1 / sqrtf(reduce<Sum, 4>(key_length) + 1e-6f);
            const float strength = sigmoid(get(job.projected, row, gates + values + head));
            const float decay = get(job.projected, row, gates + values + job.value_heads + head) + job.biases[head];
            const float fade = expf(-job.rates[head] * (decay > 20 ? decay : log1pf(expf(decay))));
            const float change = (token[2 * KEYS + column] - reduce<Sum, 4>(known) * key_factor * fade) * strength * key_factor;
#pragma unroll
            for (u32 at = 0; at < EACH; at++) matrix[at] = matrix[at] * fade + change * key[4 * at], read += matrix[at] * query[4 * at];
            read = reduce<Sum, 4>(read) * query_factor;
            // Its barriers also keep the next token from being written too soon.
            const float squares = reduce<Sum, THREADS>(lane == 0 ? read * read : 0);
            if (lane == 0 && column < VALUE_DIM) {
                float gate = get(job.projected, row, gates + head * VALUE_DIM + column);
                float normed = read / sqrtf(squares / VALUE_DIM + job.norm.epsilon) * job.norm.weight[column];
                put(job.out, row, head * VALUE_DIM + column, normed * gate * sigmoid(gate));
            }
        }
        float* after = cell_of(own + 1);
#pragma unroll
        for (u32 at = 0; at < EACH; at++) {
            if (4 * at + lane < KEY_DIM) after[(4 * at + lane) * VALUES + column] = matrix[at];
        }
        for (u32 at = threadIdx.x; at + CHANNELS < TAPS * CHANNELS; at += THREADS) after[KEY_DIM * VALUES + at] = rows[CHANNELS + at];
        __syncthreads();
    }
}
