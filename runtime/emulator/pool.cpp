#include <algorithm>

#include "runtime/emulator/arithmetic.h"
#include "runtime/emulator/kernels.h"

namespace torch_ethosu::emulator {
namespace {

// The input positions under one window, padding left out.
struct Span {
  int32_t origin;  // Where the window starts, which may be in the padding.
  int32_t begin;
  int32_t end;

  Span(const WindowAxis& axis, int32_t output, int32_t extent)
      : origin(output * axis.stride - axis.pad_before),
        begin(std::max<int32_t>(origin, 0)),
        end(std::max(begin, std::min(origin + axis.taps, extent))) {}

  int32_t size() const { return end - begin; }
};

// Calls `combine(output index, value, tap)` for one input row under each window of a row.
template <typename Combine>
void for_each_tap(const Operation& op, const Shape& input_shape, const int64_t* input,
                  Combine combine) {
  const size_t depth = input_shape.depth;
  const int32_t width = op.shape.width;
  const WindowAxis& axis = op.window.x;
  if (axis.taps == 1 && axis.stride == 1 && axis.pad_before == 0 && input_shape.width == width) {
    for (size_t i = 0; i < width * depth; ++i) combine(i, input[i], 0);  // One long loop.
    return;
  }
  for (int32_t x = 0; x < width; ++x) {
    const Span span(axis, x, input_shape.width);
    for (int32_t column = span.begin; column < span.end; ++column) {
      const int64_t* values = input + column * depth;
      for (size_t c = 0; c < depth; ++c) combine(x * depth + c, values[c], column - span.origin);
    }
  }
}

ETHOSU_VECTORIZED void pool_row(const Operation& op, const Shape& input_shape,
                                const int64_t* __restrict input, int32_t tap_y,
                                int64_t* __restrict best, int64_t* __restrict results) {
  const auto run = [&](auto combine) { for_each_tap(op, input_shape, input, combine); };
  switch (op.pool) {
    case PoolMode::kMax:
      return run(
          [=](size_t i, int64_t value, int32_t) { results[i] = std::max(results[i], value); });
    case PoolMode::kMin:
      return run(
          [=](size_t i, int64_t value, int32_t) { results[i] = std::min(results[i], value); });
    case PoolMode::kSum:
    case PoolMode::kSumDepth:  // Its input is summed as it is read.
    case PoolMode::kAverage:
      return run([=](size_t i, int64_t value, int32_t) { results[i] += value; });
    case PoolMode::kArgmaxX:
    case PoolMode::kArgmaxY:
      return run(
          [=, along_x = op.pool == PoolMode::kArgmaxX](size_t i, int64_t value, int32_t tap_x) {
            if (value <= best[i]) return;
            best[i] = value;
            results[i] = along_x ? tap_x : tap_y;
          });
  }
}

// Division by a count, as TOSA's reciprocal_scale does it: halves go away from zero.
Scale reciprocal(int64_t count) {
  const int magnitude = bit_width(count - 1);
  return {static_cast<uint32_t>((((int64_t{1} << 30) + 1) << magnitude) / count), 30 + magnitude};
}

}  // namespace

bool PoolKernel::open() {
  const Window& window = op_.window;
  const int64_t taps = int64_t{window.y.taps} * window.x.taps;
  if (window.y.dilation != 1 || window.x.dilation != 1) {
    return machine_.fault.not_modelled("a dilated pool");
  }
  if (op_.ifm.type.bytes > 4) return machine_.fault.not_modelled("a pool of 64-bit values");
  if (op_.pool == PoolMode::kAverage && (taps > 64 || op_.ifm.type.bytes > 2)) {
    return machine_.fault.not_modelled("a dividing average over more than 64 taps or 16 bits");
  }
  if (op_.pool == PoolMode::kSumDepth && (op_.shape.depth != 1 || taps != 1)) {
    return machine_.fault.not_modelled("a sum over depth with a window, or with several outputs");
  }
  if (taps > (1 << 24)) return machine_.fault.not_modelled("a pool of more than 2^24 taps");

  input_shape_ = op_.window_input();
  if (!reader_.open(machine_, op_.ifm, input_shape_, window.upscale) ||
      !machine_.spend(
          saturating_product({op_.shape.height, op_.shape.width, op_.ifm_depth, taps}))) {
    return false;
  }
  if (op_.pool == PoolMode::kSumDepth) input_shape_.depth = 1;
  Workspace& workspace = machine_.workspace;
  input_row_ = machine_.reserve<int64_t>(workspace.operands[0], input_shape_.row_size());
  if (input_row_ == nullptr) return false;
  if (op_.pool != PoolMode::kArgmaxX && op_.pool != PoolMode::kArgmaxY) return true;
  best_ = machine_.reserve<int64_t>(workspace.operands[1], op_.shape.row_size());
  return best_ != nullptr;
}

bool PoolKernel::accumulate(int32_t y, int64_t* accumulators) {
  if (best_ != nullptr) std::fill_n(best_, op_.shape.row_size(), INT64_MIN);
  const Span rows(op_.window.y, y, input_shape_.height);
  for (int32_t row = rows.begin; row < rows.end; ++row) {
    if (op_.pool == PoolMode::kSumDepth) {
      reader_.read_sums(row, input_row_);
    } else {
      reader_.read(row, input_row_);
    }
    pool_row(op_, input_shape_, input_row_, row - rows.origin, best_, accumulators);
  }
  if (op_.pool != PoolMode::kAverage) return true;

  for (int32_t x = 0; x < op_.shape.width; ++x) {
    const int32_t count = rows.size() * Span(op_.window.x, x, input_shape_.width).size();
    if (count == 0) return machine_.fault.not_modelled("an average over padding alone");
    const ScaleTerms divide = reciprocal(count).terms();
    int64_t* sums = accumulators + ptrdiff_t{x} * op_.shape.depth;
    for (int32_t c = 0; c < op_.shape.depth; ++c) sums[c] = divide.apply(sums[c]);
  }
  return true;
}

}  // namespace torch_ethosu::emulator
