// The kernels for any processor, in 128-bit vectors that compile to SSE2, NEON or scalar code.
#include "kernels.h"

namespace jmp_rewrite::portable {

using Floats = float __attribute__((vector_size(16)));
using Bits = uint32_t __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));
using HalfBits = uint16_t __attribute__((vector_size(8)));
constexpr int kRegisters = 16;

inline Bits LoadHalves(const void* from) {
  HalfBits halves;
  std::memcpy(&halves, from, sizeof(halves));
  return __builtin_convertvector(halves, Bits);
}

inline void StoreHalves(void* to, Bits bits) {
  const HalfBits halves = __builtin_convertvector(bits, HalfBits);
  std::memcpy(to, &halves, sizeof(halves));
}

// The difference between the exponent biases of float32 and float16, as float32 bits.
constexpr uint32_t kRebias = (127 - 15) << 23;
constexpr uint32_t kSmallestNormal = kRebias + (1 << 23);

// Neither float16 conversion makes a subnormal float32, which XLA's threads flush to zero.
inline Floats Load(const Float16* from) {
  const Bits half = LoadHalves(from), exponent = half & 0x7c00;
  const Bits normal = ((half & 0x7fff) << 13) + kRebias;
  const Bits subnormal = (Bits)((Floats)(normal + (1 << 23)) - 0x1p-14f);
  const Bits magnitude = exponent == 0 ? subnormal : exponent == 0x7c00 ? normal + kRebias : normal;
  return (Floats)(magnitude | (half & 0x8000) << 16);
}

// Each of four bytes fills a lane, from which a shift takes it with or without its sign.
inline Bits LoadBytes(const void* from) {
  using Bytes = uint8_t __attribute__((vector_size(16)));
  using Pairs = uint16_t __attribute__((vector_size(16)));
  uint32_t word;
  std::memcpy(&word, from, sizeof(word));
  const Bytes b = (Bytes)Bits{word};
  const Pairs p = (Pairs)Bytes{b[0], b[0], b[1], b[1], b[2], b[2], b[3], b[3],
                               b[4], b[4], b[5], b[5], b[6], b[6], b[7], b[7]};
  return (Bits)Pairs{p[0], p[0], p[1], p[1], p[2], p[2], p[3], p[3]};
}
inline Ints Load(const int8_t* from) { return (Ints)LoadBytes(from) >> 24; }
inline Ints Load(const uint8_t* from) { return (Ints)(LoadBytes(from) >> 24); }

inline void Store(Float16* to, Floats values) {
  const Bits magnitude = (Bits)values & 0x7fffffff;
  const Bits normal = (magnitude - kRebias + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  // Floats near 0.5 are as far apart as subnormal float16s, so the addition does the rounding.
  const Bits subnormal = (Bits)((Floats)magnitude + 0.5f) & 0x7ff;
  const Bits nonfinite = 0x7c00 | ((Bits)(values != values) & 0x200);
  const Bits finite = magnitude < kSmallestNormal ? subnormal : normal;
  const Bits half = (Floats)magnitude < 0x1p16f ? finite : nonfinite;
  StoreHalves(to, half | (((Bits)values >> 16) & 0x8000));
}

inline void Stream(float* to, Floats values) { std::memcpy(to, &values, sizeof(values)); }
inline void EndStream() {}

inline float SumLanes(Floats v) { return (v[0] + v[2]) + (v[1] + v[3]); }

inline Floats Sqrt(Floats v) {
  return Floats{std::sqrt(v[0]), std::sqrt(v[1]), std::sqrt(v[2]), std::sqrt(v[3])};
}

#include "vectors.h"

#include "l2_normalize.h"
#include "matvec.h"

const Kernels kKernels = {FindL2Normalize, FindMatvec};

}  // namespace jmp_rewrite::portable
