// Bfloat16 conversions. Each instruction set includes them after it defines `Floats` and `Bits`.

inline float Widened(BFloat16 value) {
  const uint32_t bits = static_cast<uint32_t>(value) << 16;
  float wide;
  std::memcpy(&wide, &bits, sizeof(wide));
  return wide;
}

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

struct Pair {
  Floats first, second;
};

// Splits into even and odd elements, which needs no shuffle. That order suits a kernel whose
// arrays are all bfloat16.
inline Pair LoadInterleaved(const BFloat16* from) {
  Bits bits;
  std::memcpy(&bits, from, sizeof(bits));
  return {(Floats)(bits << 16), (Floats)(bits & 0xffff0000)};
}

// A NaN computed from bfloat16 inputs has no payload in its low half, so rounding keeps it.
inline void StoreInterleaved(BFloat16* to, Pair pair) {
  const Bits bits = RoundToBFloat16(pair.first) >> 16 | (RoundToBFloat16(pair.second) & 0xffff0000);
  std::memcpy(to, &bits, sizeof(bits));
}
