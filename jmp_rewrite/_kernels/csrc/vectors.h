// What the kernels share. Each instruction set includes this file in its own namespace, after it
// defines `Floats`, `Bits` and `Ints`, and what it does with instructions of its own. Of those,
// `LoadHalves` and `StoreHalves` move the low 16 bits of each lane.

constexpr int64_t kLanes = sizeof(Floats) / sizeof(float);

#define INLINED __attribute__((always_inline))
#define ALWAYS_INLINE inline INLINED
#define UNROLL _Pragma("GCC unroll 16")

// Unlike `memcpy`, it always moves a whole register.
typedef Floats InMemory __attribute__((aligned(1), may_alias));
ALWAYS_INLINE Bits LoadBits(const void* from) { return (Bits)*(const InMemory*)from; }

// Rounds to nearest even, into the high half of each lane.
inline Bits RoundToBFloat16(Floats values) {
  const Bits bits = (Bits)values;
  return bits + 0x7fff + ((bits >> 16) & 1);
}

// Into the low half of each lane. Rounding could carry a NaN's payload into its exponent and
// sign, so NaN becomes all ones.
inline Bits ToBFloat16(Floats values) {
  return (RoundToBFloat16(values) | (Bits)(values != values)) >> 16;
}

inline Floats Load(const float* from) { return *(const InMemory*)from; }
inline Floats Load(const BFloat16* from) { return (Floats)(LoadHalves(from) << 16); }
inline void Store(float* to, Floats values) { *(InMemory*)to = values; }
inline void Store(BFloat16* to, Floats values) { StoreHalves(to, ToBFloat16(values)); }

// With less than a vector of `room`, these two go through a padded copy.
template <typename T>
ALWAYS_INLINE auto LoadWithin(const T* from, int64_t room) {
  if (__builtin_expect(room >= kLanes, true)) return Load(from);
  T padded[kLanes] = {};
  std::memcpy(padded, from, room * sizeof(T));
  return Load(padded);
}

template <typename T>
ALWAYS_INLINE void StoreWithin(T* to, int64_t room, Floats values) {
  if (__builtin_expect(room >= kLanes, true)) return Store(to, values);
  T padded[kLanes];
  Store(padded, values);
  std::memcpy(to, padded, room * sizeof(T));
}

enum Cache { kL2 = 2, kL1 = 3 };  // As `__builtin_prefetch` numbers them.

// The element may lie beyond the array.
template <Cache kCache, typename T>
ALWAYS_INLINE void Prefetch(const T* array, int64_t index) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(array) + index * sizeof(T);
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kCache);
}
