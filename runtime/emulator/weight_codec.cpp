#include "runtime/emulator/weight_codec.h"

#include <algorithm>

#include "runtime/emulator/arithmetic.h"

namespace torch_ethosu::emulator {
namespace {

constexpr char kEndsEarly[] = "the stream ends early";
constexpr char kTooMany[] = "the stream holds more weights than the operation takes";

// Reads from the low end of each byte. Past the end it gives zeros, and `overrun()` turns true.
class BitReader {
 public:
  BitReader(const uint8_t* data, size_t bytes) : data_(data), bytes_(bytes) {}

  // Up to 24 bits.
  uint32_t read(int count) {
    const uint64_t byte = position_ / 8;
    uint32_t window = 0;
    if (byte + 4 <= bytes_) {
      window = load<uint32_t>(data_ + byte);
    } else {
      for (uint64_t i = byte; i < bytes_; ++i) window |= uint32_t{data_[i]} << (8 * (i - byte));
    }
    window >>= position_ % 8;
    position_ += count;
    return window & ((uint32_t{1} << count) - 1);
  }

  void skip(int count) { position_ += count; }
  void align_to_byte() { position_ = round_up(position_, 8); }
  bool has(int count) const { return position_ + count <= bytes_ * 8; }
  bool overrun() const { return !has(0); }

 private:
  const uint8_t* data_;
  uint64_t bytes_;
  uint64_t position_ = 0;
};

// The low bit of a code is the sign, and the rest the magnitude.
int16_t unfold(uint32_t code) {
  const auto magnitude = static_cast<int16_t>(code >> 1);
  return code & 1 ? -magnitude : magnitude;
}

struct Palette {
  uint32_t direct_offset = 0;
  uint32_t size = 0;
  int entry_bits = 0;  // Zero until a slice brings a palette.
  uint16_t entries[32] = {};

  void read(BitReader& reader) {
    direct_offset = reader.read(5);
    size = reader.read(5);
    if (size > 0) ++size;
    entry_bits = reader.read(3) + 2;
    for (uint32_t i = 0; i < size; ++i) entries[i] = reader.read(entry_bits);
  }

  uint64_t code(uint64_t index) const {
    return index < size ? entries[index] : index - size + direct_offset;
  }
};

// Golomb-Rice symbols on their way through the decoder. A symbol is `started` once its quotient is
// known, `finished` a round later with its remainder, and then waits until it is `taken`.
class SymbolQueue {
 public:
  SymbolQueue(int32_t total, int remainder_bits) : total_(total), remainder_bits_(remainder_bits) {}

  int32_t started() const { return started_; }
  bool wants_more() const { return started_ < total_; }
  bool ready() const { return taken_ < finished_; }

  // Adds to the open quotient, which may span rounds. Symbols beyond the total are dropped.
  void feed(uint32_t amount, bool ends) {
    quotient_ += amount;
    symbols_[started_ % kCapacity] = quotient_;
    started_ += ends && wants_more();
    quotient_ = ends ? 0 : quotient_;
  }

  void finish_up_to(int32_t count, BitReader& reader) {
    for (; finished_ < count; ++finished_) {
      uint64_t& symbol = symbols_[finished_ % kCapacity];
      symbol = symbol << remainder_bits_ | reader.read(remainder_bits_);
    }
  }

  uint64_t take() { return symbols_[taken_++ % kCapacity]; }

 private:
  // Values lead runs by at most 19, and two rounds of 12 are in flight.
  static constexpr uint32_t kCapacity = 64;

  int32_t total_;
  int remainder_bits_;
  int32_t started_ = 0;
  int32_t finished_ = 0;
  int32_t taken_ = 0;
  uint64_t quotient_ = 0;
  uint64_t symbols_[kCapacity];
};

struct SliceHeader {
  bool has_runs;
  int run_bits;
  int32_t values;
  bool raw;  // Values have no quotients.
  int value_bits;
  bool truncated;  // Quotients stop at two.
  bool new_palette;
};

class StandardDecoder {
 public:
  StandardDecoder(const uint8_t* stream, size_t bytes, int16_t* weights, size_t count)
      : reader_(stream, bytes), next_(weights), room_(count) {}

  const char* decode() {
    constexpr uint32_t kPadding = 7;
    while (reader_.has(3)) {
      const uint32_t run_mode = reader_.read(3);
      if (run_mode == kPadding) {
        reader_.align_to_byte();
        continue;
      }
      SliceHeader header;
      if (const char* problem = read_header(run_mode, header)) return problem;
      if (const char* problem = read_body(header)) return problem;
    }
    return room_ == 0 ? nullptr : "the stream holds fewer weights than the operation takes";
  }

