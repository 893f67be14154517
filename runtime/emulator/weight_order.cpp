#include "runtime/emulator/weight_order.h"

#include <algorithm>

namespace torch_ethosu::emulator {
namespace {

// The walks below report the stream to a visitor as `run(output, y, x, first_input)`, which stands
// for `input_run` weights, and `zeros(count)`. They give up once `stopped()`.

struct SubKernel {
  int32_t top;
  int32_t left;
  int32_t height;
  int32_t width;

  SubKernel(const WeightOrder& order, int32_t top, int32_t left)
      : top(top),
        left(left),
        height(std::min(order.sub_height, order.height - top)),
        width(std::min(order.sub_width, order.width - left)) {}
};

// `first_output` counts the channels of this decoder alone: two cores take alternate ones.
template <typename Visitor>
void walk_u55_taps(const WeightOrder& order, int decoder, const SubKernel& sub,
                   int32_t first_output, int32_t first_input, Visitor& visitor) {
  for (int32_t y = sub.top; y < sub.top + sub.height; ++y) {
    for (int32_t x = sub.left; x < sub.left + sub.width; ++x) {
      for (int32_t input = 0; input < order.input_step; input += order.input_run) {
        for (int32_t output = 0; output < order.output_step; ++output) {
          visitor.run((first_output + output) * order.decoders + decoder, y, x,
                      first_input + input);
        }
      }
    }
  }
  const int32_t taps = sub.height * sub.width;
  visitor.zeros((round_up(taps, order.tap_group) - taps) * order.input_step * order.output_step);
}

template <typename Visitor>
void walk_u55(const WeightOrder& order, int decoder, Visitor& visitor) {
  const auto share = [&](int32_t n) { return (n + order.decoders - 1 - decoder) / order.decoders; };
  const int32_t outputs = share(order.outputs);
  const int32_t output_block = share(order.output_block);
  for (int32_t block = 0; block < outputs; block += output_block) {
    const int32_t block_end = std::min(block + output_block, outputs);
    for (int32_t input_block = 0; input_block < order.inputs; input_block += order.input_block) {
      const int32_t input_end = std::min(input_block + order.input_block, order.inputs);
      for (int32_t top = 0; top < order.height; top += order.sub_height) {
        for (int32_t left = 0; left < order.width; left += order.sub_width) {
          for (int32_t input = input_block; input < input_end; input += order.input_step) {
            for (int32_t output = block; output < block_end; output += order.output_step) {
              walk_u55_taps(order, decoder, SubKernel(order, top, left), output, input, visitor);
              if (visitor.stopped()) return;
            }
          }
        }
      }
    }
  }
}

template <typename Visitor>
void walk_u85_tap(const WeightOrder& order, int decoder, int32_t y, int32_t x, int32_t first_output,
                  int32_t first_input, Visitor& visitor) {
  constexpr int32_t kDeal = 4;  // Output channels are dealt to the decoders this many at a time.
  for (int32_t input = 0; input < order.input_step; input += order.input_run) {
    for (int32_t hand = decoder * kDeal; hand < order.output_step; hand += order.decoders * kDeal) {
      for (int32_t output = hand; output < hand + kDeal; ++output) {
        visitor.run(first_output + output, y, x, first_input + input);
      }
    }
  }
}

// Taps go by stride phase, and within a phase in a snake: odd rows run right to left.
template <typename Visitor>
void walk_u85_taps(const WeightOrder& order, int decoder, const SubKernel& sub,
                   int32_t first_output, int32_t first_input, Visitor& visitor) {
  const int32_t weights_per_tap = order.input_step * order.output_step / order.decoders;
  int32_t in_group = 0;
  for (int32_t phase_y = 0; phase_y < order.stride_y; ++phase_y) {
    const int32_t rows = (sub.height - phase_y + order.stride_y - 1) / order.stride_y;
    for (int32_t phase_x = 0; phase_x < order.stride_x; ++phase_x) {
      const int32_t columns = (sub.width - phase_x + order.stride_x - 1) / order.stride_x;
      for (int32_t row = 0; row < rows; ++row) {
        for (int32_t step = 0; step < columns; ++step) {
          const int32_t column = row % 2 == 0 ? step : columns - 1 - step;
          walk_u85_tap(order, decoder, sub.top + phase_y + row * order.stride_y,
                       sub.left + phase_x + column * order.stride_x, first_output, first_input,
                       visitor);
          if (++in_group == order.tap_group) {
            visitor.zeros(order.tap_filler * weights_per_tap);
            in_group = 0;
          }
        }
      }
    }
  }
  if (in_group > 0)
    visitor.zeros((order.tap_group - in_group + order.tap_filler) * weights_per_tap);
}

template <typename Visitor>
void walk_u85(const WeightOrder& order, int decoder, Visitor& visitor) {
  const int32_t input_blocks = (order.inputs + order.input_block - 1) / order.input_block;
  bool ascending = true;  // The input blocks snake too, so that the last one loaded is used again.
  for (int32_t block = 0; block < order.outputs; block += order.output_block) {
    const int32_t block_end = std::min(block + order.output_block, order.outputs);
    for (int32_t step = 0; step < input_blocks; ++step) {
      const int32_t input_block = (ascending ? step : input_blocks - 1 - step) * order.input_block;
      const int32_t input_end = std::min(input_block + order.input_block, order.inputs);
      for (int32_t left = 0; left < order.width; left += order.sub_width) {
        for (int32_t top = 0; top < order.height; top += order.sub_height) {
          for (int32_t input = input_block; input < input_end; input += order.input_step) {
            for (int32_t output = block; output < block_end; output += order.output_step) {
              walk_u85_taps(order, decoder, SubKernel(order, top, left), output, input, visitor);
              if (visitor.stopped()) return;
            }
          }
        }
      }
    }
    ascending = !ascending;
  }
}

template <typename Visitor>
void walk(const WeightOrder& order, int decoder, Visitor& visitor) {
  if (order.family == WeightOrder::Family::kU55) {
    walk_u55(order, decoder, visitor);
  } else {
    walk_u85(order, decoder, visitor);
  }
}

struct Counter {
  int32_t input_run;
  uint64_t limit;
  uint64_t count = 0;

