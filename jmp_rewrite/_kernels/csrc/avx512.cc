// The kernels for AVX-512.
#ifdef __x86_64__
#ifndef __clang__  // False alarms inside GCC 12's intrinsics.
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

#include "kernels.h"

BEGIN_TARGET("avx512f")
namespace jmp_rewrite::avx512 {

using Floats = float __attribute__((vector_size(64)));
using Bits = uint32_t __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));
constexpr int kRegisters = 32;

inline __m128i Read16(const void* from) { return _mm_loadu_si128((const __m128i*)from); }
inline __m256i Read32(const void* from) { return _mm256_loadu_si256((const __m256i*)from); }
inline Bits LoadHalves(const void* from) { return (Bits)_mm512_cvtepu16_epi32(Read32(from)); }
inline Floats Load(const Float16* from) { return _mm512_cvtph_ps(Read32(from)); }
inline Ints Load(const int8_t* from) { return (Ints)_mm512_cvtepi8_epi32(Read16(from)); }
inline Ints Load(const uint8_t* from) { return (Ints)_mm512_cvtepu8_epi32(Read16(from)); }

inline void StoreHalves(void* to, Bits bits) {
  _mm256_storeu_si256((__m256i*)to, _mm512_cvtepi32_epi16((__m512i)bits));
}
inline void Store(Float16* to, Floats values) {
  _mm256_storeu_si256((__m256i*)to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}
inline void Stream(float* to, Floats values) { _mm512_stream_ps(to, values); }
inline void EndStream() { _mm_sfence(); }

inline Floats Sqrt(Floats values) { return _mm512_sqrt_ps(values); }
inline float SumLanes(Floats values) { return _mm512_reduce_add_ps(values); }

#define HAS_TABLE_OF_16  // It is indexed by the low four bits of each lane.
inline Floats LookUp(Floats table, Ints at) { return _mm512_permutexvar_ps((__m512i)at, table); }

#include "vectors.h"

#include "l2_normalize.h"
#include "matvec.h"

const Kernels kKernels = {FindL2Normalize, FindMatvec};

}  // namespace jmp_rewrite::avx512
END_TARGET
#endif
