// The two weight decoders. Each returns null on success, or what is wrong with the stream.
#pragma once

#include <cstddef>
#include <cstdint>

namespace torch_ethosu::emulator {

// Both give nine-bit weights: the weight zero point is taken out when a stream is compiled.
constexpr int32_t kMaxWeightMagnitude = 255;

// No stream is denser than this: one bit can stand for a run of eight zeros.
constexpr uint64_t kMaxWeightsPerByte = 64;

// The entropy coder of all three NPUs. The stream must hold exactly `count` weights.
const char* decode_standard_weights(const uint8_t* stream, size_t bytes, int16_t* weights,
                                    size_t count);

// The U85's fixed-width coder. `decoders` sequences of `count` weights take turns in the stream,
// `turn` weights at a time, and this extracts one of them.
const char* decode_fast_weights(const uint8_t* stream, size_t bytes, int decoder, int decoders,
                                size_t turn, int16_t* weights, size_t count);

}  // namespace torch_ethosu::emulator
