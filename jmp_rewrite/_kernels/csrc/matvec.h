// A few float32 vectors times a matrix of halves or codes. It is included as l2_normalize.h is.

// Of the code in the low four bits of each lane.
ALWAYS_INLINE Floats Level(Ints codes) {
#ifdef HAS_TABLE_OF_16
  const Floats c = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
  return LookUp(c * (100 + c * c), codes);
#else
  const Floats c = __builtin_convertvector((codes & 15) - 8, Floats);
  return c * (100 + c * c);
#endif
}

ALWAYS_INLINE Floats Rounded(Floats values, BFloat16) { return (Floats)(ToBFloat16(values) << 16); }
ALWAYS_INLINE Floats Rounded(Floats values, Float16) {
  Float16 halves[kLanes];
  Store(halves, values);
  return Load(halves);
}

void Add(float* to, const float* from, int64_t size) {
  for (int64_t i = 0; i < size; i += kLanes) {
    StoreWithin(to + i, size - i, LoadWithin(to + i, size - i) + LoadWithin(from + i, size - i));
  }
}

// A float32 matrix is rounded to `Half`. A `uint8_t` holds two codes, which are its parts.
template <typename Stored, typename Half = void>
struct Matvec {
  static constexpr int kParts = std::is_same_v<Stored, uint8_t> ? 2 : 1;
  static constexpr bool kScaled = sizeof(Stored) == 1;
  static constexpr int64_t kLine = kCacheLine / sizeof(Stored);

  template <typename Vector>
  static ALWAYS_INLINE Floats Weights(Vector stored, int part) {
    if constexpr (kParts > 1) return Level(stored >> 4 * part);
    if constexpr (std::is_same_v<Stored, float>) return Rounded(stored, Half());
    return __builtin_convertvector(stored, Floats);
  }

  // Calls `step(column, room)` for each vector of some columns. Only the last can lack room.
  // Meanwhile it fetches those columns of the `kRows` rows that start at `ahead`.
  template <int kRows, typename Step>
  static ALWAYS_INLINE void ForEachVector(uint64_t left, int64_t width, const Stored* ahead,
                                          int64_t stride, const Step& step) {
    int64_t done = 0;
    for (; done + kLanes <= width; done += kLanes) {
      const uint64_t column = left + done;
      if (column % kLine < kLanes) {
        UNROLL for (int row = 0; row < kRows; ++row) Prefetch<kL2>(ahead, row * stride + column);
      }
      step(column, kLanes);
    }
    if (done < width) step(left + done, width - done);
  }

  // Sums along `kRows` rows from `top`, for `kCount` vectors from `first`.
  template <int kRows, int kCount, typename Size>
  static void DotRows(const MatvecCall& call, int64_t top, int64_t first, Size group) {
    const int64_t columns = call.columns, groups = columns / group;
    const float* vectors = call.vectors + first * kParts * columns;
    const auto* matrix = static_cast<const Stored*>(call.matrix) + top * columns;
    Floats totals[kRows][kCount] = {};
    float scales[kRows][kLanes];  // Of the next few groups.
    for (int64_t g = 0; g < groups; ++g) {
      if (kScaled && g % kLanes == 0) {
        UNROLL for (int row = 0; row < kRows; ++row) {
          const int64_t at = (top + row) * groups + g;
          Prefetch<kL2>(call.scales, at + kMatvecRows * groups);
          Store(scales[row], LoadWithin(call.scales + at, call.rows * groups - at));
        }
      }
      Floats sums[kRows][kCount] = {};
      const auto step = [&](int64_t column, int64_t room) INLINED {
        UNROLL for (int row = 0; row < kRows; ++row) {
          const auto stored = LoadWithin(matrix + row * columns + column, room);
          UNROLL for (int i = 0; i < kCount * kParts; ++i) {
            const Floats factors = LoadWithin(vectors + i * columns + column, room);
            sums[row][i / kParts] += Weights(stored, i % kParts) * factors;
          }
        }
      };
      ForEachVector<kRows>(g * group, group, matrix + kMatvecRows * columns, columns, step);
      UNROLL for (int row = 0; row < kRows; ++row) {
        const float scale = kScaled ? scales[row][g % kLanes] : 1;
        UNROLL for (int i = 0; i < kCount; ++i) totals[row][i] += sums[row][i] * scale;
      }
    }
    UNROLL for (int row = 0; row < kRows; ++row) {
      UNROLL for (int i = 0; i < kCount; ++i) {
        call.out[(first + i) * call.rows + top + row] = SumLanes(totals[row][i]);
      }
    }
  }

