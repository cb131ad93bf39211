// Mamba's selective scan (https://arxiv.org/abs/2312.00752).
//
// A block runs one cell of one slice, one token at a time. Four lanes hold the state of each of its
// sixteen channels in registers.

constexpr u32 PER_LANE = (STATE_SIZE + 3) / 4;

KERNEL(mamba, MambaParams, MAMBA_THREADS) {
    const SliceStates states = slice_states(params.states, blockIdx.y);
    const u32 lane = threadIdx.x % 4;
    const u32 column = (params.states.first_head + blockIdx.y) * CELL_CHANNELS + threadIdx.x / 4;
    // Threads past the last channel repeat it, since whole warps must shuffle.
    const u32 channel = min_u32(column, params.channels - 1);
    const float skip = params.skip[channel];
    const float* initial = states.initial();
    float state[PER_LANE];
    float log2_decays[PER_LANE];
#pragma unroll
    for (u32 i = 0; i < PER_LANE; i++) {
        u32 index = min_u32(4 * i + lane, STATE_SIZE - 1);
        state[i] = initial ? initial[index * CELL_CHANNELS + threadIdx.x / 4] : 0;
        log2_decays[i] = -LOG2_E * params.decay_rate[index * params.channels + channel];
    }

    for (u32 checkpoint = 0, done = 0; checkpoint < states.slice.checkpoint_count; checkpoint++) {
        for (const u32 end = states.tokens_before(checkpoint); done < end; done++) {
            const u32 row = states.slice.row + done;
            const float x = load_value(params.x, row, channel);
            const float dt = softplus(load_value(params.dt, row, channel));
            float y = 0;
#pragma unroll
            for (u32 i = 0; i < PER_LANE; i++) {
                if (4 * i + lane < STATE_SIZE) {
                    state[i] = state[i] * fast_exp2(dt * log2_decays[i]) +
                               dt * x * load_value(params.bc, row, 4 * i + lane);
                    y += state[i] * load_value(params.bc, row, STATE_SIZE + 4 * i + lane);
                }
            }
            y = reduce<Sum, 4>(y) + skip * x;
            if (lane == 0 && column == channel) {
                store_value(params.out, row, channel, y);
            }
        }
        float* saved = states.saved(checkpoint);
#pragma unroll
        for (u32 i = 0; i < PER_LANE; i++) {
            if (4 * i + lane < STATE_SIZE) {
                saved[(4 * i + lane) * CELL_CHANNELS + threadIdx.x / 4] = state[i];
            }
        }
    }
}
