// Inline PTX wrappers for decode.cu, for sm_80 and later. ELEMENT is "bf16" or "f16".
// No header is included, so NVRTC compiles this without a CUDA toolkit.

#define DEVICE __device__ __forceinline__

extern __shared__ __align__(16) unsigned char shared_memory[];

DEVICE unsigned get_shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// Starts a 16-byte copy to shared memory. If `predicate` is false, zero-fills without reading.
DEVICE void copy_async(void* destination, const void* source, bool predicate) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :: "r"(get_shared_address(destination)), "l"(source), "r"(predicate ? 16 : 0)
               : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most `MaxPending` of this thread's committed copy groups are incomplete.
template <int MaxPending>
DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" :: "n"(MaxPending) : "memory");
}

// Loads four 8x8 matrices. In lane i, `row` is the address of row i % 8 of matrix i / 8.
DEVICE void load_matrices(unsigned (&fragment)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(get_shared_address(row)) : "memory");
}

DEVICE void load_matrices_transposed(unsigned (&fragment)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(get_shared_address(row)) : "memory");
}

// Warp-level matrix multiply-accumulate: sum[16x8] += a[16x16] * b[16x8].
DEVICE void multiply_add(float (&sum)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." ELEMENT "." ELEMENT ".f32 "
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Converts two floats to ELEMENT and packs them into one word, `low` at the lower address.
DEVICE unsigned pack_elements(float low, float high) {
  unsigned word;
  asm("cvt.rn." ELEMENT "x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

DEVICE float unpack_element(unsigned word, int index) {
  float value;
  asm("cvt.f32." ELEMENT " %0, %1;" : "=f"(value) : "h"((unsigned short)(word >> 16 * index)));
  return value;
}

struct alignas(16) Word4 {
  unsigned x, y, z, w;
};

// Device-scope relaxed accesses bypass the L1 cache, so they are visible to concurrent blocks.
DEVICE Word4 load_relaxed(const Word4* source) {
  Word4 words;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(source) : "memory");
  return words;
}

DEVICE void store_relaxed(Word4* destination, Word4 words) {
  asm volatile("st.relaxed.gpu.global.v4.u32 [%4], {%0, %1, %2, %3};"
               :: "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w), "l"(destination)
               : "memory");
}