  void run(int32_t, int32_t, int32_t, int32_t) { count += input_run; }
  void zeros(int32_t n) { count += n; }
  bool stopped() const { return count > limit; }
};

struct Placer {
  const WeightOrder& order;
  int64_t columns;
  const int16_t* next;
  int16_t* matrix;
  int16_t stray = 0;  // The OR of all that should have been zero.

  void run(int32_t output, int32_t y, int32_t x, int32_t first_input) {
    const int32_t real = output < order.outputs
                             ? std::clamp<int32_t>(order.inputs - first_input, 0, order.input_run)
                             : 0;
    const int64_t tap = int64_t{y} * order.width + x;
    const int64_t place = order.traversal == Traversal::kDepthwise
                              ? tap * columns + output
                              : output * columns + tap * order.inputs + first_input;
    for (int32_t i = 0; i < real; ++i) matrix[place + i] = *next++;
    zeros(order.input_run - real);
  }
  void zeros(int32_t n) {
    for (int32_t i = 0; i < n; ++i) stray |= *next++;
  }
  bool stopped() const { return stray != 0; }
};

}  // namespace

uint64_t count_weights(const WeightOrder& order, int decoder, uint64_t limit) {
  Counter counter{order.input_run, limit};
  walk(order, decoder, counter);
  return counter.count;
}

bool place_weights(const WeightOrder& order, int decoder, const int16_t* weights, int16_t* matrix) {
  Placer placer{order, WeightMatrix::of(order).columns, weights, matrix};
  walk(order, decoder, placer);
  return !placer.stopped();
}

}  // namespace torch_ethosu::emulator
