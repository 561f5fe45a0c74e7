// The kernels for AVX-512.
#include "kernels.h"

#ifdef __x86_64__
#pragma GCC diagnostic ignored "-Wuninitialized"  // False alarms inside GCC 12's intrinsics.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f"))), apply_to = function)
#else
#pragma GCC target("avx512f")
#endif

namespace jmp_rewrite {
namespace {

using Floats = float __attribute__((vector_size(64)));
using Bits = uint32_t __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));

constexpr int kRegisters = 32;

#include "bfloat16.h"

inline __m256i LoadHalves(const void* from) { return _mm256_loadu_si256((const __m256i*)from); }
inline void StoreHalves(void* to, __m256i halves) { _mm256_storeu_si256((__m256i*)to, halves); }

inline Floats Load(const float* from) { return _mm512_loadu_ps(from); }
inline Floats Load(const Float16* from) { return _mm512_cvtph_ps(LoadHalves(from)); }
inline Floats Load(const BFloat16* from) {
  return (Floats)((Bits)_mm512_cvtepu16_epi32(LoadHalves(from)) << 16);
}

inline __m128i LoadBytes(const void* from) { return _mm_loadu_si128((const __m128i*)from); }
inline Ints Load(const int8_t* from) { return (Ints)_mm512_cvtepi8_epi32(LoadBytes(from)); }
inline Ints Load(const uint8_t* from) { return (Ints)_mm512_cvtepu8_epi32(LoadBytes(from)); }

// By the low four bits of each index.
#define HAS_TABLE_OF_16
inline Floats LookUp(Floats table, Ints indices) {
  return _mm512_permutexvar_ps((__m512i)indices, table);
}

inline void Store(float* to, Floats values) { _mm512_storeu_ps(to, values); }
inline void Store(Float16* to, Floats values) {
  StoreHalves(to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}
inline void Store(BFloat16* to, Floats values) {
  StoreHalves(to, _mm512_cvtepi32_epi16((__m512i)ToBFloat16(values)));
}

inline void Stream(float* to, Floats values) { _mm512_stream_ps(to, values); }
inline void EndStream() { _mm_sfence(); }

inline float SumLanes(Floats values) { return _mm512_reduce_add_ps(values); }

inline Floats Sqrt(Floats values) { return _mm512_sqrt_ps(values); }

#include "vectors.h"

#include "l2_normalize.h"
#include "matvec.h"

}  // namespace
}  // namespace jmp_rewrite

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC reset_options
#endif

jmp_rewrite::Kernels jmp_rewrite::Avx512Kernels() { return {FindL2Normalize, FindMatvec}; }

#endif  // __x86_64__
