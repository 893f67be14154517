#include "runtime/emulator/output_stage.h"

#include <algorithm>

#include "runtime/emulator/arithmetic.h"

namespace torch_ethosu::emulator {
namespace {

constexpr int kScaleRecordBytes = 10;

ETHOSU_VECTORIZED uint64_t magnitude_bits(const int64_t* values, size_t count) {
  uint64_t seen = 0;
  for (size_t i = 0; i < count; ++i) seen |= values[i] ^ (values[i] >> 63);
  return seen;
}

ETHOSU_VECTORIZED void scale_all(int64_t* values, size_t count, ScaleTerms terms) {
  for (size_t i = 0; i < count; ++i) values[i] = terms.apply(values[i]);
}

ETHOSU_VECTORIZED void scale_channels(int64_t* __restrict values, size_t pixels, size_t depth,
                                      ChannelTerms channels) {
  for (size_t x = 0; x < pixels; ++x, values += depth) {
    for (size_t c = 0; c < depth; ++c) values[c] = channels[c].apply(values[c] + channels.bias[c]);
  }
}

// Adds the zero point and clamps. Without a clamp, the narrowing that follows wraps.
struct Finisher {
  int wrap_width;
  int64_t zero_point;
  int64_t low;
  int64_t high;

  int64_t operator()(int64_t value) const {
    // Clamping first, to limits less the zero point, cannot overflow.
    const int64_t wrapped = sign_extend(value, wrap_width);
    const int64_t raised = wrapped < low ? low : wrapped;
    return (raised > high ? high : raised) + zero_point;
  }
};

Finisher finisher_of(const Operation& op) {
  const Activation& activation = op.activation;
  const int64_t zero_point = activation.zero_point;
  const int wrap_width = op.ofm.type.bytes < 8 && (op.wraps || !activation.clamp) ? 32 : 64;
  if (!activation.clamp) return {wrap_width, zero_point, INT64_MIN, INT64_MAX};
  return {wrap_width, zero_point, activation.min - zero_point, activation.max - zero_point};
}

template <typename T>
void narrow(const int64_t* __restrict values, size_t count, Finisher finish,
            uint8_t* __restrict elements) {
  for (size_t i = 0; i < count; ++i) {
    store(elements + i * sizeof(T), static_cast<T>(finish(values[i])));
  }
}

ETHOSU_VECTORIZED void narrow_to(int bytes, const int64_t* values, size_t count, Finisher finish,
                                 uint8_t* elements) {
  switch (bytes) {
    case 1:
      return narrow<uint8_t>(values, count, finish, elements);
    case 2:
      return narrow<uint16_t>(values, count, finish, elements);
    case 4:
      return narrow<uint32_t>(values, count, finish, elements);
    default:
      return narrow<uint64_t>(values, count, finish, elements);
  }
}

template <typename T>
void look_up(const int64_t* values, size_t count, Finisher finish, const Activation& activation,
             const uint8_t* table, uint8_t* elements) {
  if (activation.table == Table::kDirect) {
    const int64_t first = activation.signed_index ? -128 : 0;
    for (size_t i = 0; i < count; ++i) {
      const auto index = static_cast<uint8_t>(finish(values[i]) - first);
      store(elements + i * sizeof(T), load<T>(table + index * sizeof(T)));
    }
    return;
  }
  for (size_t i = 0; i < count; ++i) {
    const auto position = static_cast<uint16_t>(finish(values[i]) + 32768);
    const uint8_t* pair = table + (position >> 7) * 4;
    const int32_t fine = load<int16_t>(pair) * 128 + load<int16_t>(pair + 2) * (position & 127);
    store(elements + i * sizeof(T), static_cast<T>(sizeof(T) == 4 ? fine : (fine + 64) >> 7));
  }
}

uint64_t load_bytes(const uint8_t* address, int count) {
  uint64_t value = 0;
  for (int i = 0; i < count; ++i) value |= uint64_t{address[i]} << (8 * i);
  return value;
}

}  // namespace

int signed_width(const int64_t* values, size_t count) {
  return bit_width(magnitude_bits(values, count)) + 1;
}

void scale_values(int64_t* values, size_t count, const Scale& scale) {
  if (!scale.is_absent()) scale_all(values, count, scale.terms());
}

bool OutputStage::open() {
  const Activation& activation = op_.activation;
  if (activation.table != Table::kNone) {
    table_ = machine_.table_for_reading(activation.table_offset, op_.table_bytes());
    if (table_ == nullptr) return false;
  }
  if (per_channel()) return read_channel_scales();
  multiplier_width_ = bit_width(op_.scale.multiplier);
  return true;
}

bool OutputStage::read_channel_scales() {
  const ChannelScales& scales = op_.channel_scales;
  const ScaleRecordFormat& format = scales.format;
  const int32_t depth = op_.shape.depth;
  int64_t* terms = machine_.reserve<int64_t>(machine_.workspace.channel_scales, 5 * depth);
  if (terms == nullptr) return false;
  channels_ = {terms, terms + depth, terms + 2 * depth, terms + 3 * depth, terms + 4 * depth};

  for (int stream = 0; stream < std::min<int32_t>(scales.stream_count, depth); ++stream) {
    const ByteRange& range = scales.streams[stream];
    const int32_t records = (depth - stream + scales.stream_count - 1) / scales.stream_count;
    if (range.length < records * kScaleRecordBytes) {
      return machine_.fault.raise(Error::kInvalidOperand,
                                  "%ld bytes of scales are too few for %ld channels",
                                  printable(range.length), printable(records));
    }
    const uint8_t* record = machine_.resolve("the scale stream", range, Access::kRead);
    if (record == nullptr) return false;
    for (int32_t c = stream; c < depth; c += scales.stream_count, record += kScaleRecordBytes) {
      const uint8_t* multiplier = record + format.bias_bytes;
      Scale scale = op_.scale;
      scale.multiplier = load_bytes(multiplier, format.multiplier_bytes) & format.multiplier_mask;
      scale.shift = bits(multiplier[format.multiplier_bytes], 5, 0);
      const ScaleTerms channel = scale.terms();
      channels_.bias[c] = sign_extend(load_bytes(record, format.bias_bytes), 8 * format.bias_bytes);
      channels_.multiplier[c] = channel.multiplier;
      channels_.shift[c] = channel.shift;
      channels_.round_positive[c] = channel.round_positive;
      channels_.round_negative[c] = channel.round_negative;
    }
  }
  bias_width_ = signed_width(channels_.bias, depth);
  multiplier_width_ = bit_width(magnitude_bits(channels_.multiplier, depth));
  return true;
}

bool OutputStage::products_fit(const int64_t* values, int width) const {
  if (std::max(width, bias_width_) + multiplier_width_ <= 61) return true;
  const size_t count = op_.shape.row_size();
  for (size_t i = 0; i < count; ++i) {
    const size_t c = i % op_.shape.depth;
    const ScaleTerms terms = per_channel() ? channels_[c] : op_.scale.terms();
    int64_t value;
    int64_t product;
    if (__builtin_add_overflow(values[i], per_channel() ? channels_.bias[c] : 0, &value) ||
        __builtin_mul_overflow(value, terms.multiplier, &product) ||
        __builtin_add_overflow(product, value < 0 ? terms.round_negative : terms.round_positive,
                               &product)) {
      return false;
    }
  }
  return true;
}

bool OutputStage::process(int64_t* values, int width, uint8_t* elements) {
  const size_t count = op_.shape.row_size();
  if (!products_fit(values, width)) {
    return machine_.fault.not_modelled("a value times its multiplier overflows 64 bits");
  }
  if (per_channel()) {
    scale_channels(values, op_.shape.width, op_.shape.depth, channels_);
  } else {
    scale_values(values, count, op_.scale);
  }
  if (!op_.wraps && !op_.activation.clamp && signed_width(values, count) > 32) {
    return machine_.fault.not_modelled("a result overflows 32 bits");
  }

  const Finisher finish = finisher_of(op_);
  const int bytes = op_.ofm.type.bytes;
  if (table_ == nullptr) {
    narrow_to(bytes, values, count, finish, elements);
  } else if (bytes == 1) {
    look_up<int8_t>(values, count, finish, op_.activation, table_, elements);
  } else if (bytes == 2) {
    look_up<int16_t>(values, count, finish, op_.activation, table_, elements);
  } else {
    look_up<int32_t>(values, count, finish, op_.activation, table_, elements);
  }
  return true;
}

}  // namespace torch_ethosu::emulator
