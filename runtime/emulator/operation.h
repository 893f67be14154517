// What one command asks for, in terms that the U55, U65 and U85 share. The decoders fill these
// from the registers; the kernels read nothing else and do not know which NPU they serve.
#pragma once

#include <cstdint>

#include "runtime/emulator/scale.h"
#include "runtime/emulator/weight_order.h"

namespace torch_ethosu::emulator {

constexpr int32_t kBrickDepth = 16;
constexpr int32_t kTableMemoryBytes = 2048;
constexpr int32_t kTableSlotBytes = 256;

struct Shape {
  int32_t height = 0;
  int32_t width = 0;
  int32_t depth = 0;

  int64_t row_size() const { return int64_t{width} * depth; }
  int64_t size() const { return row_size() * height; }
  bool operator==(const Shape& other) const {
    return height == other.height && width == other.width && depth == other.depth;
  }
};

struct ElementType {
  int bytes = 1;
  bool is_signed = true;

  // For types of up to four bytes.
  int64_t min() const { return is_signed ? -(int64_t{1} << (8 * bytes - 1)) : 0; }
  int64_t max() const { return (int64_t{1} << (8 * bytes - is_signed)) - 1; }
};

enum class Storage : uint8_t { kMemory, kChained, kScalar };

struct FeatureMap {
  const char* name = "";
  ElementType type;
  int32_t zero_point = 0;
  Storage storage = Storage::kMemory;
  int region = 0;  // Or the chain buffer.
  int32_t scalar = 0;

  bool bricks = false;  // NHCWB16 rather than NHWC.
  int64_t stride_y = 0;
  int64_t stride_x = 0;
  int64_t stride_c = 0;
  // Rows from `upper_height` on start again at `lower_base`: that is how rolling buffers wrap.
  int64_t upper_base = 0;
  int64_t lower_base = 0;
  int32_t upper_height = 0;
  int32_t tile_width = 0;
};

enum class Upscale : uint8_t { kNone = 0, kNearest = 1, kZeros = 2 };

inline Shape before_upscaling(const Shape& shape, Upscale upscale) {
  if (upscale == Upscale::kNone) return shape;
  return {(shape.height + 1) / 2, (shape.width + 1) / 2, shape.depth};
}

// The sliding window along one axis.
struct WindowAxis {
  int32_t taps = 1;
  int32_t dilation = 1;
  int32_t stride = 1;
  int32_t pad_before = 0;
  int32_t pad_after = 0;

  int32_t padded_extent(int32_t outputs) const {
    return (outputs - 1) * stride + (taps - 1) * dilation + 1;
  }
  // No register holds the input's size. It is zero for a window that sees only padding.
  int32_t input_extent(int32_t outputs) const {
    const int32_t extent = padded_extent(outputs) - pad_before - pad_after;
    return extent > 0 ? extent : 0;
  }
};

struct Window {
  WindowAxis y;
  WindowAxis x;
  Upscale upscale = Upscale::kNone;

  bool padded() const { return y.pad_before || y.pad_after || x.pad_before || x.pad_after; }
};

struct ByteRange {
  int region = 0;
  int64_t offset = 0;
  int64_t length = 0;
};

// A U65-512 or a large U85 splits the weights of one operation over several streams.
constexpr int kMaxWeightStreams = 4;

struct Weights {
  WeightOrder order;
  ByteRange streams[kMaxWeightStreams];
};

enum class PoolMode : uint8_t { kMax, kMin, kSum, kAverage, kSumDepth, kArgmaxX, kArgmaxY };

// Numbered as the command's parameter.
enum class ElementwiseMode : uint8_t {
  kMul = 0,
  kAdd = 1,
  kSub = 2,
  kMin = 3,
  kMax = 4,
  kLeakyRelu = 5,
  kAbs = 6,
  kClz = 7,
  kShr = 8,
  kShl = 9,
  kLsr = 10,  // U85, as are the rest
  kDiv = 11,
  kEqual = 16,
  kNotEqual = 17,
  kGreaterEqual = 18,
  kGreater = 19,
  kAnd = 33,
  kOr = 34,
  kXor = 35,
  kNot = 36,
  kAndNot = 42,
};

constexpr bool is_unary(ElementwiseMode mode) {
  return mode == ElementwiseMode::kAbs || mode == ElementwiseMode::kClz ||
         mode == ElementwiseMode::kNot;
}

constexpr uint32_t kAlongHeight = 1;
constexpr uint32_t kAlongWidth = 2;
constexpr uint32_t kAlongDepth = 4;

struct Operand {
  FeatureMap map;
  uint32_t broadcast = 0;  // Bits 0, 1 and 2 repeat it along height, width and depth.
  Scale scale;

