// The order in which a weight stream lists a kernel, and the layout that our kernels want.
#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime/emulator/arithmetic.h"

namespace torch_ethosu::emulator {

enum class Traversal : int32_t { kDepthFirst, kPartKernel, kDepthwise };

// Everything but the stream's bytes that decides its weights. It is compared as bytes in the cache,
// so all members have one size.
struct WeightOrder {
  enum class Family : int32_t { kU55, kU85 };
  enum class Codec : int32_t { kStandard, kFast };

  Family family = Family::kU55;
  Codec codec = Codec::kStandard;
  Traversal traversal = Traversal::kDepthFirst;
  int32_t decoders = 1;  // Each takes its share of the output channels.

  int32_t outputs = 0;
  int32_t inputs = 0;  // One for depthwise.
  int32_t height = 0;
  int32_t width = 0;
  int32_t sub_height = 0;  // Large kernels are listed as sub-kernels of this size.
  int32_t sub_width = 0;
  int32_t stride_y = 1;  // The U85 lists taps by stride phase.
  int32_t stride_x = 1;

  int32_t output_block = 0;
  int32_t output_step = 0;
  int32_t input_block = 0;
  int32_t input_step = 0;
  int32_t input_run = 0;   // Input channels that are adjacent in the stream.
  int32_t tap_group = 0;   // Zero taps fill each sub-kernel to a multiple of this.
  int32_t tap_filler = 0;  // More zero taps after every group.

  // The fast codec has one stream, in which the decoders take turns.
  int stream_count() const { return codec == Codec::kFast ? 1 : decoders; }
  int32_t fast_turn() const { return output_step * input_step * tap_group / decoders; }
};

// Decoded weights are a matrix of int16, padded with zeros so that kernels need no edge cases.
// Convolution: a row per output channel, by tap then input channel. Depthwise: a row per tap.
struct WeightMatrix {
  static constexpr int kRowMultiple = 4;
  static constexpr int kColumnMultiple = 16;

  int64_t rows;
  int64_t columns;

  static WeightMatrix padded(int64_t rows, int64_t columns) {
    return {round_up(rows, kRowMultiple), round_up(columns, kColumnMultiple)};
  }
  static WeightMatrix of(const WeightOrder& order) {
    const int64_t taps = int64_t{order.height} * order.width;
    return order.traversal == Traversal::kDepthwise ? padded(taps, order.outputs)
                                                    : padded(order.outputs, taps * order.inputs);
  }
  uint64_t size() const { return saturating_product({rows, columns}); }
};

// How many weights, padding included, one decoder must deliver. Stops counting above `limit`.
uint64_t count_weights(const WeightOrder& order, int decoder, uint64_t limit);

// Moves one decoder's `count_weights` weights to their places in a zeroed WeightMatrix.
// Returns false if any that should be padding is not zero.
bool place_weights(const WeightOrder& order, int decoder, const int16_t* weights, int16_t* matrix);

}  // namespace torch_ethosu::emulator
