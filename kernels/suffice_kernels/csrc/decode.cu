// Softmax₁ decode attention (one query token per sequence) over vLLM's paged KV cache.
//
// A thread block processes one KV split of one sequence for one KV head. Each warp streams
// 16-token tiles through shared memory and multiplies them on tensor cores, with the query heads
// of the KV head as matrix rows. The block with a sequence's last split reduces the partial states
// of the other splits, so a single launch is sufficient. Splits are computed on the device, so the
// grid does not depend on the sequence lengths. Scores are in base 2.

#include "primitives.cuh"

using Element = unsigned short;

constexpr int TILE_TOKENS = 16;                    // page_size is a multiple of this.
constexpr int CHUNK_TOKENS = WARPS * TILE_TOKENS;  // Tokens per block and loop iteration.
constexpr int MAX_GROUP_SIZE = 16;                 // Query heads per KV head.
constexpr int ROW_STRIDE = 2 * HEAD_SIZE + 8;      // K, V and padding against bank conflicts.
constexpr int WARP_ELEMENTS = STAGES * TILE_TOKENS * ROW_STRIDE;
constexpr int STATE_STRIDE = HEAD_SIZE + 4;  // Weighted values, maximum score, weight sum, padding.
constexpr int VECTORS_PER_HEAD = HEAD_SIZE / 4;
constexpr float LOG2_E = 1.4426950408889634f;
constexpr float INITIAL_MAX = -1e30f;  // Finite, so that subtracting it does not produce NaN.
constexpr float MASKED_SCORE = -2e30f;
constexpr unsigned EMPTY = ~0u;  // Sentinel: a NaN bit pattern that arithmetic never produces.

static_assert(WARPS * WARP_ELEMENTS * sizeof(Element) == SHARED_BYTES);
static_assert(MAX_GROUP_SIZE * STATE_STRIDE * sizeof(float) <= WARP_ELEMENTS * sizeof(Element));

struct Arguments {
  const Element* query;     // [sequences, heads, HEAD_SIZE]
  const Element* kv_cache;  // [pages, KV heads, page_size, 2 * HEAD_SIZE]
  const int* page_table;    // [sequences, maximum pages per sequence]
  const int* lengths;       // [sequences]
  const float* sinks;       // [heads], or null
  Element* output;
  Word4* workspace;  // [splits, KV heads, group_size, VECTORS_PER_HEAD]; EMPTY between launches
  long long query_stride, output_stride, page_table_stride, page_stride, head_stride;
  int token_stride, page_size, sequence_count, group_size, window, shifted;
  int split_count;  // KV splits in the batch, before the count of each sequence is rounded up.
  float scale;
};

// Split `index` of `count` processes chunks index, index + count, ... A count of 0 means no work.
struct KVSplit {
  int sequence, length;
  int index, count;
};

DEVICE int get_window_start(const Arguments& args, int length) {
  return args.window && length > args.window ? length - args.window : 0;
}

DEVICE unsigned count_chunks(const Arguments& args, int length) {
  const unsigned token_count = length - (get_window_start(args, length) & -TILE_TOKENS);
  return token_count ? (token_count + CHUNK_TOKENS - 1) / CHUNK_TOKENS : 1;
}

// Returns the split of this block. Every warp computes it redundantly, with one sequence per lane.
DEVICE KVSplit find_kv_split(const Arguments& args) {
  const int lane = threadIdx.x % 32;
  unsigned chunk_count = 0;
  for (int i = lane; i < args.sequence_count; i += 32)
    chunk_count += count_chunks(args, args.lengths[i]);
  const unsigned chunks_per_split =
      (__reduce_add_sync(~0u, chunk_count) + args.split_count - 1) / args.split_count;

  int index = blockIdx.y;
  for (int base = 0; base < args.sequence_count; base += 32) {
    const bool in_bounds = base + lane < args.sequence_count;
    const int length = in_bounds ? args.lengths[base + lane] : 0;
    const int count =
        in_bounds ? (count_chunks(args, length) + chunks_per_split - 1) / chunks_per_split : 0;
    const int warp_total = __reduce_add_sync(~0u, count);
    if (index >= warp_total) {
      index -= warp_total;
      continue;
    }
    int prefix_sum = count;
    for (int offset = 1; offset < 32 && base + offset < args.sequence_count; offset *= 2) {
      const int lower_sum = __shfl_up_sync(~0u, prefix_sum, offset);
      if (lane >= offset) prefix_sum += lower_sum;
    }
    const int source_lane = __ffs(__ballot_sync(~0u, prefix_sum > index)) - 1;
    return {base + source_lane, __shfl_sync(~0u, length, source_lane),
            index - __shfl_sync(~0u, prefix_sum - count, source_lane),
            __shfl_sync(~0u, count, source_lane)};
  }
  return {};
}

