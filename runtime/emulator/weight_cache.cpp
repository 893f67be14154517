#include "runtime/emulator/weight_cache.h"

#include <algorithm>
#include <cstring>
#include <new>
#include <type_traits>

namespace torch_ethosu::emulator {
namespace {

static_assert(std::has_unique_object_representations_v<WeightOrder>, "it is compared as bytes");

// Looks at a sample of the bytes only: it has to spread the entries, not tell them apart.
uint32_t sample_hash(const EncodedWeights& weights) {
  constexpr uint32_t kFnvPrime = 16777619;
  uint32_t hash = static_cast<uint32_t>(weights.total_length());
  const size_t step = weights.lengths[0] / 32 + 1;
  for (size_t i = 0; i < weights.lengths[0]; i += step) {
    hash = (hash ^ weights.streams[0][i]) * kFnvPrime;
  }
  return hash ^ hash >> 16;
}

}  // namespace

// One allocation: this, the matrix, then the copies of the streams that `key` points to.
struct WeightCache::Entry {
  Entry* next;
  size_t bytes;
  EncodedWeights key;

  int16_t* matrix() { return reinterpret_cast<int16_t*>(this + 1); }

  bool matches(const EncodedWeights& weights) const {
    if (std::memcmp(&key.order, &weights.order, sizeof key.order) != 0) return false;
    for (int i = 0; i < kMaxWeightStreams; ++i) {
      if (!std::equal(key.streams[i], key.streams[i] + key.lengths[i], weights.streams[i],
                      weights.streams[i] + weights.lengths[i])) {
        return false;
      }
    }
    return true;
  }
};

const int16_t* WeightCache::find(const EncodedWeights& weights) const {
  for (Entry* entry = buckets_[sample_hash(weights) % kBuckets]; entry; entry = entry->next) {
    if (entry->matches(weights)) return entry->matrix();
  }
  return nullptr;
}

int16_t* WeightCache::insert(const EncodedWeights& weights) {
  const uint64_t matrix_size = WeightMatrix::of(weights.order).size();
  if (matrix_size > PTRDIFF_MAX / 4 || weights.total_length() > PTRDIFF_MAX / 4) return nullptr;
  const size_t bytes = sizeof(Entry) + matrix_size * sizeof(int16_t) + weights.total_length();

  if (bytes_ + bytes > max_bytes_) clear();
  void* memory = allocator_.allocate(bytes);
  if (memory == nullptr) return nullptr;
  Entry*& bucket = buckets_[sample_hash(weights) % kBuckets];
  Entry* entry = bucket = new (memory) Entry{bucket, bytes, weights};
  bytes_ += bytes;

  auto* copy = reinterpret_cast<uint8_t*>(std::fill_n(entry->matrix(), matrix_size, int16_t{0}));
  for (int i = 0; i < kMaxWeightStreams; ++i) {
    entry->key.streams[i] = copy;
    copy = std::copy_n(weights.streams[i], weights.lengths[i], copy);
  }
  return entry->matrix();
}

void WeightCache::clear() {
  for (Entry*& bucket : buckets_) {
    while (Entry* entry = bucket) {
      bucket = entry->next;
      allocator_.release(entry, entry->bytes);
    }
  }
  bytes_ = 0;
}

}  // namespace torch_ethosu::emulator
