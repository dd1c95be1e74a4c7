// Vector types, and the few primitives that need an instruction of their own. Each has a plain twin
// that gives the same bits. Everything under isa/ has internal linkage and avoids the standard
// library's templates, for the reason that kernel_set.h gives.
#pragma once

#include "../kernel_set.h"

#if TT_LANES == 16 && defined(__AVX512F__)
#define TT_AVX512
#include <immintrin.h>
#elif TT_LANES == 8
#define TT_AVX2
#include <immintrin.h>
#elif TT_LANES == 4 && defined(__aarch64__)
#define TT_NEON
#include <arm_neon.h>
#endif

#define TT_INLINE [[gnu::always_inline]] inline
#define TT_UNROLL _Pragma("GCC unroll 16")

namespace tt {
namespace {

constexpr int kLanes = TT_LANES;
constexpr int kParts = kBlock / kLanes;        // vectors in 16 logical lanes
constexpr int kVectors = kLanes == 8 ? 2 : 4;  // across a tile: AVX2 has half the registers
constexpr int kPanel = kLanes * kVectors;
constexpr float kInfinity = __builtin_inff();

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef int16_t Shorts __attribute__((vector_size(2 * kLanes)));

TT_INLINE int least(int a, int b) { return a < b ? a : b; }
TT_INLINE int most(int a, int b) { return a > b ? a : b; }

template <class T = Floats>
TT_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
TT_INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// Subtracting zero keeps every bit, that of a negative zero too.
TT_INLINE Floats splat(float x) { return x - Floats{}; }

TT_INLINE Words splat_word(const float* from) {
#if defined(TT_AVX2)  // on Zen, the integer form of this instruction takes an arithmetic slot
  Words words;
  asm("vbroadcastss %1, %0" : "=x"(words) : "m"(*from));
  return words;
#else
  return load<uint32_t>(from) + Words{};
#endif
}

// The first `count` floats, or a whole vector if there are more. Other lanes hold `fill`.
TT_INLINE Floats load_some(const float* from, int count, float fill = 0) {
  if (count >= kLanes) return load(from);
  Floats value = splat(fill);
  if (count > 0) __builtin_memcpy(&value, from, count * sizeof(float));
  return value;
}

TT_INLINE void store_some(float* to, Floats value, int count) {
  if (count >= kLanes) return store(to, value);
  if (count > 0) __builtin_memcpy(to, &value, count * sizeof(float));
}

TT_INLINE Floats greater(Floats a, Floats b) { return a > b ? a : b; }
TT_INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7fffffffu); }
TT_INLINE Floats high_half(Words pair) { return (Floats)(pair & 0xffff0000u); }
TT_INLINE Floats low_half(Words pair) { return (Floats)(pair << 16); }
TT_INLINE void prefetch(const void* line) { __builtin_prefetch(line, 0, 2); }

#if defined(TT_AVX2) || defined(TT_AVX512)
// One statement, or the compiler gathers the products first and runs out of registers.
TT_INLINE Ints add_int_pairs(Words a, Words b, Ints sum) {
  Ints product;
  asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
               : "+v"(sum), "=&v"(product)
               : "v"(a), "v"(b));
  return sum;
}
#endif

#if defined(TT_AVX512)

TT_INLINE Floats fused(Floats a, Floats b, Floats sum) { return _mm512_fmadd_ps(a, b, sum); }
TT_INLINE Floats load_halves(const void* from) {
  return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from));
}
TT_INLINE Words load_byte_pairs(const void* from) {
  return (Words)_mm512_cvtepi8_epi16(load<__m256i>(from));
}
// These two are assembly, so that the compiler never uses their extensions anywhere else.
TT_INLINE Ints fused_int_pairs(Words a, Words b, Ints sum) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
TT_INLINE Floats fused_bf16_pairs(Words a, Words b, Floats sum) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
TT_INLINE bool any_at_least(Floats x, Floats bound) {
  return _mm512_cmp_ps_mask(x, bound, _CMP_GE_OQ);
}

#else

#if defined(TT_AVX2)

