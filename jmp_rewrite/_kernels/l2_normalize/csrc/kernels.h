// What each instruction set provides to the FFI handlers.
#pragma once

// Included here, ahead of any target pragma, so that no inline function that the linker
// shares between files is compiled for a newer processor.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

namespace l2_normalize {

enum class Dtype { kFloat32, kBFloat16, kFloat16 };
enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

struct Call {
  const void* x;
  const void* g;  // Null in the forward pass.
  void* out;      // Overlaps neither input.
  int64_t width;
  float epsilon;
  bool stream;  // Write past the cache. Each row of `out` then starts a cache line.
};

struct Sums {
  double xx = 0;
  double xg = 0;

  void operator+=(const Sums& other) {
    xx += other.xx;
    xg += other.xg;
  }
};

// One direction at one pair of dtypes. `begin` and `end` index the flattened array.
struct Kernel {
  void (*whole_rows)(Call call, int64_t begin, int64_t end);
  // The two passes over a piece of a row that threads share.
  Sums (*sum_piece)(Call call, int64_t begin, int64_t end);
  void (*write_piece)(Call call, int64_t begin, int64_t end, Sums row);
};

// `y` is also the dtype of `g`. Null for an unsupported pair.
const Kernel* PortableKernel(bool backward, Dtype x, Dtype y);
#ifdef __x86_64__
const Kernel* Avx2Kernel(bool backward, Dtype x, Dtype y);
const Kernel* Avx512Kernel(bool backward, Dtype x, Dtype y);
#endif

}  // namespace l2_normalize
