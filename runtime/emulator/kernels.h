// The kernels. Each checks and loads what it needs in `open`, and then works one output row at a
// time: `accumulate` combines row y of its result with the width x depth accumulators it is given.
// Both return false after raising a fault.
#pragma once

#include "runtime/emulator/feature_map.h"
#include "runtime/emulator/machine.h"

namespace torch_ethosu::emulator {

// Convolution, depthwise convolution and matmul: sums of products of 16-bit values.
class ProductKernel {
 public:
  ProductKernel(Machine& machine, const Operation& op) : machine_(machine), op_(op) {}
  bool open();
  bool accumulate(int32_t y, int64_t* accumulators);

 private:
  bool load_input();
  bool load_right_operand();
  void accumulate_convolution(const int16_t* input, int64_t* accumulators);

  Machine& machine_;
  const Operation& op_;
  Shape padded_;  // Of `input_`, which has its padding written out.
  const int16_t* input_ = nullptr;
  const int16_t* weights_ = nullptr;
  WeightMatrix matrix_{};
  int64_t safe_terms_ = 0;  // How many products a 32-bit sum can take without overflow.
  int16_t* patches_ = nullptr;
  int64_t* tap_offsets_ = nullptr;
};

class PoolKernel {
 public:
  PoolKernel(Machine& machine, const Operation& op) : machine_(machine), op_(op) {}
  bool open();
  bool accumulate(int32_t y, int64_t* accumulators);

 private:
  Machine& machine_;
  const Operation& op_;
  Shape input_shape_;
  RowReader reader_;
  int64_t* input_row_ = nullptr;
  int64_t* best_ = nullptr;  // The maxima behind the indices of an argmax.
};

class ElementwiseKernel {
 public:
  ElementwiseKernel(Machine& machine, const Operation& op) : machine_(machine), op_(op) {}
  bool open();
  bool accumulate(int32_t y, int64_t* accumulators);

 private:
  struct Source {
    Shape shape;
    RowReader reader;
  };

  bool open(const Operand& operand, Source& source);
  void read(const Operand& operand, const Source& source, int32_t y, int64_t* values) const;
  bool check_right_operand() const;

  Machine& machine_;
  const Operation& op_;
  Source a_;
  Source b_;
  int64_t* b_row_ = nullptr;
};

class ResizeKernel {
 public:
  ResizeKernel(Machine& machine, const Operation& op) : machine_(machine), op_(op) {}
  bool open();
  bool accumulate(int32_t y, int64_t* accumulators);

 private:
  Machine& machine_;
  const Operation& op_;
  RowReader reader_;
  int64_t* input_row_ = nullptr;
};

// A multiply of 8- or 16-bit tensors to 32 bits, which the output stage would leave as it is. Half
// of a U55's matmul is one, and it is several times quicker without 64-bit accumulators.
bool is_widening_multiply(const Operation& op);
bool run_widening_multiply(Machine& machine, const Operation& op);

// The operation's WeightMatrix, from the cache or freshly decoded. Null after a fault.
const int16_t* load_weights(Machine& machine, const Weights& weights);

bool execute(Machine& machine, const Operation& op);
bool execute(Machine& machine, const Dma& dma);

}  // namespace torch_ethosu::emulator