// Copies the tiles of a warp to shared memory in order. Every 32 tiles, lane i looks up the KV
// cache offset of the i-th next tile.
struct TileLoader {
  const Arguments& args;
  const int sequence, window_start, length, step;
  int tile_start, tile_index = 0;
  long long cache_offset = 0;

  // Tokens outside [window_start, length) are zero-filled, because 0 * NaN is NaN.
  DEVICE void load_next(Element* destination) {
    constexpr int COPIES_PER_ROW = 2 * HEAD_SIZE / 8;
    const int lane = threadIdx.x % 32;
    if (tile_start < length) {
      const unsigned lane_token = tile_start + lane * step, page = lane_token / args.page_size;
      if (tile_index % 32 == 0 && lane_token < length)
        cache_offset =
            args.page_table[sequence * args.page_table_stride + page] * args.page_stride +
            (lane_token - page * args.page_size) * args.token_stride;
      const Element* source = args.kv_cache + blockIdx.x * args.head_stride +
                              __shfl_sync(~0u, cache_offset, tile_index % 32);
#pragma unroll
      for (int i = 0; i < TILE_TOKENS * COPIES_PER_ROW / 32; ++i) {
        const int token = (i * 32 + lane) / COPIES_PER_ROW;
        const int column = (i * 32 + lane) % COPIES_PER_ROW * 8;
        const bool in_bounds = tile_start + token >= window_start && tile_start + token < length;
        copy_async(destination + token * ROW_STRIDE + column,
                   source + (token * args.token_stride + column), in_bounds);
      }
    }
    commit_copies();
    tile_start += step, ++tile_index;
  }
};

DEVICE float* get_warp_state(int warp, int row) {
  Element* warp_memory = reinterpret_cast<Element*>(shared_memory) + warp * WARP_ELEMENTS;
  return reinterpret_cast<float*>(warp_memory) + row * STATE_STRIDE;
}

// Computes the partial softmax state of this warp and writes it over the warp's tile buffers.
// In an MMA fragment, a lane holds rows `row` and `row + 8`, and columns `column` and `column + 1`
// of every 8 columns.
DEVICE void compute_warp_state(const Arguments& args, const KVSplit& split) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, row = lane / 4, column = lane % 4 * 2;
  const int length = split.length, window_start = get_window_start(args, length);
  const int step = split.count * CHUNK_TOKENS;
  int tile_start = (window_start & -TILE_TOKENS) + split.index * CHUNK_TOKENS + warp * TILE_TOKENS;

  Element* tile_buffers = reinterpret_cast<Element*>(shared_memory) + warp * WARP_ELEMENTS;
  TileLoader loader{args, split.sequence, window_start, length, step, tile_start};
#pragma unroll
  for (int stage = 0; stage < STAGES; ++stage)
    loader.load_next(tile_buffers + stage * TILE_TOKENS * ROW_STRIDE);

  unsigned query_fragments[HEAD_SIZE / 16][4];
  const Element* query =
      args.query + split.sequence * args.query_stride + blockIdx.x * args.group_size * HEAD_SIZE;