  // Adds `kRows` rows from `top`, which share their scales, for `kCount` vectors from `first`.
  template <int kRows, int kCount>
  static void AddRows(const MatvecCall& call, const Tile& tile, int64_t top, int64_t first) {
    const int64_t columns = call.columns;
    const auto* matrix = static_cast<const Stored*>(call.matrix) + top * columns;
    const BFloat16* scales = kScaled ? call.scales + top / call.group * columns : nullptr;
    float* const out = call.out + first * columns;
    float factors[kCount * kParts][kRows];
    UNROLL for (int i = 0; i < kCount * kParts; ++i) {
      const float* from = call.vectors + (first * kParts + i) * call.rows + top;
      UNROLL for (int row = 0; row < kRows; ++row) factors[i][row] = from[row];
    }
    const auto step = [&](int64_t column, int64_t room) INLINED {
      Floats sums[kCount][kParts] = {};
      UNROLL for (int row = 0; row < kRows; ++row) {
        const auto stored = LoadWithin(matrix + row * columns + column, room);
        UNROLL for (int i = 0; i < kCount * kParts; ++i) {
          sums[i / kParts][i % kParts] += factors[i][row] * Weights(stored, i % kParts);
        }
      }
      if (kParts > 1) Prefetch<kL2>(scales, columns + column);  // The next group's.
      UNROLL for (int i = 0; i < kCount; ++i) {
        Floats sum = kParts == 1 ? sums[i][0] : sums[i][0] + sums[i][kParts - 1];
        if (kScaled) sum *= LoadWithin(scales + column, room);
        float* const to = out + i * columns + column;
        StoreWithin(to, room, LoadWithin(to, room) + sum);
      }
    };
    const Stored* ahead = matrix + kMatvecRows * columns;
    ForEachVector<kRows>(tile.left, tile.right - tile.left, ahead, columns, step);
  }

  // Calls `run(first, size)` for runs of the vectors, with each size as a constant.
  template <typename Run>
  static ALWAYS_INLINE void InRuns(int64_t count, const Run& run) {
    int64_t first = 0;
    for (; first + 4 <= count; first += 4) run(first, std::integral_constant<int, 4>());
    for (; first + 2 <= count; first += 2) run(first, std::integral_constant<int, 2>());
    if (first < count) run(first, std::integral_constant<int, 1>());
  }

  static void AlongRows(MatvecCall call, Tile tile) {
    int64_t top = tile.top;
    for (; top + kMatvecRows <= tile.bottom; top += kMatvecRows) {
      InRuns(call.count, [&](int64_t first, auto size) INLINED {
        constexpr int kRows = std::min(kMatvecRows, kRegisters / 2 / size);  // Their sums fit.
        for (int64_t row = top; row < top + kMatvecRows; row += kRows) {
          constexpr std::integral_constant<int, 16> kUsual;  // A constant leaves no inner loop.
          if (kParts > 1 && call.group == kUsual) {
            DotRows<kRows, size>(call, row, first, kUsual);
          } else {
            DotRows<kRows, size>(call, row, first, call.group);
          }
        }
      });
    }
    for (; top < tile.bottom; ++top) {
      for (int64_t i = 0; i < call.count; ++i) DotRows<1, 1>(call, top, i, call.group);
    }
  }

  static void DownColumns(MatvecCall call, Tile tile) {
    for (int64_t i = 0; i < call.count; ++i) {
      std::memset(call.out + i * call.columns + tile.left, 0,
                  (tile.right - tile.left) * sizeof(float));
    }
    for (int64_t top = tile.top; top < tile.bottom;) {
      const int64_t end = std::min(tile.bottom, (top / call.group + 1) * call.group);
      for (; top + kMatvecRows <= end; top += kMatvecRows) {
        InRuns(call.count, [&](int64_t first, auto size) INLINED {
          AddRows<kMatvecRows, size>(call, tile, top, first);
        });
      }
      for (; top < end; ++top) {
        for (int64_t i = 0; i < call.count; ++i) AddRows<1, 1>(call, tile, top, i);
      }
    }
  }

  static constexpr MatvecKernel kKernel = {AlongRows, DownColumns, Add};
};

const MatvecKernel* FindMatvec(Dtype matrix, bool rounds_to_float16) {
  switch (matrix) {
    case XLA_FFI_DataType_BF16: return &Matvec<BFloat16>::kKernel;
    case XLA_FFI_DataType_F16: return &Matvec<Float16>::kKernel;
    case XLA_FFI_DataType_S8: return &Matvec<int8_t>::kKernel;
    case XLA_FFI_DataType_U8: return &Matvec<uint8_t>::kKernel;
    case XLA_FFI_DataType_F32:
      if (rounds_to_float16) return &Matvec<float, Float16>::kKernel;
      return &Matvec<float, BFloat16>::kKernel;
    default: return nullptr;
  }
}
