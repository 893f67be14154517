#include "runtime/emulator/feature_map.h"

#include <algorithm>

#include "runtime/emulator/arithmetic.h"

namespace torch_ethosu::emulator {
namespace {

// Checks the lowest and highest byte of a tile, and returns the address of its first element.
uint8_t* check_tile(Machine& machine, const FeatureMap& map, const CheckedLayout& layout,
                    int64_t base, int32_t height, Access access) {
  const int32_t depth = layout.shape.depth;
  int64_t low = 0;
  int64_t high = int64_t{depth} * map.type.bytes;
  if (layout.bricks && depth > kBrickDepth) {
    // The last brick may be partly filled, so an earlier one can reach further.
    const int32_t last = (depth - 1) / kBrickDepth;
    const int64_t last_start = last * layout.stride_c;
    low = std::min<int64_t>(0, last_start);
    high =
        std::max(last_start + (depth - last * kBrickDepth) * map.type.bytes,
                 std::max<int64_t>(0, last_start - layout.stride_c) + kBrickDepth * map.type.bytes);
  }
  for (const int64_t reach :
       {(height - 1) * layout.stride_y, (layout.shape.width - 1) * layout.stride_x}) {
    (reach < 0 ? low : high) += reach;
  }
  uint8_t* lowest = machine.resolve(map.name, {map.region, base + low, high - low}, access);
  return lowest != nullptr ? lowest - low : nullptr;
}

bool check_layout(Machine& machine, const FeatureMap& map, const Shape& shape, Access access,
                  CheckedLayout& layout) {
  if (shape.width > map.tile_width) {
    return machine.fault.raise(Error::kNotModelled,
                               "%s is %ld wide, and split into tiles at column %ld", map.name,
                               printable(shape.width), printable(map.tile_width));
  }
  layout.shape = shape;
  layout.bricks = map.bricks;
  layout.upper_height = std::min(map.upper_height, shape.height);
  layout.stride_y = map.stride_y;
  layout.stride_x = map.bricks ? kBrickDepth * map.type.bytes : map.stride_x;
  layout.stride_c = map.stride_c;
  layout.upper = check_tile(machine, map, layout, map.upper_base, layout.upper_height, access);
  if (layout.upper == nullptr) return false;
  const int32_t lower_height = shape.height - layout.upper_height;
  if (lower_height == 0) return true;
  layout.lower = check_tile(machine, map, layout, map.lower_base, lower_height, access);
  return layout.lower != nullptr;
}

bool check_chained(Machine& machine, const FeatureMap& map, const Shape& shape,
                   CheckedLayout& layout) {
  const Machine::ChainedTensor& held = machine.chained[map.region];
  if (!(held.shape == shape) || held.element_bytes != map.type.bytes) {
    return machine.fault.raise(Error::kInvalidOperand,
                               "chain buffer %d does not hold a tensor of %s's shape and type",
                               map.region, map.name);
  }
  layout.shape = shape;
  layout.upper = static_cast<uint8_t*>(machine.workspace.chain[map.region].data());
  layout.upper_height = shape.height;
  layout.stride_x = int64_t{shape.depth} * map.type.bytes;
  layout.stride_y = layout.stride_x * shape.width;
  return true;
}

// Calls `visit(address, x, c, count)` for each run of channels that is contiguous in memory.
// Whole bricks get a constant count, which lets the compiler turn them into single moves.
template <typename Visit>
void for_each_run(const CheckedLayout& layout, int32_t y, Visit visit) {
  uint8_t* const row = layout.row(y);
  const int32_t width = layout.shape.width;
  const int32_t depth = layout.shape.depth;
  const int64_t stride_x = layout.stride_x;
  if (!layout.bricks) {
    for (int32_t x = 0; x < width; ++x) visit(row + x * stride_x, x, 0, depth);
    return;
  }
  for (int32_t c = 0; c < depth; c += kBrickDepth) {
    uint8_t* const brick = row + c / kBrickDepth * layout.stride_c;
    if (depth - c >= kBrickDepth) {
      for (int32_t x = 0; x < width; ++x) visit(brick + x * stride_x, x, c, kBrickDepth);
    } else {
      for (int32_t x = 0; x < width; ++x) visit(brick + x * stride_x, x, c, depth - c);
    }
  }
}

template <typename Stored, typename T>
void widen(const uint8_t* __restrict from, T* __restrict to, int64_t count, int32_t zero_point) {
#pragma GCC unroll 1  // Unrolled early, a brick's 16 steps would stay scalar.
  for (int64_t i = 0; i < count; ++i) {
    to[i] = static_cast<T>(static_cast<uint64_t>(load<Stored>(from + i * sizeof(Stored))) -
                           static_cast<uint64_t>(zero_point));
  }
}

template <typename Stored, typename T>
void gather_row(const CheckedLayout& layout, int32_t y, int32_t zero_point, T* values) {
  const int64_t depth = layout.shape.depth;
  if (!layout.bricks && layout.stride_x == depth * int{sizeof(Stored)}) {
    widen<Stored>(layout.row(y), values, layout.shape.row_size(), zero_point);
    return;
  }
  for_each_run(layout, y, [=](const uint8_t* from, int32_t x, int32_t c, int32_t count) {
    widen<Stored>(from, values + x * depth + c, count, zero_point);
  });
}

template <typename Stored>
void sum_row(const CheckedLayout& layout, int32_t y, int32_t zero_point, int64_t* sums) {
  std::fill_n(sums, layout.shape.width, -int64_t{zero_point} * layout.shape.depth);
  for_each_run(layout, y, [=](const uint8_t* from, int32_t x, int32_t, int32_t count) {
    uint64_t sum = sums[x];
    for (int64_t i = 0; i < count; ++i) sum += load<Stored>(from + i * sizeof(Stored));
    sums[x] = static_cast<int64_t>(sum);
  });
}

// Calls `function` with a value of the C++ type that holds such an element.
template <typename Function>
void with_stored_type(ElementType type, Function function) {
  switch (type.is_signed ? -type.bytes : type.bytes) {
    case -1:
      return function(int8_t{});
    case 1:
      return function(uint8_t{});
    case -2:
      return function(int16_t{});
    case 2:
      return function(uint16_t{});
    case -4:
      return function(int32_t{});
    case 4:
      return function(uint32_t{});
    default:
      return function(int64_t{});
  }
}

ETHOSU_VECTORIZED void gather_narrow(ElementType type, const CheckedLayout& layout, int32_t y,
                                     int32_t zero_point, int16_t* values) {
  with_stored_type(type, [&](auto x) { gather_row<decltype(x)>(layout, y, zero_point, values); });
}

ETHOSU_VECTORIZED void gather_wide(ElementType type, const CheckedLayout& layout, int32_t y,
                                   int32_t zero_point, int64_t* values) {
  with_stored_type(type, [&](auto x) { gather_row<decltype(x)>(layout, y, zero_point, values); });
}

ETHOSU_VECTORIZED void gather_sums(ElementType type, const CheckedLayout& layout, int32_t y,
                                   int32_t zero_point, int64_t* sums) {
  with_stored_type(type, [&](auto x) { sum_row<decltype(x)>(layout, y, zero_point, sums); });
}

// `strides` say how far the dense result moves for a step along each stored axis.
template <int kBytes>
void scatter(const CheckedLayout& layout, const uint8_t* first, const int64_t (&strides)[3]) {
  const int64_t stride_x = strides[1];
  const int64_t stride_c = strides[2];
  for (int32_t y = 0; y < layout.shape.height; ++y) {
    const uint8_t* row = first + y * strides[0];
    if (stride_c == kBytes) {
      for_each_run(layout, y, [=](uint8_t* to, int32_t x, int32_t c, int32_t count) {
        std::memcpy(to, row + x * stride_x + c * kBytes, count * kBytes);
      });
    } else {
      for_each_run(layout, y, [=](uint8_t* to, int32_t x, int32_t c, int32_t count) {
        for (int32_t i = 0; i < count; ++i) {
          std::memcpy(to + i * kBytes, row + x * stride_x + (c + i) * stride_c, kBytes);
        }
      });
    }
  }
}

}  // namespace

int64_t magnitude_bound(const FeatureMap& map) {
  if (map.type.bytes > 2) return 0;
  const int64_t low = map.type.min() - map.zero_point;
  const int64_t high = map.type.max() - map.zero_point;
  return low < INT16_MIN || high > INT16_MAX ? 0 : std::max(-low, high);
}

bool RowReader::open(Machine& machine, const FeatureMap& map, const Shape& shape, Upscale upscale) {
  type_ = map.type;
  zero_point_ = map.zero_point;
  width_ = shape.width;
  upscale_ = upscale;
  if (shape.size() == 0) return true;
  const Shape stored = before_upscaling(shape, upscale);
  return map.storage == Storage::kChained
             ? check_chained(machine, map, stored, layout_)
             : check_layout(machine, map, stored, Access::kRead, layout_);
}

template <typename Gather, typename T>
void RowReader::read_upscaled(Gather gather, int64_t depth, int32_t y, T* values) const {
  if (layout_.upper == nullptr) return;
  gather(type_, layout_, upscale_ == Upscale::kNone ? y : y / 2, zero_point_, values);
  if (upscale_ == Upscale::kNone) return;

  // Spread the samples from the right, so that none is overwritten before it is read.
  for (int32_t x = width_ - 1; x >= 0; --x) {
    if (upscale_ == Upscale::kZeros && (x % 2 == 1 || y % 2 == 1)) {
      std::fill_n(values + x * depth, depth, T{0});
    } else if (x > 0) {
      std::copy_n(values + x / 2 * depth, depth, values + x * depth);
    }
  }
}

void RowReader::read(int32_t y, int16_t* values) const {
  read_upscaled(gather_narrow, layout_.shape.depth, y, values);
}

void RowReader::read(int32_t y, int64_t* values) const {
  read_upscaled(gather_wide, layout_.shape.depth, y, values);
}

void RowReader::read_sums(int32_t y, int64_t* sums) const {
  read_upscaled(gather_sums, 1, y, sums);
}

bool ResultWriter::open() {
  if (op_.ofm.storage == Storage::kMemory &&
      !check_layout(machine_, op_.ofm, op_.stored_shape(), Access::kWrite, layout_)) {
    return false;
  }
  dense_ =
      machine_.reserve<uint8_t>(machine_.workspace.result, op_.shape.size() * op_.ofm.type.bytes);
  return dense_ != nullptr;
}

bool ResultWriter::has_whole_pixels() const {
  const Arrangement& order = op_.arrangement;
  return op_.ofm.storage == Storage::kMemory && order.axes[0] == 0 && order.axes[1] == 1 &&
         order.reversed_axis < 0 && !layout_.bricks;
}

void ResultWriter::commit() {
  const int bytes = op_.ofm.type.bytes;
  if (op_.ofm.storage == Storage::kChained) {
    machine_.workspace.result.swap(machine_.workspace.chain[op_.ofm.region]);
    machine_.chained[op_.ofm.region] = {op_.shape, bytes};
    return;
  }
  if (has_whole_pixels() && layout_.stride_x == int64_t{op_.shape.depth} * bytes) {
    for (int32_t y = 0; y < op_.shape.height; ++y) {
      std::memcpy(layout_.row(y), row(y), op_.shape.row_size() * bytes);
    }
    return;
  }
  const int32_t sizes[] = {op_.shape.height, op_.shape.width, op_.shape.depth};
  int64_t dense_strides[] = {op_.shape.row_size() * bytes, int64_t{op_.shape.depth} * bytes, bytes};
  const uint8_t* first = dense_;
  if (const int axis = op_.arrangement.reversed_axis; axis >= 0) {
    first += (sizes[axis] - 1) * dense_strides[axis];
    dense_strides[axis] = -dense_strides[axis];
  }
  const uint8_t* axes = op_.arrangement.axes;
  const int64_t strides[] = {dense_strides[axes[0]], dense_strides[axes[1]],
                             dense_strides[axes[2]]};
  switch (bytes) {
    case 1:
      return scatter<1>(layout_, first, strides);
    case 2:
      return scatter<2>(layout_, first, strides);
    case 4:
      return scatter<4>(layout_, first, strides);
    default:
      return scatter<8>(layout_, first, strides);
  }
}

}  // namespace torch_ethosu::emulator
