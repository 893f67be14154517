// Gives arbitrary streams to both weight decoders. The input is laid out as write_corpus.py says.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "runtime/emulator/weight_codec.h"

namespace {

using namespace torch_ethosu::emulator;

struct Header {
  uint16_t count;
  uint8_t decoder;
  uint8_t turn;
};

// The kernels' sums rely on a decoder that succeeds having written only nine-bit weights.
template <typename Decode>
bool decodes(size_t count, Decode decode) {
  std::vector<int16_t> weights(count, INT16_MAX);
  if (decode(weights.data()) != nullptr) return false;
  for (const int16_t weight : weights) {
    if (std::abs(weight) > kMaxWeightMagnitude) std::abort();
  }
  return true;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  Header header;
  if (size < sizeof header) return 0;
  std::memcpy(&header, data, sizeof header);
  const std::vector<uint8_t> stream(data + sizeof header, data + size);
  const int decoders = 1 << header.decoder % 3;

  const bool standard = decodes(header.count, [&](int16_t* weights) {
    return decode_standard_weights(stream.data(), stream.size(), weights, header.count);
  });
  const bool fast = decodes(header.count, [&](int16_t* weights) {
    return decode_fast_weights(stream.data(), stream.size(), header.decoder / 3 % decoders,
                               decoders, header.turn + 1, weights, header.count);
  });
  if ((standard || fast) && header.count > stream.size() * kMaxWeightsPerByte) std::abort();
  return 0;
}
