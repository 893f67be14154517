// Decoded weights, found by content: streams copy one layer after another into the same buffer, so
// an address says nothing. Each entry keeps the encoded bytes, and a hit compares all of them.
#pragma once

#include "runtime/emulator/allocator.h"
#include "runtime/emulator/operation.h"

namespace torch_ethosu::emulator {

struct EncodedWeights {
  WeightOrder order;
  const uint8_t* streams[kMaxWeightStreams] = {};
  size_t lengths[kMaxWeightStreams] = {};

  uint64_t total_length() const {
    uint64_t total = 0;
    for (const size_t length : lengths) total += length;
    return total;
  }
};

// Decodes one decoder's `count` weights through `listed` into a zeroed WeightMatrix. Returns null,
// or what is wrong with the stream.
const char* decode_weights(const EncodedWeights& encoded, int decoder, int16_t* listed,
                           size_t count, int16_t* matrix);

class WeightCache {
 public:
  WeightCache(Allocator& allocator, size_t max_bytes)
      : allocator_(allocator), max_bytes_(max_bytes) {}
  WeightCache(const WeightCache&) = delete;
  WeightCache& operator=(const WeightCache&) = delete;
  ~WeightCache() { clear(); }

  // The WeightMatrix of these weights, or null.
  const int16_t* find(const EncodedWeights& weights) const;

  // Adds an entry and returns its zeroed matrix for the caller to fill, or null if there is no
  // memory. May drop all other entries. A caller that fails to fill it must `clear()`.
  int16_t* insert(const EncodedWeights& weights);

  bool empty() const { return bytes_ == 0; }
  void clear();

 private:
  struct Entry;
  static constexpr size_t kBuckets = 128;

  Allocator& allocator_;
  size_t max_bytes_;
  uint64_t bytes_ = 0;
  Entry* buckets_[kBuckets] = {};
};

}  // namespace torch_ethosu::emulator
