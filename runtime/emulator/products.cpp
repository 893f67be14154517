#include <algorithm>

#include "runtime/emulator/arithmetic.h"
#include "runtime/emulator/kernels.h"
#include "runtime/emulator/weight_codec.h"

namespace torch_ethosu::emulator {
namespace {

constexpr int kTilePixels = 4;
constexpr int kTileChannels = WeightMatrix::kRowMultiple;
// Loops run over whole groups of this many values. What they read past a real row, whether the
// next pixel or slack at the end of the buffer, meets a zero weight or is dropped.
constexpr int kLanes = WeightMatrix::kColumnMultiple;

struct Tile {
  const int16_t* patches[kTilePixels];
  int pixels;  // Patches from this one on only repeat the last.
  int64_t* accumulators;
};

// Multiplies a few patches by the whole matrix, summing `chunk` products at a time in `Sum`.
template <typename Sum, int kPixels>
void multiply_tile(const Tile& tile, const int16_t* weights, size_t columns, size_t chunk,
                   int32_t depth) {
  for (int32_t first = 0; first < depth; first += kTileChannels) {
    const int16_t* rows = weights + first * columns;
    for (size_t begin = 0; begin < columns; begin += chunk) {
      const size_t length = std::min(chunk, columns - begin) / kLanes * kLanes;
      Sum sums[kPixels][kTileChannels] = {};
      for (size_t k = begin; k < begin + length; ++k) {
        for (int p = 0; p < kPixels; ++p) {
          for (int c = 0; c < kTileChannels; ++c) {
            sums[p][c] += tile.patches[p][k] * rows[c * columns + k];
          }
        }
      }
      for (int p = 0; p < std::min(tile.pixels, kPixels); ++p) {
        int64_t* accumulators = tile.accumulators + ptrdiff_t{p} * depth + first;
        if (depth - first >= kTileChannels) {
          for (int c = 0; c < kTileChannels; ++c) accumulators[c] += sums[p][c];
        } else {
          for (int c = 0; c < depth - first; ++c) accumulators[c] += sums[p][c];
        }
      }
    }
  }
}

ETHOSU_VECTORIZED void multiply(const Tile& tile, const int16_t* weights, size_t columns,
                                int64_t safe_terms, int32_t depth) {
  const size_t chunk = safe_terms / kLanes * kLanes;
  if (chunk == 0) {
    multiply_tile<int64_t, kTilePixels>(tile, weights, columns, columns, depth);
  } else if (tile.pixels == 1) {  // As in each linear layer of a stream or a decoder.
    multiply_tile<int32_t, 1>(tile, weights, columns, chunk, depth);
  } else {
    multiply_tile<int32_t, kTilePixels>(tile, weights, columns, chunk, depth);
  }
}

// One output pixel of a depthwise convolution, over few enough taps for a 32-bit sum.
void depthwise_pixel(const int16_t* input, const int64_t* tap_offsets, size_t taps,
                     const int16_t* weights, size_t columns, size_t depth,
                     int64_t* __restrict accumulators) {
  constexpr size_t kChunk = 256;
  int32_t sums[kChunk];
  for (size_t first = 0; first < depth; first += kChunk) {
    const size_t real = std::min(kChunk, depth - first);
    const size_t lanes = round_up(real, kLanes);
    for (size_t c = 0; c < lanes; ++c) {
      sums[c] = input[tap_offsets[0] + first + c] * weights[first + c];
    }
    for (size_t tap = 1; tap < taps; ++tap) {
      const int16_t* values = input + tap_offsets[tap] + first;
      const int16_t* factors = weights + tap * columns + first;
      for (size_t c = 0; c < lanes; ++c) sums[c] += values[c] * factors[c];
    }
    for (size_t c = 0; c < real; ++c) accumulators[first + c] += sums[c];
  }
}

ETHOSU_VECTORIZED void depthwise_row(const int16_t* input, size_t pixel_step,
                                     const int64_t* tap_offsets, size_t taps,
                                     const int16_t* weights, size_t columns, const Shape& shape,
                                     int64_t* accumulators) {
  for (int32_t x = 0; x < shape.width; ++x) {
    depthwise_pixel(input + x * pixel_step, tap_offsets, taps, weights, columns, shape.depth,
                    accumulators + ptrdiff_t{x} * shape.depth);
  }
}

}  // namespace

bool ProductKernel::open() {
  const Window& window = op_.window;
  const bool depthwise = op_.kernel == Kernel::kDepthwise;
  const bool matmul = op_.kernel == Kernel::kMatmul;
  const int64_t taps = int64_t{window.y.taps} * window.x.taps;
  const int64_t input_bound = magnitude_bound(op_.ifm);
  const int64_t weight_bound = matmul ? magnitude_bound(op_.ifm2) : kMaxWeightMagnitude;
  if (input_bound == 0 || weight_bound == 0) {
    return machine_.fault.not_modelled("a multiplied input that is wider than 16 signed bits");
  }
  safe_terms_ = INT32_MAX / (input_bound * weight_bound);
  if (!machine_.spend(
          saturating_product({op_.shape.size(), taps, depthwise ? 1 : op_.ifm_depth})) ||
      !load_input()) {
    return false;
  }
  if (matmul) return load_right_operand();

  weights_ = load_weights(machine_, op_.weights);
  if (weights_ == nullptr) return false;
  matrix_ = WeightMatrix::of(op_.weights.order);
  Workspace& workspace = machine_.workspace;
  tap_offsets_ = machine_.reserve<int64_t>(workspace.operands[1], taps);
  if (tap_offsets_ == nullptr) return false;
  for (int64_t tap = 0; tap < taps; ++tap) {
    tap_offsets_[tap] = tap / window.x.taps * window.y.dilation * padded_.row_size() +
                        tap % window.x.taps * window.x.dilation * padded_.depth;
  }
  if (depthwise || taps == 1) return true;  // The input's pixels serve as patches.
  patches_ = machine_.reserve<int16_t>(workspace.kernel_scratch, kTilePixels * matrix_.columns);
  if (patches_ == nullptr) return false;
  std::fill_n(patches_, kTilePixels * matrix_.columns, int16_t{0});
  return true;
}

bool ProductKernel::load_input() {
  const WindowAxis& y_axis = op_.window.y;
  const WindowAxis& x_axis = op_.window.x;
  const Shape real = op_.window_input();
  padded_ = {y_axis.padded_extent(op_.shape.height), x_axis.padded_extent(op_.shape.width),
             op_.ifm_depth};
  RowReader reader;
  if (!reader.open(machine_, op_.ifm, real, op_.window.upscale) ||
      !machine_.spend(padded_.size())) {
    return false;
  }
  int16_t* input =
      machine_.reserve<int16_t>(machine_.workspace.operands[0], padded_.size() + kLanes);
  if (input == nullptr) return false;

  int16_t* unwritten = input;
  for (int32_t y = 0; y < real.height && real.width > 0; ++y) {
    int16_t* row = input + (y + y_axis.pad_before) * padded_.row_size() +
                   int64_t{x_axis.pad_before} * padded_.depth;
    std::fill(unwritten, row, int16_t{0});
    reader.read(y, row);
    unwritten = row + real.row_size();
  }
  std::fill(unwritten, input + padded_.size() + kLanes, int16_t{0});
  input_ = input;
  return true;
}

bool ProductKernel::load_right_operand() {
  const Shape shape = op_.matmul_input();
  matrix_ = WeightMatrix::padded(shape.width, shape.depth);
  RowReader reader;
  if (!reader.open(machine_, op_.ifm2, shape)) return false;
  int16_t* dense = machine_.reserve<int16_t>(machine_.workspace.kernel_scratch, shape.size());
  if (dense == nullptr) return false;
  int16_t* matrix = machine_.reserve<int16_t>(machine_.workspace.operands[1], matrix_.size());
  if (matrix == nullptr) return false;
  reader.read(0, dense);
  std::fill_n(matrix, matrix_.size(), int16_t{0});
  for (int64_t n = 0; n < shape.width; ++n) {
    std::copy_n(dense + n * shape.depth, shape.depth, matrix + n * matrix_.columns);
  }
  weights_ = matrix;
  return true;
}

void ProductKernel::accumulate_convolution(const int16_t* input, int64_t* accumulators) {
  const WindowAxis& x_axis = op_.window.x;
  const size_t taps = size_t{1} * op_.window.y.taps * x_axis.taps;
  // Undilated taps of one kernel row are adjacent in the input, and are copied together.
  const size_t taps_per_copy = x_axis.dilation == 1 ? x_axis.taps : 1;
  for (int32_t x = 0; x < op_.shape.width; x += kTilePixels) {
    Tile tile;
    tile.pixels = std::min<int32_t>(kTilePixels, op_.shape.width - x);
    tile.accumulators = accumulators + ptrdiff_t{x} * op_.shape.depth;
    for (int p = 0; p < tile.pixels; ++p) {
      const int16_t* corner = input + ptrdiff_t{x + p} * x_axis.stride * padded_.depth;
      tile.patches[p] = corner;
      if (taps == 1) continue;
      int16_t* patch = patches_ + p * matrix_.columns;
      for (size_t tap = 0; tap < taps; tap += taps_per_copy) {
        std::copy_n(corner + tap_offsets_[tap], taps_per_copy * padded_.depth,
                    patch + tap * padded_.depth);
      }
      tile.patches[p] = patch;
    }
    std::fill(tile.patches + tile.pixels, tile.patches + kTilePixels,
              tile.patches[tile.pixels - 1]);
    multiply(tile, weights_, matrix_.columns, safe_terms_, op_.shape.depth);
  }
}

bool ProductKernel::accumulate(int32_t y, int64_t* accumulators) {
  const Window& window = op_.window;
  const int16_t* input = input_ + y * window.y.stride * padded_.row_size();
  if (op_.kernel != Kernel::kDepthwise) {
    accumulate_convolution(input, accumulators);
    return true;
  }
  const int64_t taps = int64_t{window.y.taps} * window.x.taps;
  for (int64_t first = 0; first < taps; first += safe_terms_) {
    depthwise_row(input, window.x.stride * padded_.depth, tap_offsets_ + first,
                  std::min(safe_terms_, taps - first), weights_ + first * matrix_.columns,
                  matrix_.columns, op_.shape, accumulators);
  }
  return true;
}

}  // namespace torch_ethosu::emulator
