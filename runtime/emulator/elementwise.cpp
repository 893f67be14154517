#include <algorithm>

#include "runtime/emulator/arithmetic.h"
#include "runtime/emulator/kernels.h"
#include "runtime/emulator/output_stage.h"

namespace torch_ethosu::emulator {
namespace {

using Mode = ElementwiseMode;

bool same_for_all_rows(const Operand& operand) {
  return operand.map.storage == Storage::kScalar || (operand.broadcast & kAlongHeight) != 0;
}

// Spreads a row of `from` over a row of `to` in place, from the right so that nothing is lost.
void broadcast_row(int64_t* values, const Shape& from, const Shape& to) {
  if (from.row_size() == to.row_size()) return;
  for (ptrdiff_t x = to.width - 1; x >= 0; --x) {
    const int64_t* pixel = values + (from.width == 1 ? 0 : x * from.depth);
    if (from.depth == 1) {
      std::fill_n(values + x * to.depth, to.depth, int64_t{*pixel});
    } else if (x > 0) {
      std::copy_n(pixel, to.depth, values + x * to.depth);
    }
  }
}

// Leaves the result in `a`. Operands are at most 33 bits wide, or 49 once scaled, and only
// unscaled ones are multiplied.
ETHOSU_VECTORIZED void combine(const Elementwise& op, int64_t* __restrict a,
                               const int64_t* __restrict b, size_t count) {
  const auto unary = [=](auto function) {
    for (size_t i = 0; i < count; ++i) a[i] = function(a[i]);
  };
  const auto binary = [=](auto function) {
    for (size_t i = 0; i < count; ++i) a[i] = function(a[i], b[i]);
  };
  const int64_t rounds = op.round_shift;
  const int64_t type_mask = (int64_t{1} << (8 * op.a.map.type.bytes)) - 1;
  using V = int64_t;
  switch (op.mode) {
    case Mode::kMul:
      return binary([](uint64_t x, uint64_t y) { return static_cast<V>(x * y); });
    case Mode::kAdd:
      return binary([](V x, V y) { return x + y; });
    case Mode::kSub:
      return binary([](V x, V y) { return x - y; });
    case Mode::kMin:
      return binary([](V x, V y) { return x < y ? x : y; });
    case Mode::kMax:
      return binary([](V x, V y) { return x > y ? x : y; });
    case Mode::kAbs:
      return unary([](V x) { return x < 0 ? -x : x; });
    case Mode::kClz:
      return unary([](V x) { return 32 - bit_width(static_cast<uint32_t>(x)); });
    case Mode::kShr:
      return binary([=](V x, V y) { return (x + (rounds << y >> 1)) >> y; });
    case Mode::kShl:
      return binary([](uint64_t x, V y) { return sign_extend(x << y, 32); });
    case Mode::kLsr:
      return binary([=](V x, V y) { return (x & type_mask) >> y; });
    case Mode::kDiv:
      return binary([](V x, V y) { return x / y; });
    case Mode::kEqual:
      return binary([](V x, V y) { return -V{x == y}; });
    case Mode::kNotEqual:
      return binary([](V x, V y) { return -V{x != y}; });
    case Mode::kGreaterEqual:
      return binary([](V x, V y) { return -V{x >= y}; });
    case Mode::kGreater:
      return binary([](V x, V y) { return -V{x > y}; });
    case Mode::kAnd:
      return binary([](V x, V y) { return x & y; });
    case Mode::kOr:
      return binary([](V x, V y) { return x | y; });
    case Mode::kXor:
      return binary([](V x, V y) { return x ^ y; });
    case Mode::kNot:
      return unary([](V x) { return ~x; });
    case Mode::kAndNot:
      return binary([](V x, V y) { return x & ~y; });
    case Mode::kLeakyRelu:
      return;  // The decoders refuse it.
  }
}

}  // namespace

bool ElementwiseKernel::open(const Operand& operand, Source& source) {
  if (operand.map.type.bytes > 4) return machine_.fault.not_modelled("a 64-bit operand");
  if (operand.map.storage == Storage::kScalar) {
    source.shape = {1, 1, 1};
    return true;
  }
  source.shape = operand.shape(op_.shape);
  return source.reader.open(machine_, operand.map, source.shape);
}

bool ElementwiseKernel::open() {
  const Elementwise& elementwise = op_.elementwise;
  if (!open(elementwise.a, a_)) return false;
  if (is_unary(elementwise.mode)) return true;
  if (!open(elementwise.b, b_)) return false;
  b_row_ = machine_.reserve<int64_t>(machine_.workspace.operands[1], op_.shape.row_size());
  return b_row_ != nullptr;
}

void ElementwiseKernel::read(const Operand& operand, const Source& source, int32_t y,
                             int64_t* values) const {
  if (operand.map.storage == Storage::kScalar) {
    values[0] = int64_t{operand.map.scalar} - operand.map.zero_point;
  } else {
    source.reader.read(same_for_all_rows(operand) ? 0 : y, values);
  }
  scale_values(values, source.shape.row_size(), operand.scale);
  broadcast_row(values, source.shape, op_.shape);
}

// TOSA leaves these cases undefined, so no test can say what the NPU does with them.
bool ElementwiseKernel::check_right_operand() const {
  const Mode mode = op_.elementwise.mode;
  const int64_t* begin = b_row_;
  const int64_t* end = b_row_ + op_.shape.row_size();
  if (mode == Mode::kDiv && std::find(begin, end, 0) != end) {
    return machine_.fault.not_modelled("a division by zero");
  }
  if ((mode == Mode::kShr || mode == Mode::kShl || mode == Mode::kLsr) &&
      std::any_of(begin, end, [](int64_t count) { return count < 0 || count > 31; })) {
    return machine_.fault.not_modelled("a shift by less than 0 or more than 31");
  }
  return true;
}

bool ElementwiseKernel::accumulate(int32_t y, int64_t* accumulators) {
  const Elementwise& elementwise = op_.elementwise;
  read(elementwise.a, a_, y, accumulators);
  if (b_row_ != nullptr && (y == 0 || !same_for_all_rows(elementwise.b))) {
    read(elementwise.b, b_, y, b_row_);
    if (!check_right_operand()) return false;
  }
  combine(elementwise, accumulators, b_row_, op_.shape.row_size());
  return true;
}

}  // namespace torch_ethosu::emulator