TT_INLINE Floats fused(Floats a, Floats b, Floats sum) { return _mm256_fmadd_ps(a, b, sum); }
TT_INLINE Floats load_halves(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
TT_INLINE Words load_byte_pairs(const void* from) {
  return (Words)_mm256_cvtepi8_epi16(load<__m128i>(from));
}
TT_INLINE bool any_at_least(Floats x, Floats bound) {
  return _mm256_movemask_ps((__m256)(x >= bound));
}

#else

#if defined(TT_NEON)
TT_INLINE Floats fused(Floats a, Floats b, Floats sum) { return vfmaq_f32(sum, a, b); }
TT_INLINE Floats load_halves(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
#else
[[gnu::noinline]] Floats fused(Floats a, Floats b, Floats sum) {
  for (int i = 0; i < kLanes; i++) sum[i] = __builtin_fmaf(a[i], b[i], sum[i]);
  return sum;
}
// Moves the exponent and the fraction into place, then corrects the exponent's bias.
inline Floats load_halves(const void* from) {
  Words half = (Words) __builtin_convertvector(load<Shorts>(from), Ints);
  Words rest = (half & 0x7fffu) << 13;
  Words finite = (Words)((Floats)rest * 0x1p112f);
  return (Floats)((rest >= 0x0f800000u ? rest | 0x7f800000u : finite) | (half & 0x80000000u));
}
#endif

inline Words load_byte_pairs(const void* from) {
  typedef int8_t Bytes __attribute__((vector_size(2 * kLanes)));
  typedef int16_t Pairs __attribute__((vector_size(4 * kLanes)));
  return (Words) __builtin_convertvector(load<Bytes>(from), Pairs);
}
inline Ints add_int_pairs(Words a, Words b, Ints sum) {
  return sum + ((Ints)a >> 16) * ((Ints)b >> 16) +
         ((Ints)(a << 16) >> 16) * ((Ints)(b << 16) >> 16);
}
inline bool any_at_least(Floats x, Floats bound) {
  bool any = false;
  for (int i = 0; i < kLanes; i++) any |= x[i] >= bound[i];
  return any;
}

#endif

inline Ints fused_int_pairs(Words a, Words b, Ints sum) { return add_int_pairs(a, b, sum); }
inline Floats fused_bf16_pairs(Words a, Words b, Floats sum) {
  return fused(low_half(a), low_half(b), fused(high_half(a), high_half(b), sum));
}

#endif

// The same as `fused`, for a tile's sums. Left to itself, GCC moves them between registers and
// spills some.
TT_INLINE Floats add_product(Floats a, Floats b, Floats sum) {
#if defined(TT_AVX2) || defined(TT_AVX512)
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return fused(a, b, sum);
#endif
}

// Beside a whole tile, AVX2 has no register to spare for the mask.
TT_INLINE Floats load_high_halves(const void* from) {
#if defined(TT_AVX2)
  static constexpr Words kMask = Words{} + 0xffff0000u;
  Floats value = load(from);
  asm volatile("vpand %1, %0, %0" : "+x"(value) : "m"(kMask));
  return value;
#else
  return high_half(load<Words>(from));
#endif
}

// Hides where a value came from, so that the compiler derives nothing from it ahead of time.
template <class T>
TT_INLINE void launder(T& value) {
  asm volatile("" : "+r"(value));
}

// A tile's rows, as one pointer that moves and an offset for each row: a load then needs no
// arithmetic of its own.
template <int Rows>
struct RowCursor {
  const float* first;
  size_t offsets[Rows];

  TT_INLINE RowCursor(const float* x, size_t stride) : first(x) {
    TT_UNROLL for (int r = 0; r < Rows; r++) {
      size_t offset = r * stride;
      if (r > 0) launder(offset);
      offsets[r] = offset;
    }
  }
  TT_INLINE const float* row(int r) const { return first + offsets[r]; }
  TT_INLINE void advance() {
    const float* next = first + 1;
    launder(next);
    first = next;
  }
};

// Sums 16 logical lanes as one fixed tree, whatever the width of a vector.
TT_INLINE float total(const Floats (&parts)[kParts]) {
  typedef float Four __attribute__((vector_size(16)));
  Four quarters[4];
  __builtin_memcpy(quarters, parts, sizeof quarters);
  Four sum = (quarters[0] + quarters[2]) + (quarters[1] + quarters[3]);
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

TT_INLINE float greatest(Floats x) {
  float lanes[kLanes];
  store(lanes, x);
  TT_UNROLL for (int half = kLanes / 2; half > 0; half /= 2) {
    TT_UNROLL for (int i = 0; i < half; i++) {
      lanes[i] = lanes[i] > lanes[i + half] ? lanes[i] : lanes[i + half];
    }
  }
  return lanes[0];
}

// Calls `body` with the number of rows, from 1 to kTileRows, as a template argument.
template <class Body>
TT_INLINE void with_rows(int rows, Body body) {
  static_assert(kTileRows == 6);
  switch (rows) {
    case 1:
      return body.template operator()<1>();
    case 2:
      return body.template operator()<2>();
    case 3:
      return body.template operator()<3>();
    case 4:
      return body.template operator()<4>();
    case 5:
      return body.template operator()<5>();
    default:
      return body.template operator()<6>();
  }
}

// One input's share of a tile: sums[r] += x[r] * w. Every output owns a lane and takes its
// inputs in order, so its bits depend on neither the tile's shape nor the width of a vector.
template <int Rows>
TT_INLINE void add_products(Floats (&sums)[Rows][kVectors], const Floats (&w)[kVectors],
                            const RowCursor<Rows>& x) {
  TT_UNROLL for (int r = 0; r < Rows; r++) {
    Floats value = splat(*x.row(r));
    TT_UNROLL for (int v = 0; v < kVectors; v++) sums[r][v] = add_product(w[v], value, sums[r][v]);
  }
}

template <int Rows>
TT_INLINE void store_tile(float* to, size_t stride, const Floats (&sums)[Rows][kVectors]) {
  TT_UNROLL for (int r = 0; r < Rows; r++) {
    TT_UNROLL for (int v = 0; v < kVectors; v++) store(to + r * stride + v * kLanes, sums[r][v]);
  }
}

}  // namespace
}  // namespace tt
