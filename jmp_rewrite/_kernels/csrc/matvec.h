// A few float32 vectors times a matrix of halves or codes. It is included as l2_normalize.h is.

// Each format reads a vector of stored elements, as `kParts` vectors of weights.
template <typename Half>
struct Halves {
  using Stored = Half;
  static constexpr int kParts = 1;
  static constexpr bool kScaled = false;
  static ALWAYS_INLINE void Read(const Stored* from, int64_t room, Floats* weights) {
    weights[0] = LoadWithin(from, room);
  }
};

template <typename Half>
struct RoundedTo {
  using Stored = float;
  static constexpr int kParts = 1;
  static constexpr bool kScaled = false;
  static ALWAYS_INLINE void Read(const Stored* from, int64_t room, Floats* weights) {
    const Floats values = LoadWithin(from, room);
    if constexpr (std::is_same_v<Half, BFloat16>) {
      weights[0] = (Floats)(ToBFloat16(values) << 16);
    } else {
      Half halves[kLanes];
      Store(halves, values);
      weights[0] = Load(halves);
    }
  }
};

struct EightBits {
  using Stored = int8_t;
  static constexpr int kParts = 1;
  static constexpr bool kScaled = true;
  static ALWAYS_INLINE void Read(const Stored* from, int64_t room, Floats* weights) {
    weights[0] = __builtin_convertvector(LoadWithin(from, room), Floats);
  }
};

struct FourBits {
  using Stored = uint8_t;
  static constexpr int kParts = 2;
  static constexpr bool kScaled = true;

  // Of the code in the low four bits of each lane.
  static ALWAYS_INLINE Floats Level(Ints codes) {
#ifdef HAS_TABLE_OF_16
    return LookUp(LevelOf(Floats{-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7}), codes);
#else
    return LevelOf(__builtin_convertvector((codes & 15) - 8, Floats));
#endif
  }

  static ALWAYS_INLINE Floats LevelOf(Floats c) { return c * (100 + c * c); }

  static ALWAYS_INLINE void Read(const Stored* from, int64_t room, Floats* weights) {
    const Ints codes = LoadWithin(from, room);
    weights[0] = Level(codes);
    weights[1] = Level(codes >> 4);
  }
};

void Add(float* to, const float* from, int64_t size) {
  for (int64_t i = 0; i < size; i += kLanes) {
    StoreWithin(to + i, size - i, LoadWithin(to + i, size - i) + LoadWithin(from + i, size - i));
  }
}

template <typename Format>
struct Matvec {
  using Stored = typename Format::Stored;
  static constexpr int kParts = Format::kParts;
  static constexpr int64_t kLine = kCacheLine / sizeof(Stored);

  // Calls `step(column, room)` for each vector of some columns. Only the last can lack room.
  // Meanwhile it fetches those columns of the `kRows` rows that start at `ahead`.
  template <int kRows, typename Step>
  static ALWAYS_INLINE void ForEachVector(uint64_t left, int64_t width, const Stored* ahead,
                                          int64_t stride, const Step& step) {
    int64_t done = 0;
    for (; done + kLanes <= width; done += kLanes) {
      const uint64_t column = left + done;
      if (column % kLine < kLanes) {
        UNROLL for (int row = 0; row < kRows; ++row) PrefetchToL2(ahead, row * stride + column);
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
      if (Format::kScaled && g % kLanes == 0) {
        UNROLL for (int row = 0; row < kRows; ++row) {
          const BFloat16* from = call.scales + (top + row) * groups + g;
          PrefetchToL2(from, kMatvecRows * groups);
          if (groups - g >= kLanes) {
            Store(scales[row], Load(from));
          } else {
            for (int i = 0; i < groups - g; ++i) scales[row][i] = Widened(from[i]);
          }
        }
      }
      Floats sums[kRows][kCount] = {};
      const auto step = [&](int64_t column, int64_t room) INLINED {
        UNROLL for (int row = 0; row < kRows; ++row) {
          Floats weights[kParts];
          Format::Read(matrix + row * columns + column, room, weights);
          UNROLL for (int i = 0; i < kCount * kParts; ++i) {
            const Floats factors = LoadWithin(vectors + i * columns + column, room);
            sums[row][i / kParts] += weights[i % kParts] * factors;
          }
        }
      };
      ForEachVector<kRows>(g * group, group, matrix + kMatvecRows * columns, columns, step);
      UNROLL for (int row = 0; row < kRows; ++row) {
        const float scale = Format::kScaled ? scales[row][g % kLanes] : 1;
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
    const BFloat16* scales = Format::kScaled ? call.scales + top / call.group * columns : nullptr;
    float* const out = call.out + first * columns;
    float factors[kCount * kParts][kRows];
    UNROLL for (int i = 0; i < kCount * kParts; ++i) {
      const float* from = call.vectors + (first * kParts + i) * call.rows + top;
      UNROLL for (int row = 0; row < kRows; ++row) factors[i][row] = from[row];
    }
    const auto step = [&](int64_t column, int64_t room) INLINED {
      Floats sums[kCount][kParts] = {};
      UNROLL for (int row = 0; row < kRows; ++row) {
        Floats weights[kParts];
        Format::Read(matrix + row * columns + column, room, weights);
        UNROLL for (int i = 0; i < kCount * kParts; ++i) {
          sums[i / kParts][i % kParts] += factors[i][row] * weights[i % kParts];
        }
      }
      if (kParts > 1) PrefetchToL2(scales, columns + column);  // The next group's.
      UNROLL for (int i = 0; i < kCount; ++i) {
        Floats sum = kParts == 1 ? sums[i][0] : sums[i][0] + sums[i][kParts - 1];
        if (Format::kScaled) sum *= LoadWithin(scales + column, room);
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
          if constexpr (kParts > 1) {
            constexpr std::integral_constant<int, 16> kUsual;  // A constant leaves no inner loop.
            if (call.group == kUsual) {
              DotRows<kRows, size>(call, row, first, kUsual);
              continue;
            }
          }
          DotRows<kRows, size>(call, row, first, call.group);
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

const MatvecKernel* FindMatvec(Dtype matrix, Dtype rounded) {
  switch (matrix) {
    case Dtype::kBFloat16: return &Matvec<Halves<BFloat16>>::kKernel;
    case Dtype::kFloat16: return &Matvec<Halves<Float16>>::kKernel;
    case Dtype::kInt8: return &Matvec<EightBits>::kKernel;
    case Dtype::kUint8: return &Matvec<FourBits>::kKernel;
    case Dtype::kFloat32: break;
  }
  if (rounded == Dtype::kFloat16) return &Matvec<RoundedTo<Float16>>::kKernel;
  return &Matvec<RoundedTo<BFloat16>>::kKernel;
}
