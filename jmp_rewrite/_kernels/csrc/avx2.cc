// The kernels for AVX2, with FMA and F16C.
#include "kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

namespace jmp_rewrite {
namespace {

using Floats = float __attribute__((vector_size(32)));
using Bits = uint32_t __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));

constexpr int kRegisters = 16;

#include "bfloat16.h"

inline __m128i LoadHalves(const void* from) { return _mm_loadu_si128((const __m128i*)from); }
inline void StoreHalves(void* to, __m128i halves) { _mm_storeu_si128((__m128i*)to, halves); }

inline Floats Load(const float* from) { return _mm256_loadu_ps(from); }
inline Floats Load(const Float16* from) { return _mm256_cvtph_ps(LoadHalves(from)); }
inline Floats Load(const BFloat16* from) {
  return (Floats)((Bits)_mm256_cvtepu16_epi32(LoadHalves(from)) << 16);
}

inline __m128i LoadBytes(const void* from) { return _mm_loadl_epi64((const __m128i*)from); }
inline Ints Load(const int8_t* from) { return (Ints)_mm256_cvtepi8_epi32(LoadBytes(from)); }
inline Ints Load(const uint8_t* from) { return (Ints)_mm256_cvtepu8_epi32(LoadBytes(from)); }

inline void Store(float* to, Floats values) { _mm256_storeu_ps(to, values); }
inline void Store(Float16* to, Floats values) {
  StoreHalves(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}
inline void Store(BFloat16* to, Floats values) {
  const __m256i bits = (__m256i)ToBFloat16(values);
  StoreHalves(to,
              _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1)));
}

inline void Stream(float* to, Floats values) { _mm256_stream_ps(to, values); }
inline void EndStream() { _mm_sfence(); }

inline float SumLanes(Floats values) {
  __m128 sums = _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
  sums += _mm_movehl_ps(sums, sums);
  return sums[0] + sums[1];
}

inline Floats Sqrt(Floats values) { return _mm256_sqrt_ps(values); }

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

jmp_rewrite::Kernels jmp_rewrite::Avx2Kernels() { return {FindL2Normalize, FindMatvec}; }

#endif  // __x86_64__
