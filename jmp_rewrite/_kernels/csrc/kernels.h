// What each instruction set provides to the FFI handlers.
#pragma once

// Included here, ahead of any target pragma, so that no inline function that the linker
// shares between files is compiled for a newer processor.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "xla/ffi/api/c_api.h"

// The functions between these two are compiled for processors with the given features.
#define PRAGMA(...) _Pragma(#__VA_ARGS__)
#ifdef __clang__
#define BEGIN_TARGET(features) \
  PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC target(features))
#define END_TARGET PRAGMA(GCC reset_options)
#endif

namespace jmp_rewrite {

constexpr int64_t kCacheLine = 64;  // Bytes.

using Dtype = XLA_FFI_DataType;
enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

// Of l2-normalize.
struct Call {
  const void* x;
  const void* g;  // In the forward pass it is `x`, and has no effect.
  void* out;      // Overlaps neither input.
  int64_t width;
  float epsilon;
  bool stream;  // Write past the cache. `out` then starts a cache line, and a row is no shorter.
};

// Of `x * x` and of `x * g`.
struct Sums {
  double xx = 0, xg = 0;
};

// One direction at one pair of dtypes. `begin` and `end` index the flattened array.
struct L2NormalizeKernel {
  void (*whole_rows)(Call call, int64_t begin, int64_t end);
  // The two passes over a piece of a row that threads share.
  Sums (*sum_piece)(Call call, int64_t begin, int64_t end);
  void (*write_piece)(Call call, int64_t begin, int64_t end, Sums row);
};

constexpr int kMatvecRows = 8;  // Of a matrix, which are read side by side.

// One contiguous matrix, and `count` vectors. Sizes count stored elements, and one of those holds
// two weights in 4 bits. Each vector is then its even factors, followed by its odd ones.
struct MatvecCall {
  const float* vectors;
  const void* matrix;
  const BFloat16* scales;  // Null for floats. As the matrix, with one for each group.
  float* out;              // [count, the axis that is not summed]
  int64_t count, rows, columns;
  int64_t group;  // Along the summed axis. For floats it is all of that.
};

// A rectangle of the matrix.
struct Tile {
  int64_t top, bottom, left, right;
};

struct MatvecKernel {
  void (*along_rows)(MatvecCall call, Tile tile);    // out = matrix @ vector, for whole rows
  void (*down_columns)(MatvecCall call, Tile tile);  // out = vector @ matrix
  void (*add)(float* to, const float* from, int64_t size);
};

// Each returns null for dtypes that it does not support.
struct Kernels {
  const L2NormalizeKernel* (*l2_normalize)(bool backward, Dtype x, Dtype y);  // `g` is as `y`.
  const MatvecKernel* (*matvec)(Dtype matrix, bool rounds_to_float16);
};

namespace portable { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace avx512 { extern const Kernels kKernels; }

}  // namespace jmp_rewrite
