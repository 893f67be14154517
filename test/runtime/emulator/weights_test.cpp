// The two weight decoders on streams put together bit by bit.
#include "runtime/emulator/weight_codec.h"
#include "test/runtime/emulator/program.h"
#include "test/runtime/native/check.h"

using namespace torch_ethosu::emulator;
using namespace torch_ethosu::emulator::testing;
using Bytes = std::vector<uint8_t>;
using Values = std::vector<int16_t>;

namespace {

std::string decode(const Bytes& stream, Values& weights) {
  const char* problem =
      decode_standard_weights(stream.data(), stream.size(), weights.data(), weights.size());
  return problem != nullptr ? problem : "";
}

bool rejected(const Bytes& stream, size_t count, const char* text) {
  Values weights(count);
  return decode(stream, weights).find(text) != std::string::npos;
}

BitWriter fast_header(bool raw, bool small_table, int adjustment) {
  BitWriter writer;
  writer.put(raw, 1).put(small_table, 1);
  for (int i = 0; i < 102; ++i) writer.put(0, 1);
  writer.put(adjustment, 8);
  for (int entry = 0; entry < 16; ++entry) writer.put(fold(-10 * entry), 9);
  return writer;
}

Values fast(BitWriter writer, size_t count, int decoder = 0, int decoders = 1) {
  const Bytes stream = writer.finish();
  Values weights(count);
  const char* problem = decode_fast_weights(stream.data(), stream.size(), decoder, decoders, 2,
                                            weights.data(), count);
  return problem == nullptr ? weights : Values{};
}

}  // namespace

TEST(raw_slices_follow_one_another) {
  Bytes stream = raw_weight_stream({255, -255, 0});
  const Bytes second = raw_weight_stream({-1});
  stream.insert(stream.end(), second.begin(), second.end());
  Values weights(4);
  CHECK(decode(stream, weights).empty() && weights == Values{255, -255, 0, -1});
}

TEST(palette_quotients_and_zero_runs) {
  BitWriter writer;
  writer.put(1, 3).put(2 - 1, 15).put(1, 3).put(0, 1).put(1, 1);  // Remainders of one bit.
  writer.put(4, 5).put(2 - 1, 5).put(8 - 2, 3).put(fold(100), 8).put(fold(-7), 8);
  writer.put(0b110, 12);     // Value quotients: 0, then 2 + 1.
  writer.put(0b011001, 12);  // Run quotients: 1, 0, 2.
  writer.put(0b01, 2);       // The extra bits of the two set flags.
  writer.put(0b11, 2);       // Indices 1 and 7. The second is code 7 - 2 + 4.
  writer.put(0b010, 3);      // Runs of 2, 1 and 4.
  Values weights(9);
  CHECK(decode(writer.finish(), weights).empty());
  CHECK(weights == Values{0, 0, -7, 0, -4, 0, 0, 0, 0});
}

TEST(the_count_must_be_exact) {
  const Bytes stream = raw_weight_stream({1, 2, 3});
  CHECK(rejected(stream, 2, "more weights"));
  CHECK(rejected(stream, 4, "fewer weights"));
  CHECK(rejected(Bytes(stream.begin(), stream.begin() + 7), 3, "ends early"));
}

TEST(bad_headers) {
  CHECK(rejected(BitWriter().put(4, 3).put(0, 20).finish(), 1, "reserved"));
  CHECK(rejected(BitWriter().put(6, 3).put(0, 20).finish(), 1, "no palette"));
  BitWriter wide;  // Code 511 plus an offset of 31.
  wide.put(6, 3).put(0, 15).put(7, 3).put(0, 1).put(1, 1).put(31, 5).put(0, 5).put(7, 3).put(511,
                                                                                             9);
  CHECK(rejected(wide.finish(), 1, "nine bits"));
}

TEST(fast_formats) {
  CHECK(fast(fast_header(true, false, -100).put(0x807f, 16), 2) == Values{227, -28});
  CHECK(fast(fast_header(false, false, 0).put(0xf1, 8), 2) == Values{-10, -150});
  CHECK(fast(fast_header(false, true, 0).put(0b1110, 4), 2) == Values{-20, -30});
  CHECK(fast(fast_header(true, false, 0), 17).empty());
}

TEST(fast_decoders_take_turns) {
  const BitWriter writer = fast_header(false, false, 0).put(0x76543210, 32);
  CHECK(fast(writer, 4, 0, 2) == Values{0, -10, -40, -50});
  CHECK(fast(writer, 4, 1, 2) == Values{-20, -30, -60, -70});
}
