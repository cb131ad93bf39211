// Embedding lookup. A token in another rank's vocabulary shard gets zeros, for the all-reduce that
// follows.
KERNEL(embed, EmbedParams, ROW_THREADS) {
    u32 id = params.ids[blockIdx.x];
    u32 index = (id & PENDING ? params.sampled_ids[id & ~PENDING] : id) - params.table->column;
    const WeightHeader* table = params.table;
    for (u32 i = threadIdx.x; i < table->inputs; i += ROW_THREADS) {
        u32 column = table->order ? section<u32>(table, table->order)[i] : i;
        float value = table->input_scale
                          ? section<float>(table, table->input_scale)[column] * params.scale
                          : params.scale;
        store_value(params.out, blockIdx.x, column,
                    index < table->outputs ? value * WeightRow(table, index)[i] *
                                                 WeightRow(table, index).channel_scale()
                                           : 0);
    }
}
