#include "runtime/emulator/footprint.h"

#include <algorithm>

namespace torch_ethosu::emulator {
namespace {

// Beyond any region, and small enough that sums of a few cannot overflow.
constexpr int64_t kFar = int64_t{1} << 58;

// The axis with the longest stride among those that repeat, or -1 for contiguous bytes.
int outer_axis(const StridedBytes& bytes) {
  int outer = -1;
  for (int axis = 0; axis < StridedBytes::kAxes; ++axis) {
    if (bytes.counts[axis] > 1 && (outer < 0 || bytes.strides[axis] > bytes.strides[outer])) {
      outer = axis;
    }
  }
  return outer;
}

// Takes the coarser of the two apart, and tries those of its parts that reach into the other.
bool intersect(const StridedBytes& a, const StridedBytes& b, int32_t& steps_left) {
  const int64_t b_end = b.end();
  if (a.end() <= b.start || b_end <= a.start) return false;
  const int axis = outer_axis(a), other = outer_axis(b);
  if (axis < 0 && other < 0) return true;
  if (axis < 0 || (other >= 0 && b.strides[other] > a.strides[axis])) {
    return intersect(b, a, steps_left);
  }
  const int64_t stride = a.strides[axis];
  StridedBytes part = a;
  part.counts[axis] = 1;
  const int64_t first = std::max<int64_t>(0, (b.start - part.end()) / stride);
  for (int64_t i = first; i < a.counts[axis]; ++i) {
    part.start = a.start + i * stride;
    if (part.start >= b_end) break;
    if (--steps_left <= 0 || intersect(part, b, steps_left)) return true;
  }
  return false;
}

}  // namespace

void StridedBytes::repeat(int64_t count, int64_t stride) {
  if (count <= 1 || stride == 0) return;
  const int64_t step = stride < 0 ? -stride : stride;
  if (count > 1 << 16) count = std::min({count, kFar / step, int64_t{INT32_MAX}});
  if (stride < 0) start -= (count - 1) * step;
  if (step <= length) {
    length += (count - 1) * step;
    return;
  }
  const int axis = counts[0] == 1 ? 0 : counts[1] == 1 ? 1 : 2;
  counts[axis] = static_cast<int32_t>(count);
  strides[axis] = step;
}

int64_t StridedBytes::end() const {
  int64_t end = start + length;
  for (int axis = 0; axis < kAxes; ++axis) end += (counts[axis] - 1) * strides[axis];
  return end;
}

bool intersect(const StridedBytes& a, const StridedBytes& b) {
  int32_t steps_left = 1 << 22;
  return intersect(a, b, steps_left);
}

void Footprint::add(const char* what, Use use, int region, const StridedBytes& bytes) {
  if (bytes.length > 0) uses_[size_++] = {what, use, region, bytes};
}

void Footprint::add(const char* what, Use use, const ByteRange& range) {
  add(what, use, range.region, {range.offset, range.length});
}

void Footprint::add_tile(const FeatureMap& map, Use use, int64_t base, const Shape& shape) {
  if (shape.size() <= 0) return;
  const int64_t bytes = map.type.bytes;
  const auto add_channels = [&](int64_t start, int32_t channels, int32_t bricks) {
    StridedBytes tile{start, channels * bytes};
    tile.repeat(shape.width, map.bricks ? kBrickDepth * bytes : map.stride_x);
    tile.repeat(bricks, map.stride_c);
    tile.repeat(shape.height, map.stride_y);
    if (channels > 0 && bricks > 0) add(map.name, use, map.region, tile);
  };
  if (!map.bricks) return add_channels(base, shape.depth, 1);
  const int32_t whole = shape.depth / kBrickDepth;
  add_channels(base, kBrickDepth, whole);
  add_channels(base + whole * map.stride_c, shape.depth % kBrickDepth, 1);
}

void Footprint::add(const FeatureMap& map, Use use, const Shape& shape) {
  if (map.storage != Storage::kMemory) return;
  const int32_t upper = std::min(map.upper_height, shape.height);
  add_tile(map, use, map.upper_base, {upper, shape.width, shape.depth});
  add_tile(map, use, map.lower_base, {shape.height - upper, shape.width, shape.depth});
}

void Footprint::add_inputs(const Operation& op) {
  switch (op.kernel) {
    case Kernel::kConvolution:
    case Kernel::kDepthwise:
      for (int i = 0; i < op.weights.order.stream_count(); ++i) {
        add("the weight stream", Use::kReadParameters, op.weights.streams[i]);
      }
      return add(op.ifm, Use::kRead, before_upscaling(op.window_input(), op.window.upscale));
    case Kernel::kMatmul:
      add(op.ifm2, Use::kRead, op.matmul_input());
      [[fallthrough]];
    case Kernel::kPool:
      return add(op.ifm, Use::kRead, before_upscaling(op.window_input(), op.window.upscale));
    case Kernel::kResize:
      return add(op.ifm, Use::kRead, op.resize_input());
    case Kernel::kElementwise:
      add(op.elementwise.a.map, Use::kRead, op.elementwise.a.shape(op.shape));
      if (is_unary(op.elementwise.mode)) return;
      return add(op.elementwise.b.map, Use::kRead, op.elementwise.b.shape(op.shape));
    case Kernel::kNone:
      return;
  }
}

Footprint::Footprint(const Operation& op) {
  add_inputs(op);
  if (op.accumulator.start == AccumulatorStart::kIfm2) add(op.ifm2, Use::kRead, op.shape);
  if (!op.accumulator.write_output) return;
  for (int i = 0; i < std::min(op.channel_scales.stream_count, int{op.shape.depth}); ++i) {
    add("the scale stream", Use::kReadParameters, op.channel_scales.streams[i]);
  }
  add("the table", Use::kRead, {kTableRegion, op.activation.table_offset, op.table_bytes()});
  add(op.ofm, Use::kWrite, op.stored_shape());
}

void Footprint::add_side(const char* what, Use use, const Dma& dma, const DmaSide& side) {
  StridedBytes bytes{side.offset, dma.length};
  // An index may select any row up to the limit.
  bytes.repeat(side.indexed ? int64_t{dma.index_max} + 1 : dma.inner_count, side.inner_stride);
  bytes.repeat(dma.outer_count, side.outer_stride);
  add(what, use, side.table_memory ? kTableRegion : side.region, bytes);
}

Footprint::Footprint(const Dma& dma, Indices indices) {
  add_side("the source", Use::kRead, dma, dma.source);
  add_side("the destination", Use::kWrite, dma, dma.destination);
  if (!dma.source.indexed && !dma.destination.indexed) return;
  StridedBytes bytes{dma.index_offset, int64_t{dma.inner_count} * int{sizeof(uint32_t)}};
  bytes.repeat(dma.outer_count, bytes.length + dma.index_skip);
  if (indices == Indices::kAsVelaCounts) {
    bytes = {dma.index_offset, std::min(bytes.length, int64_t{dma.inner_count} * dma.outer_count)};
  }
  add("the index", Use::kRead, dma.index_region, bytes);
}

}  // namespace torch_ethosu::emulator
