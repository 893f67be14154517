#include "runtime/emulator/arithmetic.h"
#include "runtime/emulator/kernels.h"

namespace torch_ethosu::emulator {
namespace {

bool is_narrow_tensor(const Operand& operand) {
  return operand.map.storage != Storage::kScalar && !(operand.broadcast & kAlongDepth) &&
         operand.scale.is_absent() && magnitude_bound(operand.map) > 0;
}

// One operand, a row at a time.
class Factor {
 public:
  bool open(Machine& machine, const Operand& operand, const Shape& result, Buffer& buffer) {
    shape_ = operand.shape(result);
    if (!reader_.open(machine, operand.map, shape_)) return false;
    row_ = machine.reserve<int16_t>(buffer, shape_.row_size());
    return row_ != nullptr;
  }

  void read(int32_t y) {
    if (y < shape_.height) reader_.read(y, row_);  // A broadcast row stays.
  }
  const int16_t* pixel(ptrdiff_t x) const {
    return row_ + (x < shape_.width ? x : 0) * shape_.depth;
  }

 private:
  Shape shape_;
  RowReader reader_;
  int16_t* row_ = nullptr;
};

ETHOSU_VECTORIZED void multiply_rows(const Factor& a, const Factor& b, Shape shape,
                                     uint8_t* __restrict products) {
  const size_t depth = shape.depth;
  for (int32_t x = 0; x < shape.width; ++x, products += depth * sizeof(int32_t)) {
    const int16_t* left = a.pixel(x);
    const int16_t* right = b.pixel(x);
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
      !a.open(machine, op.elementwise.a, op.shape, machine.workspace.operands[0]) ||
      !b.open(machine, op.elementwise.b, op.shape, machine.workspace.operands[1])) {
    return false;
  }
  machine.kept_shape = {};
  for (int32_t y = 0; y < op.shape.height; ++y) {
    a.read(y);
    b.read(y);
    multiply_rows(a, b, op.shape, result.row(y));
  }
  result.commit();
  return true;
}

}  // namespace torch_ethosu::emulator
