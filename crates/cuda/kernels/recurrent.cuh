// What recurrent layers share: their cells in the cache, and a head's causal convolution.

// One head's cell in the states of one slice.
struct SliceStates {
    const StateView& view;
    RecurrentSlice slice;
    // Counts from this rank's first head.
    u32 head;

    DEVICE float* cell(const u32* blocks) const {
        u32 index = view.first_cell + head;
        return (float*)(view.base + blocks[index / view.cells_per_block] * view.block_bytes +
                        index % view.cells_per_block * view.cell_stride);
    }

    // Null at the start of a sequence.
    DEVICE const float* initial() const {
        return slice.initial_state ? cell(slice.initial_state) : nullptr;
    }

    DEVICE u32 tokens_before(u32 checkpoint) const {
        return slice.checkpoints[checkpoint * (1 + view.state_blocks)];
    }

    DEVICE float* saved(u32 checkpoint) const {
        return cell(slice.checkpoints + checkpoint * (1 + view.state_blocks) + 1);
    }
};

DEVICE SliceStates slice_states(const StateView& view, u32 head) {
    return {view, view.slices[blockIdx.x], head};
}

// A head's matrix in registers, with four lanes for each column, and the last inputs of its
// convolution in shared memory. A cell holds the one and then the other.
template <u32 ROWS, u32 COLUMNS, u32 CHANNELS, u32 TAPS>
struct HeadState {
    static constexpr u32 THREADS = 4 * COLUMNS;
    static constexpr u32 PER_LANE = (ROWS + 15) / 16 * 4;

    // `[TAPS, CHANNELS]`. The last row is the current token's.
    float* conv_inputs;
    // Rows `4 * i + lane`.
    float matrix[PER_LANE];

    DEVICE void load(const float* cell) {
#pragma unroll
        for (u32 i = 0; i < PER_LANE; i++) {
            u32 row = 4 * i + threadIdx.x % 4;
            matrix[i] = cell && row < ROWS ? cell[row * COLUMNS + threadIdx.x / 4] : 0;
        }
        for (u32 i = threadIdx.x; i + CHANNELS < TAPS * CHANNELS; i += THREADS) {
            conv_inputs[CHANNELS + i] = cell ? cell[ROWS * COLUMNS + i] : 0;
        }
        __syncthreads();
    }

    DEVICE void save(float* cell) const {
#pragma unroll
        for (u32 i = 0; i < PER_LANE; i++) {
            u32 row = 4 * i + threadIdx.x % 4;
            if (row < ROWS) {
                cell[row * COLUMNS + threadIdx.x / 4] = matrix[i];
            }
        }
        for (u32 i = threadIdx.x; i + CHANNELS < TAPS * CHANNELS; i += THREADS) {
            cell[ROWS * COLUMNS + i] = conv_inputs[CHANNELS + i];
        }
        __syncthreads();
    }

    // Shifts in one channel's input, and gives its convolution. The taps are `stride` apart.
    DEVICE float convolve(u32 channel, float input, const float* taps, u32 stride) {
        float sum = 0;
#pragma unroll
        for (u32 tap = 0; tap < TAPS; tap++) {
            float value = tap + 1 < TAPS ? conv_inputs[(tap + 1) * CHANNELS + channel] : input;
            conv_inputs[tap * CHANNELS + channel] = value;
            sum += value * taps[tap * stride];
        }
        return sum;
    }
};