 private:
  const char* read_header(uint32_t run_mode, SliceHeader& header) {
    constexpr uint32_t kNoRuns = 6;
    constexpr int kRaw = 7;
    header.has_runs = run_mode != kNoRuns;
    header.run_bits = run_mode;
    header.values = reader_.read(15) + 1;
    header.value_bits = reader_.read(3);
    header.raw = header.value_bits == kRaw;
    header.truncated = reader_.read(1);
    header.new_palette = reader_.read(1);
    if (header.new_palette) palette_.read(reader_);
    if (reader_.overrun()) return kEndsEarly;
    if ((header.has_runs && run_mode > 3) || header.value_bits == 6) {
      return "a slice header has a reserved value";
    }
    if (palette_.entry_bits == 0) return "the first slice has no palette";
    if (header.raw) {
      header.value_bits = palette_.size > 0 ? bit_width(palette_.size - 1) : palette_.entry_bits;
    }
    return nullptr;
  }

  const char* read_body(const SliceHeader& header) {
    // A run of zeros follows each value, and one more opens a slice with a new palette.
    bool run_is_next = header.has_runs && header.new_palette;
    SymbolQueue values(header.values, header.value_bits);
    SymbolQueue runs(header.has_runs ? header.values + run_is_next : 0, header.run_bits);
    for (bool active = true; active;) {
      active = read_round(header, values, runs);
      if (reader_.overrun()) return kEndsEarly;
      while (run_is_next ? runs.ready() : values.ready()) {
        if (const char* problem = run_is_next ? put_zeros(runs.take()) : put(values.take())) {
          return problem;
        }
        run_is_next = header.has_runs && !run_is_next;
      }
    }
    return nullptr;
  }

  // Reads new quotients and the remainders of the last round's. Returns whether any were due.
  bool read_round(const SliceHeader& header, SymbolQueue& values, SymbolQueue& runs) {
    const int32_t old_values = values.started();
    const int32_t old_runs = runs.started();
    const int32_t lead = header.has_runs ? old_values - old_runs : 0;
    const bool values_due = values.wants_more() && lead < 8;
    const bool runs_due = runs.wants_more() && lead >= 0;

    const uint32_t flags = values_due && !header.raw ? reader_.read(12) : 0;
    if (runs_due) {
      const int positions = header.run_bits == 3 ? 8 : 12;
      const uint32_t unary = reader_.read(positions);
      for (int i = 0; i < positions; ++i) runs.feed(bit(unary, i), !bit(unary, i));
    }
    if (values_due) {
      uint32_t extra = reader_.read(__builtin_popcount(flags));
      const int positions = header.raw && header.value_bits > 5 ? 8 : 12;
      for (int i = 0; i < positions; ++i) {
        const uint32_t flag = bit(flags, i);
        const uint32_t amount = flag + (flag & extra);
        extra >>= flag;
        values.feed(amount, amount < 2 || header.truncated);
      }
    }
    values.finish_up_to(old_values, reader_);
    runs.finish_up_to(old_runs, reader_);
    return values_due || runs_due;
  }

  const char* put(uint64_t index) {
    const uint64_t code = palette_.code(index);
    if (code > 2 * kMaxWeightMagnitude + 1) return "a weight is wider than nine bits";
    if (room_ == 0) return kTooMany;
    *next_++ = unfold(code);
    --room_;
    return nullptr;
  }

  const char* put_zeros(uint64_t count) {
    if (count > room_) return kTooMany;
    next_ = std::fill_n(next_, count, int16_t{0});
    room_ -= count;
    return nullptr;
  }

  BitReader reader_;
  Palette palette_;
  int16_t* next_;
  size_t room_;
};

}  // namespace

const char* decode_standard_weights(const uint8_t* stream, size_t bytes, int16_t* weights,
                                    size_t count) {
  return StandardDecoder(stream, bytes, weights, count).decode();
}

const char* decode_fast_weights(const uint8_t* stream, size_t bytes, int decoder, int decoders,
                                size_t turn, int16_t* weights, size_t count) {
  constexpr size_t kHeaderBytes = 32;
  if (bytes < kHeaderBytes) return kEndsEarly;
  BitReader header(stream, kHeaderBytes);
  const bool raw = header.read(1);
  const bool small_table = header.read(1);
  header.skip(102);
  const int64_t adjustment = sign_extend(header.read(8), 8);
  int16_t table[16];
  for (int16_t& entry : table) entry = unfold(header.read(9));

  const int width = raw ? 8 : small_table ? 2 : 4;
  const uint8_t* data = stream + kHeaderBytes;
  const uint64_t available = uint64_t{bytes - kHeaderBytes} * 8 / width;
  for (size_t done = 0; done < count; done += turn) {
    const uint64_t first = uint64_t{done} * decoders + uint64_t{turn} * decoder;
    const size_t length = std::min(turn, count - done);
    if (first + length > available) return kEndsEarly;
    for (size_t i = 0; i < length; ++i) {
      const uint64_t position = (first + i) * width;
      const uint32_t field = (data[position / 8] >> (position % 8)) & ((1u << width) - 1);
      weights[done + i] = raw ? sign_extend(field, 8) - adjustment : table[field];
    }
  }
  return nullptr;
}

}  // namespace torch_ethosu::emulator