#pragma unroll
  for (int k = 0; k < HEAD_SIZE / 16; ++k) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int head = row + i % 2 * 8;
      const Element* source = query + head * HEAD_SIZE + k * 16 + i / 2 * 8 + column;
      query_fragments[k][i] =
          head < args.group_size ? *reinterpret_cast<const unsigned*>(source) : 0;
    }
  }

  float values[HEAD_SIZE / 8][4] = {};
  float running_max[2] = {INITIAL_MAX, INITIAL_MAX}, weight_sum[2] = {};
  for (int stage = 0; tile_start < length; tile_start += step, stage = (stage + 1) % STAGES) {
    Element* tile = tile_buffers + stage * TILE_TOKENS * ROW_STRIDE;
    wait_for_copies<STAGES - 1>();
    __syncwarp();

    float scores[2][4] = {};
    unsigned kv_fragment[4];
#pragma unroll
    for (int k = 0; k < HEAD_SIZE / 16; ++k) {
      load_matrices(kv_fragment,
                    tile + (lane % 8 + lane / 16 * 8) * ROW_STRIDE + k * 16 + lane / 8 % 2 * 8);
      multiply_add(scores[0], query_fragments[k], kv_fragment[0], kv_fragment[1]);
      multiply_add(scores[1], query_fragments[k], kv_fragment[2], kv_fragment[3]);
    }

    unsigned weight_fragment[4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float terms[4], new_max = running_max[half];  // `terms` holds scores, then their weights.
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int token = tile_start + i / 2 * 8 + column + i % 2;
        const float score = scores[i / 2][half * 2 + i % 2] * (args.scale * LOG2_E);
        terms[i] = token >= window_start && token < length ? score : MASKED_SCORE;
        new_max = fmaxf(new_max, terms[i]);
      }
      new_max = fmaxf(new_max, __shfl_xor_sync(~0u, new_max, 1));
      new_max = fmaxf(new_max, __shfl_xor_sync(~0u, new_max, 2));
      const float rescale_factor = exp2f(running_max[half] - new_max);
      running_max[half] = new_max;
      weight_sum[half] *= rescale_factor;
#pragma unroll
      for (int i = 0; i < 4; ++i) weight_sum[half] += terms[i] = exp2f(terms[i] - new_max);
      weight_fragment[half] = pack_elements(terms[0], terms[1]);
      weight_fragment[half + 2] = pack_elements(terms[2], terms[3]);
#pragma unroll
      for (int n = 0; n < HEAD_SIZE / 8; ++n) {
        values[n][half * 2] *= rescale_factor;
        values[n][half * 2 + 1] *= rescale_factor;
      }
    }

#pragma unroll
    for (int n = 0; n < HEAD_SIZE / 16; ++n) {
      load_matrices_transposed(kv_fragment,
                               tile + lane % 16 * ROW_STRIDE + HEAD_SIZE + n * 16 + lane / 16 * 8);
      multiply_add(values[2 * n], weight_fragment, kv_fragment[0], kv_fragment[1]);
      multiply_add(values[2 * n + 1], weight_fragment, kv_fragment[2], kv_fragment[3]);
    }

    __syncwarp();
    loader.load_next(tile);
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    weight_sum[half] += __shfl_xor_sync(~0u, weight_sum[half], 1);
    weight_sum[half] += __shfl_xor_sync(~0u, weight_sum[half], 2);
    if (row + half * 8 >= args.group_size) continue;
    float* state = get_warp_state(warp, row + half * 8);
    if (column == 0) state[HEAD_SIZE] = running_max[half], state[HEAD_SIZE + 1] = weight_sum[half];
#pragma unroll
    for (int n = 0; n < HEAD_SIZE / 8; ++n) {
      state[n * 8 + column] = values[n][half * 2];
      state[n * 8 + column + 1] = values[n][half * 2 + 1];
    }
  }
}

// Unnormalized online softmax state of 4 adjacent output columns of one head, over a key subset.
struct SoftmaxState {
  float values[4] = {}, running_max = INITIAL_MAX, weight_sum = 0;

  template <int Count>
  DEVICE void merge(const SoftmaxState (&others)[Count]) {
    float new_max = running_max;
#pragma unroll
    for (const SoftmaxState& other : others) new_max = fmaxf(new_max, other.running_max);
    const float rescale_factor = exp2f(running_max - new_max);
    running_max = new_max, weight_sum *= rescale_factor;
#pragma unroll
    for (float& value : values) value *= rescale_factor;
#pragma unroll
    for (const SoftmaxState& other : others) {
      const float weight = exp2f(other.running_max - running_max);
      weight_sum += weight * other.weight_sum;
#pragma unroll
      for (int i = 0; i < 4; ++i) values[i] += weight * other.values[i];
    }
  }
};

DEVICE SoftmaxState reduce_warp_states(int row, int column) {
  SoftmaxState warp_states[WARPS], block_state;
#pragma unroll
  for (int warp = 0; warp < WARPS; ++warp) {
    const float* state = get_warp_state(warp, row);
    const float* values = state + column;
    warp_states[warp] = {
        {values[0], values[1], values[2], values[3]}, state[HEAD_SIZE], state[HEAD_SIZE + 1]};
  }
  block_state.merge(warp_states);
  return block_state;
}

