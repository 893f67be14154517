// Fixed-point scaling: (value * multiplier + rounding) >> shift.
#pragma once

#include <cstdint>

namespace torch_ethosu::emulator {

enum class Rounding : uint8_t {
  kDouble,        // TOSA's DOUBLE_ROUND.
  kNatural,       // TOSA's SINGLE_ROUND: halves go up.
  kAwayFromZero,  // To nearest, with halves going away from zero.
  kFloor,
};

// A scale with its rounding worked out, in a form that loops vectorize over.
struct ScaleTerms {
  int64_t multiplier;
  int64_t shift;
  int64_t round_positive;
  int64_t round_negative;

  // The caller makes sure that the product fits.
  int64_t apply(int64_t value) const {
    return (value * multiplier + (value < 0 ? round_negative : round_positive)) >> shift;
  }
};

struct Scale {
  uint32_t multiplier = 1;
  int shift = 0;  // Up to 63.
  Rounding rounding = Rounding::kNatural;
  // Double rounding acts as if the value had first been shifted left by this much, up to 30.
  int pre_shift = 0;

  bool is_identity() const { return shift < 32 && multiplier == uint32_t{1} << shift; }
  // Unlike an identity that rounds twice, this never moves a value.
  bool is_absent() const { return multiplier == 1 && shift == 0; }

  ScaleTerms terms() const {
    const int64_t half = shift == 0 || rounding == Rounding::kFloor ? 0 : int64_t{1} << (shift - 1);
    const bool rounds_twice = rounding == Rounding::kDouble && shift + pre_shift > 31;
    const int64_t nudge = rounds_twice ? int64_t{1} << (30 - pre_shift) : 0;
    const int64_t tie_break = rounding == Rounding::kAwayFromZero && shift > 0;
    return {multiplier, shift, half + nudge, half - nudge - tie_break};
  }
};

}  // namespace torch_ethosu::emulator
