// CPU emulation of the primitives of decode.cu. Every CUDA thread is a fiber, and every primitive
// follows the PTX specification of its instruction. To expose missing synchronization, an
// asynchronous copy completes only when it is waited for, and shared memory is initialized to NaN.

#include <ucontext.h>

#include <cmath>
#include <cstring>
#include <deque>
#include <functional>
#include <numeric>
#include <vector>

#define DEVICE inline
#define __global__
#define __launch_bounds__(...)

constexpr int THREAD_COUNT = WARPS * 32;
struct Dim3 { int x, y, z; };
struct AsyncCopy { void* destination; const void* source; };
struct Barrier { int arrived_count = 0, generation = 0; };

static Dim3 threadIdx, blockIdx, gridDim;
alignas(16) static unsigned char shared_memory[SHARED_BYTES];
static ucontext_t scheduler, fibers[THREAD_COUNT];
static Barrier block_barrier, warp_barriers[WARPS];
static std::vector<AsyncCopy> uncommitted_copies[THREAD_COUNT];
static std::deque<std::vector<AsyncCopy>> committed_groups[THREAD_COUNT];

static void wait_at_barrier(Barrier& barrier, int thread_count) {
  const int generation = barrier.generation;
  if (++barrier.arrived_count == thread_count) barrier = {0, generation + 1};
  while (barrier.generation == generation) swapcontext(&fibers[threadIdx.x], &scheduler);
}

inline void __syncthreads() { wait_at_barrier(block_barrier, THREAD_COUNT); }
inline void __syncwarp() { wait_at_barrier(warp_barriers[threadIdx.x / 32], 32); }
inline int __ffs(unsigned mask) { return __builtin_ffs(mask); }

struct Word4 { unsigned x, y, z, w; };
inline void store_relaxed(Word4* destination, Word4 words) { *destination = words; }

// Blocks run sequentially, so spinning on an EMPTY word would never terminate.
inline Word4 load_relaxed(const Word4* source) {
  if (source->x == ~0u) abort();
  return *source;
}

// Returns `value` of all 32 lanes. The result is valid until the next call with the same type T.
template <class T>
const T* gather_warp_values(const T& value) {
  static T thread_values[THREAD_COUNT];
  __syncwarp();
  thread_values[threadIdx.x] = value;
  __syncwarp();
  return thread_values + threadIdx.x / 32 * 32;
}

inline float __shfl_xor_sync(unsigned, float value, int lane_mask) {
  return gather_warp_values(value)[threadIdx.x % 32 ^ lane_mask];
}

template <class T>
T __shfl_sync(unsigned, T value, int lane) { return gather_warp_values(value)[lane]; }

inline int __shfl_up_sync(unsigned, int value, int delta) {
  const int lane = threadIdx.x % 32;
  return gather_warp_values(value)[lane < delta ? lane : lane - delta];
}

inline unsigned __reduce_add_sync(unsigned, unsigned value) {
  const unsigned* lane_values = gather_warp_values(value);
  return std::accumulate(lane_values, lane_values + 32, 0u);
}

inline unsigned __ballot_sync(unsigned mask, bool predicate) {
  return __reduce_add_sync(mask, unsigned{predicate} << threadIdx.x % 32);
}

inline void copy_async(void* destination, const void* source, bool predicate) {
  uncommitted_copies[threadIdx.x].push_back({destination, predicate ? source : nullptr});
}

inline void commit_copies() {
  committed_groups[threadIdx.x].emplace_back().swap(uncommitted_copies[threadIdx.x]);
}

template <int MaxPending>
void wait_for_copies() {
  for (auto& groups = committed_groups[threadIdx.x]; groups.size() > MaxPending; groups.pop_front())
    for (AsyncCopy copy : groups.front())
      copy.source ? memcpy(copy.destination, copy.source, 16) : memset(copy.destination, 0, 16);
}

