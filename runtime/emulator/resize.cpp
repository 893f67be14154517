#include <algorithm>

#include "runtime/emulator/arithmetic.h"
#include "runtime/emulator/kernels.h"

namespace torch_ethosu::emulator {
namespace {

// The U85 gives the result 16 fraction bits, and leaves the division to the output shift.
constexpr int64_t kResultUnit = 1 << 16;

// The two input positions on either side of one output position, and their weights.
struct Neighbours {
  int32_t position[2];
  int64_t weight[2];

  Neighbours(const ResizeAxis& axis, int32_t output, bool bilinear) {
    const int64_t sample = axis.offset + int64_t{output} * axis.step;
    const int64_t fraction = (sample % axis.scale + axis.scale) % axis.scale;
    const int64_t before = (sample - fraction) / axis.scale;
    for (int i = 0; i < 2; ++i) {
      position[i] = std::clamp<int64_t>(before + i, 0, axis.input_extent - 1);
    }
    weight[1] = bilinear ? fraction : 2 * fraction >= axis.scale;
    weight[0] = (bilinear ? axis.scale : 1) - weight[1];
  }
};

ETHOSU_VECTORIZED void add_row(const Operation& op, const int64_t* __restrict input,
                               int64_t row_weight, int64_t* __restrict accumulators) {
  const ptrdiff_t depth = op.shape.depth;
  for (int32_t x = 0; x < op.shape.width; ++x, accumulators += depth) {
    const Neighbours columns(op.resize.x, x, op.resize.bilinear);
    const int64_t* left = input + columns.position[0] * depth;
    const int64_t* right = input + columns.position[1] * depth;
    const int64_t left_weight = columns.weight[0] * row_weight;
    const int64_t right_weight = columns.weight[1] * row_weight;
    for (ptrdiff_t c = 0; c < depth; ++c) {
      accumulators[c] += left[c] * left_weight + right[c] * right_weight;
    }
  }
}

}  // namespace

bool ResizeKernel::open() {
  if (op_.ifm.type.bytes > 2) return machine_.fault.not_modelled("a resize of more than 16 bits");
  const Shape input = op_.resize_input();
  if (!reader_.open(machine_, op_.ifm, input) ||
      !machine_.spend(input.row_size() * op_.shape.height)) {
    return false;
  }
  input_row_ = machine_.reserve<int64_t>(machine_.workspace.operands[0], input.row_size());
  return input_row_ != nullptr;
}

bool ResizeKernel::accumulate(int32_t y, int64_t* accumulators) {
  const Neighbours rows(op_.resize.y, y, op_.resize.bilinear);
  for (int i = 0; i < 2; ++i) {
    if (rows.weight[i] == 0) continue;
    reader_.read(rows.position[i], input_row_);
    add_row(op_, input_row_, rows.weight[i] * kResultUnit, accumulators);
  }
  return true;
}

}  // namespace torch_ethosu::emulator
