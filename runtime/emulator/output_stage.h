// What every kernel's accumulators go through: bias, scale, zero point, clamp and table.
#pragma once

#include "runtime/emulator/machine.h"

namespace torch_ethosu::emulator {

// The bits that the widest of these values takes, sign included.
int signed_width(const int64_t* values, size_t count);

// The caller makes sure that the products fit.
void scale_values(int64_t* values, size_t count, const Scale& scale);

// One array per term, so that a loop over channels vectorizes.
struct ChannelTerms {
  int64_t* bias;
  int64_t* multiplier;
  int64_t* shift;
  int64_t* round_positive;
  int64_t* round_negative;

  ScaleTerms operator[](size_t c) const {
    return {multiplier[c], shift[c], round_positive[c], round_negative[c]};
  }
};

class OutputStage {
 public:
  OutputStage(Machine& machine, const Operation& op) : machine_(machine), op_(op) {}

  bool open();

  // Turns a row of accumulators, none wider than `width` bits, into elements of the OFM's type.
  // The accumulators are used up.
  bool process(int64_t* values, int width, uint8_t* elements);

 private:
  bool per_channel() const { return op_.channel_scales.stream_count > 0; }
  bool read_channel_scales();
  bool products_fit(const int64_t* values, int width) const;

  Machine& machine_;
  const Operation& op_;
  ChannelTerms channels_{};
  int bias_width_ = 0;
  int multiplier_width_ = 0;
  const uint8_t* table_ = nullptr;
};

}  // namespace torch_ethosu::emulator
