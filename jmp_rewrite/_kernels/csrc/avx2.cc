// The kernels for AVX2, with FMA and F16C.
#ifdef __x86_64__
#include <immintrin.h>

#include "kernels.h"

BEGIN_TARGET("avx2,fma,f16c")
namespace jmp_rewrite::avx2 {

using Floats = float __attribute__((vector_size(32)));
using Bits = uint32_t __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));
constexpr int kRegisters = 16;

inline __m128i Read8(const void* from) { return _mm_loadl_epi64((const __m128i*)from); }
inline __m128i Read16(const void* from) { return _mm_loadu_si128((const __m128i*)from); }
inline Bits LoadHalves(const void* from) { return (Bits)_mm256_cvtepu16_epi32(Read16(from)); }
inline Floats Load(const Float16* from) { return _mm256_cvtph_ps(Read16(from)); }
inline Ints Load(const int8_t* from) { return (Ints)_mm256_cvtepi8_epi32(Read8(from)); }
inline Ints Load(const uint8_t* from) { return (Ints)_mm256_cvtepu8_epi32(Read8(from)); }

inline void StoreHalves(void* to, Bits bits) {
  const __m128i high = _mm256_extracti128_si256((__m256i)bits, 1);
  _mm_storeu_si128((__m128i*)to, _mm_packus_epi32(_mm256_castsi256_si128((__m256i)bits), high));
}
inline void Store(Float16* to, Floats values) {
  _mm_storeu_si128((__m128i*)to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}
inline void Stream(float* to, Floats values) { _mm256_stream_ps(to, values); }
inline void EndStream() { _mm_sfence(); }

inline Floats Sqrt(Floats values) { return _mm256_sqrt_ps(values); }
inline float SumLanes(Floats values) {
  __m128 sums = _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
  sums += _mm_movehl_ps(sums, sums);
  return sums[0] + sums[1];
}

#include "vectors.h"

#include "l2_normalize.h"
#include "matvec.h"

const Kernels kKernels = {FindL2Normalize, FindMatvec};

}  // namespace jmp_rewrite::avx2
END_TARGET
#endif
