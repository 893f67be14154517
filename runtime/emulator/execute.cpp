// Drives one operation row by row: start the accumulators, run the kernel, write the output.
#include <algorithm>

#include "runtime/emulator/arithmetic.h"
#include "runtime/emulator/kernels.h"
#include "runtime/emulator/output_stage.h"

namespace torch_ethosu::emulator {
namespace {

// Where a row of accumulators comes from and, on the U85, where it waits for the next operation.
class Accumulators {
 public:
  Accumulators(Machine& machine, const Operation& op)
      : machine_(machine), op_(op), size_(op.shape.row_size()) {}

  bool open() {
    const AccumulatorStart start = op_.accumulator.start;
    if (start == AccumulatorStart::kKeep && !(machine_.kept_shape == op_.shape)) {
      return machine_.fault.raise(Error::kInvalidOperand,
                                  "the operation before kept no accumulators of this shape");
    }
    if (start == AccumulatorStart::kIfm2 && !initial_.open(machine_, op_.ifm2, op_.shape)) {
      return false;
    }
    machine_.kept_shape = {};
    if (start == AccumulatorStart::kKeep || !op_.accumulator.write_output) {
      kept_ = machine_.reserve<int64_t>(machine_.workspace.kept, op_.shape.size());
      if (kept_ == nullptr) return false;
      machine_.kept_shape = op_.shape;
    }
    row_ = machine_.reserve<int64_t>(machine_.workspace.row, op_.shape.row_size());
    return row_ != nullptr;
  }

  int64_t* start_row(int32_t y) {
    switch (op_.accumulator.start) {
      case AccumulatorStart::kReset:
        std::fill_n(row_, size_, identity());
        break;
      case AccumulatorStart::kKeep:
        std::copy_n(kept_ + y * size_, size_, row_);
        break;
      case AccumulatorStart::kIfm2:
        initial_.read(y, row_);
        wrap();
        break;
    }
    return row_;
  }

  // Returns a bound on the bits that the row's values take, or zero after a fault.
  int finish_row(int32_t y) {
    const int width = signed_width(row_, size_);
    if (width > op_.accumulator.bits) {
      if (!op_.wraps) return machine_.fault.not_modelled("an accumulator overflows");
      wrap();
    }
    if (kept_ != nullptr) std::copy_n(row_, size_, kept_ + y * size_);
    return width;
  }

 private:
  // It fits the accumulator, so that a window of padding alone leaves a kept maximum as it is.
  int64_t identity() const {
    const int64_t largest = INT64_MAX >> (64 - op_.accumulator.bits);
    if (op_.kernel != Kernel::kPool) return 0;
    return op_.pool == PoolMode::kMax ? -largest - 1 : op_.pool == PoolMode::kMin ? largest : 0;
  }

  void wrap() {
    for (size_t i = 0; i < size_; ++i) row_[i] = sign_extend(row_[i], op_.accumulator.bits);
  }

  Machine& machine_;
  const Operation& op_;
  size_t size_;
  RowReader initial_;
  int64_t* row_ = nullptr;
  int64_t* kept_ = nullptr;
};

struct NoKernel {
  NoKernel(Machine&, const Operation&) {}
  bool open() { return true; }
  bool accumulate(int32_t, int64_t*) { return true; }
};

template <typename KernelType>
bool run(Machine& machine, const Operation& op) {
  const bool writes = op.accumulator.write_output;
  ResultWriter result(machine, op);
  OutputStage output(machine, op);
  Accumulators accumulators(machine, op);
  KernelType kernel(machine, op);
  if (!machine.spend(op.shape.size()) || (writes && !result.open())) return false;
  if (!accumulators.open() || !kernel.open()) return false;
  if (writes && !output.open()) return false;

  for (int32_t y = 0; y < op.shape.height; ++y) {
    int64_t* row = accumulators.start_row(y);
    if (!kernel.accumulate(y, row)) return false;
    const int width = accumulators.finish_row(y);
    if (width == 0 || (writes && !output.process(row, width, result.row(y)))) return false;
  }
  if (!writes) return true;
  if (op.shape.size() == 1) machine.result_flag = *result.row(0) & 1;
  result.commit();
  return true;
}

bool dispatch(Machine& machine, const Operation& op) {
  switch (op.kernel) {
    case Kernel::kConvolution:
    case Kernel::kDepthwise:
    case Kernel::kMatmul:
      return run<ProductKernel>(machine, op);
    case Kernel::kPool:
      return run<PoolKernel>(machine, op);
    case Kernel::kElementwise:
      if (is_widening_multiply(op)) return run_widening_multiply(machine, op);
      return run<ElementwiseKernel>(machine, op);
    case Kernel::kResize:
      return run<ResizeKernel>(machine, op);
    case Kernel::kNone:
      break;
  }
  return run<NoKernel>(machine, op);
}

}  // namespace

bool execute(Machine& machine, const Operation& op) {
  if (dispatch(machine, op)) return true;
  // An operation takes all its memory before it changes anything, so it can start again.
  WeightCache& cache = machine.workspace.weights;
  if (machine.fault.status().error != Error::kOutOfMemory || cache.empty()) return false;
  cache.clear();
  machine.fault.withdraw();
  return dispatch(machine, op);
}

}  // namespace torch_ethosu::emulator
