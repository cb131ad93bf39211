// A depthwise causal convolution: followed by SiLU, or between the two gates of LFM2's short
// convolution.
//
// A thread runs one channel over one chunk of a slice's tokens, with its last inputs in registers.

constexpr u32 HISTORY = (KERNEL_SIZE - 1) * DILATION;

// One channel's inputs, from the oldest. The last is the current token's.
struct Window {
    float inputs[HISTORY + 1];

    DEVICE void shift_in(float input) {
#pragma unroll
        for (u32 i = 1; i <= HISTORY; i++) {
            inputs[i - 1] = inputs[i];
        }
        inputs[HISTORY] = input;
    }
};

KERNEL(causal_conv1d, Conv1dParams, CONV_THREADS) {
    const u32 index = blockIdx.y * CONV_THREADS + threadIdx.x;
    const u32 channel = params.states.first_head * CELL_CHANNELS + index;
    const SliceStates states = slice_states(params.states, index / CELL_CHANNELS);
    const u32 begin = blockIdx.z * params.chunk_tokens;
    const u32 end = min_u32(begin + params.chunk_tokens, states.slice.tokens);
    if (channel >= params.end_channel || begin >= end) {
        return;
    }
    auto part = [&](u32 token, u32 nth) {
        return load_value(params.x, states.slice.row + token, nth * params.channels + channel);
    };
    auto input = [&](u32 token) {
        return IS_GATED ? part(token, 0) * part(token, 2) : part(token, 0);
    };
    // No other chunk reaches back to the initial state. Only the first saves states too, since they
    // may overwrite it.
    const float* cell = begin == 0 ? states.initial() : nullptr;
    Window initial = {};
#pragma unroll
    for (u32 i = 1; i <= HISTORY; i++) {
        initial.inputs[i] = cell ? cell[(i - 1) * CELL_CHANNELS + index % CELL_CHANNELS] : 0;
    }
    auto window_after = [&](u32 tokens) {
        Window window = initial;
        for (u32 token = tokens - min_u32(tokens, HISTORY); token < tokens; token++) {
            window.shift_in(input(token));
        }
        return window;
    };

    float taps[KERNEL_SIZE];
#pragma unroll
    for (u32 tap = 0; tap < KERNEL_SIZE; tap++) {
        taps[tap] = params.weight[tap * params.channels + channel];
    }
    const float bias = params.bias ? params.bias[channel] : 0;
    Window window = window_after(begin);
    for (u32 token = begin; token < end; token++) {
        window.shift_in(input(token));
        float sum = bias;
#pragma unroll
        for (u32 tap = 0; tap < KERNEL_SIZE; tap++) {
            sum += taps[tap] * window.inputs[tap * DILATION];
        }
        store_value(params.out, states.slice.row + token, channel,
                    IS_GATED ? sum * part(token, 1) : silu(sum));
    }

    for (u32 checkpoint = 0; begin == 0 && checkpoint < states.slice.checkpoint_count;
         checkpoint++) {
        window = window_after(states.tokens_before(checkpoint));
        float* saved = states.saved(checkpoint);
#pragma unroll
        for (u32 i = 1; i <= HISTORY; i++) {
            saved[(i - 1) * CELL_CHANNELS + index % CELL_CHANNELS] = window.inputs[i];
        }
    }
}