inline void load_fragment(unsigned (&fragment)[4], const void* row_address, bool transposed) {
  auto rows = gather_warp_values(static_cast<const unsigned short*>(row_address));
  const int row = threadIdx.x % 32 / 4, first_column = threadIdx.x % 4 * 2;
  for (int matrix = 0; matrix < 4; ++matrix) {
    auto get_element = [&](int column) -> unsigned {
      return transposed ? rows[matrix * 8 + column][row] : rows[matrix * 8 + row][column];
    };
    fragment[matrix] = get_element(first_column) | get_element(first_column + 1) << 16;
  }
}

inline void load_matrices(unsigned (&fragment)[4], const void* row) {
  load_fragment(fragment, row, false);
}

inline void load_matrices_transposed(unsigned (&fragment)[4], const void* row) {
  load_fragment(fragment, row, true);
}

constexpr bool IS_BFLOAT16 = ELEMENT[0] == 'b';
template <class Target, class Source>
Target bit_cast(Source source) {
  Target target;
  memcpy(&target, &source, sizeof target);
  return target;
}

inline unsigned __float_as_uint(float value) { return bit_cast<unsigned>(value); }
inline float __uint_as_float(unsigned word) { return bit_cast<float>(word); }

inline float unpack_element(unsigned word, int index) {
  const unsigned short element = word >> 16 * index;
  return IS_BFLOAT16 ? bit_cast<float>(unsigned{element} << 16)
                     : float(bit_cast<_Float16>(element));
}

inline unsigned pack_elements(float low, float high) {
  auto convert_to_element = [](float value) -> unsigned {
    if (std::isnan(value)) return 0x7fff;
    return IS_BFLOAT16 ? (bit_cast<unsigned>(value) + 0x8000) >> 16
                       : bit_cast<unsigned short>(_Float16(value));
  };
  return convert_to_element(low) | convert_to_element(high) << 16;
}

inline void multiply_add(float (&sum)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  struct Fragments { unsigned a[4], b[2]; };
  auto fragments = gather_warp_values(Fragments{{a[0], a[1], a[2], a[3]}, {b0, b1}});
  for (int i = 0; i < 4; ++i) {
    const int row = threadIdx.x % 32 / 4 + i / 2 * 8, column = threadIdx.x % 4 * 2 + i % 2;
    for (int k = 0; k < 16; ++k)
      sum[i] += unpack_element(fragments[row % 8 * 4 + k % 8 / 2].a[row / 8 + k / 8 * 2], k % 2) *
                unpack_element(fragments[column * 4 + k % 8 / 2].b[k / 8], k % 2);
  }
}

struct Arguments;
extern "C" void decode(const Arguments);
static std::function<void()> run_thread;
static bool finished[THREAD_COUNT];

static void run_block() {
  static char stacks[THREAD_COUNT][1 << 16];
  memset(shared_memory, 0xff, SHARED_BYTES);
  for (int thread = 0; thread < THREAD_COUNT; ++thread) {
    getcontext(&fibers[thread]);
    fibers[thread].uc_stack = {stacks[thread], 0, sizeof stacks[thread]};
    fibers[thread].uc_link = &scheduler;
    makecontext(&fibers[thread], +[] { run_thread(), finished[threadIdx.x] = true; }, 0);
    finished[thread] = false;
    committed_groups[thread].clear();
  }
  for (bool running = true; running;) {
    running = false;
    for (threadIdx.x = 0; threadIdx.x < THREAD_COUNT; ++threadIdx.x)
      if (!finished[threadIdx.x]) running = true, swapcontext(&scheduler, &fibers[threadIdx.x]);
  }
}

// Expanded after decode.cu, where Arguments is a complete type.
#define DEFINE_LAUNCH_KERNEL                                                        \
  extern "C" void launch_kernel(int x, int y, int z, const Arguments* arguments) {  \
    gridDim = {x, y, z};                                                            \
    run_thread = [=] { decode(*arguments); };                                       \
    for (int block = 0; block < x * y * z; ++block, run_block())                    \
      blockIdx = {block % x, block / x % y, block / x / y};                         \
  }
