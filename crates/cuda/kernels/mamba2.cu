// Mamba2's selective scan (https://arxiv.org/abs/2405.21060), with its causal convolution and its
// output gate.
//
// A block runs one head of one slice, one token at a time.

constexpr u32 STATES = (STATE_SIZE + 15) / 16 * 16;
constexpr u32 COLUMNS = (HEAD_DIM + 15) / 16 * 16;
constexpr u32 CHANNELS = 2 * STATES + COLUMNS;
using State = HeadState<STATE_SIZE, COLUMNS, CHANNELS, CONV_KERNEL_SIZE>;

KERNEL(mamba2, Mamba2Params, State::THREADS) {
    __shared__ float conv_inputs[CONV_KERNEL_SIZE * CHANNELS];
    // `B`, `C` and `x`. Tokens take turns with the two, so that each needs only one barrier.
    __shared__ float convolved[2][CHANNELS];
    const SliceStates states = slice_states(params.states, blockIdx.y);
    const u32 head = params.states.first_head + blockIdx.y;
    const u32 group = head / (params.num_heads / params.n_groups);
    const u32 column = threadIdx.x / 4;
    const u32 lane = threadIdx.x % 4;
    const u32 width = params.num_heads * HEAD_DIM;
    const u32 conv_width = width + 2 * params.n_groups * STATE_SIZE;
    const float decay_rate = params.decay_rate[head];
    const float dt_bias = params.dt_bias[head];
    const float skip = params.skip[head];
    State state = {conv_inputs};
    state.load(states.initial());

    for (u32 checkpoint = 0, done = 0; checkpoint < states.slice.checkpoint_count; checkpoint++) {
        for (const u32 end = states.tokens_before(checkpoint); done < end; done++) {
            const u32 row = states.slice.row + done;
            float* bcx = convolved[done % 2];
            for (u32 i = threadIdx.x; i < CHANNELS; i += State::THREADS) {
                u32 part = min_u32(i / STATES, 2);
                u32 index = i - part * STATES;
                u32 from = index + (part < 2 ? width + (part * params.n_groups + group) * STATE_SIZE
                                             : head * HEAD_DIM);
                float sum = 0;
                if (index < (part < 2 ? STATE_SIZE : HEAD_DIM)) {
                    sum = state.convolve(i, load_value(params.projected, row, width + from),
                                         params.conv_weight + from, conv_width);
                    sum += params.conv_bias ? params.conv_bias[from] : 0;
                }
                bcx[i] = silu(sum);
            }
            float dt = load_value(params.projected, row, width + conv_width + head);
            dt = fminf(fmaxf(softplus(dt + dt_bias), params.min_dt), params.max_dt);
            const float decay = expf(-decay_rate * dt);
            __syncthreads();
            const float x = bcx[2 * STATES + column];
            float y = 0;
#pragma unroll
            for (u32 i = 0; i < State::PER_LANE; i++) {
                state.matrix[i] = state.matrix[i] * decay + dt * x * bcx[4 * i + lane];
                y += state.matrix[i] * bcx[STATES + 4 * i + lane];
            }
            y = reduce<Sum, 4>(y) + skip * x;
            if (lane == 0 && column < HEAD_DIM) {
                if (params.is_gated) {
                    y *= silu(load_value(params.projected, row, head * HEAD_DIM + column));
                }
                store_value(params.out, row, head * HEAD_DIM + column, y);
            }
        }
        state.save(states.saved(checkpoint));
    }
}