  Shape shape(const Shape& result) const {
    return {broadcast & kAlongHeight ? 1 : result.height,
            broadcast & kAlongWidth ? 1 : result.width, broadcast & kAlongDepth ? 1 : result.depth};
  }
};

struct Elementwise {
  ElementwiseMode mode = ElementwiseMode::kAdd;
  Operand a;
  Operand b;
  bool round_shift = false;  // Whether SHR rounds to nearest rather than down.
};

// Output i samples the input at (offset + i * step) / scale.
struct ResizeAxis {
  int32_t input_extent = 1;
  int32_t scale = 1;
  int32_t step = 1;
  int32_t offset = 0;
};

struct Resize {
  bool bilinear = false;
  ResizeAxis y;
  ResizeAxis x;
};

enum class AccumulatorStart : uint8_t { kReset = 0, kKeep = 1, kIfm2 = 2 };

struct Accumulator {
  int bits = 64;
  AccumulatorStart start = AccumulatorStart::kReset;
  bool write_output = true;
};

// How the bias, multiplier and shift of one channel share a ten-byte record.
struct ScaleRecordFormat {
  int bias_bytes = 0;
  int multiplier_bytes = 0;
  uint32_t multiplier_mask = 0;
};

struct ChannelScales {
  int stream_count = 0;  // Channels are dealt to the streams in turn. Zero: one scale for all.
  ByteRange streams[2];
  ScaleRecordFormat format;
};

enum class Table : uint8_t {
  kNone,
  kDirect,        // 256 entries of the OFM's type.
  kInterpolated,  // 512 pairs of base and slope, for 16-bit values.
};

struct Activation {
  int32_t zero_point = 0;
  bool clamp = false;
  int32_t min = 0;
  int32_t max = 0;
  Table table = Table::kNone;
  int32_t table_offset = 0;  // In bytes, from the start of the table memory.
  bool signed_index = true;
};

// The order in which the result's height (0), width (1) and depth (2) are stored.
struct Arrangement {
  uint8_t axes[3] = {0, 1, 2};
  int reversed_axis = -1;
};

enum class Kernel : uint8_t {
  kConvolution,
  kDepthwise,
  kMatmul,
  kPool,
  kNone,  // The accumulators go straight to the output stage.
  kElementwise,
  kResize,
};

struct Operation {
  Kernel kernel = Kernel::kNone;
  Shape shape;  // Of the result, before it is arranged.

  FeatureMap ifm;
  FeatureMap ifm2;  // The right side of a matmul, or the start of the accumulators.
  int32_t ifm_depth = 0;
  Window window;
  Weights weights;
  PoolMode pool = PoolMode::kMax;
  Elementwise elementwise;
  Resize resize;

  Accumulator accumulator;
  // The U85 wraps accumulators and scaled values. What the U55 does is not known: it is refused.
  bool wraps = false;
  Scale scale;  // With channel scales, only its rounding applies.
  ChannelScales channel_scales;
  Activation activation;
  Arrangement arrangement;
  FeatureMap ofm;

  // The IFM of a kernel with a window, after any upscaling and without padding.
  Shape window_input() const {
    return {window.y.input_extent(shape.height), window.x.input_extent(shape.width), ifm_depth};
  }
  Shape resize_input() const { return {resize.y.input_extent, resize.x.input_extent, shape.depth}; }
  // Pixel n of a matmul's IFM2 holds the weights of output channel n.
  Shape matmul_input() const { return {1, shape.depth, ifm_depth}; }
  // The OFM, once it is arranged.
  Shape stored_shape() const {
    const int32_t sizes[] = {shape.height, shape.width, shape.depth};
    return {sizes[arrangement.axes[0]], sizes[arrangement.axes[1]], sizes[arrangement.axes[2]]};
  }
  int32_t table_bytes() const {
    if (activation.table == Table::kNone) return 0;
    return activation.table == Table::kDirect ? 256 * ofm.type.bytes : kTableMemoryBytes;
  }
};

struct DmaSide {
  bool table_memory = false;
  int region = 0;
  int64_t offset = 0;
  int64_t inner_stride = 0;
  int64_t outer_stride = 0;
  bool indexed = false;  // Indices from memory replace the inner counter.
};

// Copies `length` bytes, `inner_count` times, and all that `outer_count` times.
struct Dma {
  DmaSide source;
  DmaSide destination;
  int64_t length = 0;
  int32_t inner_count = 1;
  int32_t outer_count = 1;
  int index_region = 0;
  int64_t index_offset = 0;
  int64_t index_skip = 0;  // Added to the index offset after each outer step.
  uint32_t index_max = 0;
};

}  // namespace torch_ethosu::emulator
