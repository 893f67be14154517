#include "runtime/emulator/arithmetic.h"
#include "runtime/emulator/kernels.h"

namespace torch_ethosu::emulator {
namespace {

bool is_narrow_tensor(const Operand& operand) {
  return operand.map.storage != Storage::kScalar && !(operand.broadcast & kAlongDepth) &&
         operand.scale.is_absent() && magnitude_bound(operand.map) > 0;
}

// One operand, read whole, so that the result may overwrite it.
class Factor {
 public:
  bool read(Machine& machine, const Operand& operand, const Shape& result, Buffer& buffer) {
    shape_ = operand.shape(result);
    RowReader reader;
    if (!reader.open(machine, operand.map, shape_)) return false;
    values_ = machine.reserve<int16_t>(buffer, shape_.size());
    if (values_ == nullptr) return false;
    for (int32_t y = 0; y < shape_.height; ++y) reader.read(y, values_ + y * shape_.row_size());
    return true;
  }

  const int16_t* pixel(ptrdiff_t y, ptrdiff_t x) const {
    return values_ + (y < shape_.height ? y : 0) * shape_.row_size() +
           (x < shape_.width ? x : 0) * shape_.depth;
  }

 private:
  Shape shape_;
  int16_t* values_ = nullptr;
};

ETHOSU_VECTORIZED void multiply_rows(const Factor& a, const Factor& b, Shape shape, int32_t y,
                                     ResultWriter::Row row) {
  const size_t depth = shape.depth;
  for (int32_t x = 0; x < shape.width; ++x) {
    uint8_t* __restrict products = row.first + x * row.pixel_stride;
    const int16_t* left = a.pixel(y, x);
    const int16_t* right = b.pixel(y, x);
    for (size_t c = 0; c < depth; ++c) {
      store(products + c * sizeof(int32_t), int32_t{left[c]} * right[c]);
    }
  }
}

}  // namespace

bool is_widening_multiply(const Operation& op) {
  const Elementwise& elementwise = op.elementwise;
  const Accumulator& accumulator = op.accumulator;
  const Activation& activation = op.activation;
  const bool is_written_at_once = accumulator.start == AccumulatorStart::kReset &&
                                  accumulator.write_output && accumulator.bits >= 32;
  const bool is_unscaled = op.scale.is_absent() && op.channel_scales.stream_count == 0;
  const bool has_activation =
      activation.zero_point != 0 || activation.clamp || activation.table != Table::kNone;
  // A single result also sets the flag that a branch tests.
  return elementwise.mode == ElementwiseMode::kMul && op.shape.size() > 1 &&
         is_narrow_tensor(elementwise.a) && is_narrow_tensor(elementwise.b) &&
         op.ofm.type.bytes == 4 && is_written_at_once && is_unscaled && !has_activation;
}

bool run_widening_multiply(Machine& machine, const Operation& op) {
  ResultWriter result(machine, op);
  Factor a;
  Factor b;
  if (!machine.spend(op.shape.size()) || !result.open() ||
      !a.read(machine, op.elementwise.a, op.shape, machine.workspace.operands[0]) ||
      !b.read(machine, op.elementwise.b, op.shape, machine.workspace.operands[1])) {
    return false;
  }
  machine.kept_shape = {};
  const bool is_direct = result.has_whole_pixels();
  for (int32_t y = 0; y < op.shape.height; ++y) {
    const ResultWriter::Row dense{result.row(y), op.shape.depth * int64_t{sizeof(int32_t)}};
    multiply_rows(a, b, op.shape, y, is_direct ? result.row_in_memory(y) : dense);
  }
  if (!is_direct) result.commit();
  return true;
}

}  // namespace torch_ethosu::emulator