// Normalizes `state` so that its values fit Element, then writes it to the workspace. A word that
// is not EMPTY is valid data, so no fence or counter (two more memory round trips) is required.
DEVICE void store_partial_state(Word4* destination, const SoftmaxState& state) {
  const float factor = 1 / state.weight_sum;
  const float* values = state.values;
  store_relaxed(destination,
                {pack_elements(values[0] * factor, values[1] * factor),
                 pack_elements(values[2] * factor, values[3] * factor),
                 __float_as_uint(state.running_max), __float_as_uint(state.weight_sum)});
}

// Spin-waits for `count` partial states, merges them into `state` and resets them to EMPTY.
// This cannot deadlock: the writers have lower block indices, so they start first, and never wait.
DEVICE void merge_partial_states(SoftmaxState& state, Word4* source, int count, int stride) {
  for (; count > 0; count -= MERGE_WIDTH, source += MERGE_WIDTH * stride) {
    Word4 packed_states[MERGE_WIDTH];
    for (bool pending = true; pending;) {
      pending = false;
#pragma unroll
      for (int i = 0; i < MERGE_WIDTH; ++i)
        packed_states[i] = i < count ? load_relaxed(source + i * stride)
                                     : Word4{0, 0, __float_as_uint(INITIAL_MAX)};
#pragma unroll
      for (const Word4& words : packed_states)
        pending |=
            (words.x == EMPTY) | (words.y == EMPTY) | (words.z == EMPTY) | (words.w == EMPTY);
    }
    SoftmaxState partial_states[MERGE_WIDTH];
#pragma unroll
    for (int i = 0; i < MERGE_WIDTH; ++i) {
      const Word4& words = packed_states[i];
      partial_states[i].running_max = __uint_as_float(words.z);
      partial_states[i].weight_sum = __uint_as_float(words.w);
#pragma unroll
      for (int j = 0; j < 4; ++j)
        partial_states[i].values[j] =
            unpack_element(j < 2 ? words.x : words.y, j % 2) * partial_states[i].weight_sum;
      if (i < count) store_relaxed(source + i * stride, {EMPTY, EMPTY, EMPTY, EMPTY});
    }
    state.merge(partial_states);
  }
}

// Adds the sink and the Softmax₁ constant to the denominator, and writes 4 normalized columns.
DEVICE void write_output(const Arguments& args, const SoftmaxState& state, int sequence, int head,
                         int column) {
  const float sink_score = args.sinks ? args.sinks[head] * LOG2_E : MASKED_SCORE;
  const float constant_score = args.shifted ? fmaxf(state.running_max, sink_score) : 0.f;
  const float max_score = fmaxf(fmaxf(state.running_max, sink_score), constant_score);
  const float rescale_factor = exp2f(state.running_max - max_score);
  const float factor =
      rescale_factor / (rescale_factor * state.weight_sum + exp2f(sink_score - max_score) +
                        exp2f(constant_score - max_score));
  Element* destination = args.output + sequence * args.output_stride + head * HEAD_SIZE + column;
#pragma unroll
  for (int i = 0; i < 4; i += 2)
    *reinterpret_cast<unsigned*>(destination + i) =
        pack_elements(state.values[i] * factor, state.values[i + 1] * factor);
}

// The grid is [KV heads, split_count + sequence_count - 1].
extern "C" __global__ void __launch_bounds__(WARPS * 32, 1) decode(const Arguments args) {
  const KVSplit split = find_kv_split(args);
  if (!split.count) return;
  compute_warp_state(args, split);
  __syncthreads();

  const int vector_count = args.group_size * VECTORS_PER_HEAD, stride = gridDim.x * vector_count;
  // The last split of each preceding sequence has no workspace slot.
  Word4* slot = args.workspace + (blockIdx.y - split.sequence) * stride + blockIdx.x * vector_count;
  for (int index = threadIdx.x; index < vector_count; index += WARPS * 32) {
    const int row = index / VECTORS_PER_HEAD, column = index % VECTORS_PER_HEAD * 4;
    SoftmaxState state = reduce_warp_states(row, column);
    if (split.index < split.count - 1) {
      store_partial_state(slot + index, state);
    } else {
      merge_partial_states(state, slot + index - split.index * stride, split.index, stride);
      write_output(args, state, split.sequence, blockIdx.x * args.group_size + row, column);
    }
  }
}
