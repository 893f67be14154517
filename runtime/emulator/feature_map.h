// Moves tensors between the NPU's strided, tiled layouts and the dense rows that kernels work on.
#pragma once

#include "runtime/emulator/machine.h"

namespace torch_ethosu::emulator {

// A feature map all of whose bytes have been checked against their region.
struct CheckedLayout {
  Shape shape;
  bool bricks = false;
  uint8_t* upper = nullptr;
  uint8_t* lower = nullptr;
  int32_t upper_height = 0;
  int64_t stride_y = 0;
  int64_t stride_x = 0;
  int64_t stride_c = 0;

  uint8_t* row(int32_t y) const {
    return y < upper_height ? upper + y * stride_y : lower + (y - upper_height) * stride_y;
  }
};

// The largest magnitude that a map's values have after the zero point; 0 if int16 cannot hold them.
int64_t magnitude_bound(const FeatureMap& map);

// Reads rows of width x depth values, less the zero point.
class RowReader {
 public:
  // `shape` is the size after upscaling. It may be empty, and then nothing is checked or read.
  bool open(Machine& machine, const FeatureMap& map, const Shape& shape,
            Upscale upscale = Upscale::kNone);

  // The narrow form is for callers that have made sure the values fit.
  void read(int32_t y, int16_t* values) const;
  void read(int32_t y, int64_t* values) const;
  // Reads one value for each pixel: the sum of its channels.
  void read_sums(int32_t y, int64_t* sums) const;

 private:
  // `gather` reads a stored row, as `depth` values for each pixel.
  template <typename Gather, typename T>
  void read_upscaled(Gather gather, int64_t depth, int32_t y, T* values) const;

  CheckedLayout layout_;
  ElementType type_;
  int32_t zero_point_ = 0;
  int32_t width_ = 0;
  Upscale upscale_ = Upscale::kNone;
};

// Takes an operation's dense result to memory or to a chain buffer.
class ResultWriter {
 public:
  ResultWriter(Machine& machine, const Operation& op) : machine_(machine), op_(op) {}

  bool open();
  uint8_t* row(int32_t y) const { return dense_ + y * op_.shape.row_size() * op_.ofm.type.bytes; }
  void commit();

  // Whether pixels lie in memory in their order, each with its channels together. An operation
  // that has read all its inputs may then write them there, and not commit.
  bool has_whole_pixels() const;
  struct Row {
    uint8_t* first;
    int64_t pixel_stride;
  };
  Row row_in_memory(int32_t y) const { return {layout_.row(y), layout_.stride_x}; }

 private:
  Machine& machine_;
  const Operation& op_;
  CheckedLayout layout_;
  uint8_t* dense_ = nullptr;
};

}  // namespace torch_ethosu::emulator
