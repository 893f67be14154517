#include "runtime/emulator/kernels.h"
#include "runtime/emulator/weight_codec.h"

namespace torch_ethosu::emulator {
namespace {

bool corrupt(Machine& machine, int decoder, const char* problem) {
  return machine.fault.raise(Error::kCorruptWeights, "decoder %d: %s", decoder, problem);
}

int stream_of(const WeightOrder& order, int decoder) {
  return order.codec == WeightOrder::Codec::kFast ? 0 : decoder;
}

const int16_t* decode_into_cache(Machine& machine, const EncodedWeights& encoded) {
  const WeightOrder& order = encoded.order;
  // Counting first keeps a short stream from claiming a huge matrix.
  uint64_t counts[kMaxWeightStreams] = {};
  uint64_t largest = 0;
  for (int decoder = 0; decoder < order.decoders; ++decoder) {
    const uint64_t limit = encoded.lengths[stream_of(order, decoder)] * kMaxWeightsPerByte;
    counts[decoder] = count_weights(order, decoder, limit);
    if (counts[decoder] > limit) {
      corrupt(machine, decoder, "the stream is too short for the operation");
      return nullptr;
    }
    largest = std::max(largest, counts[decoder]);
  }
  if (!machine.spend(largest * order.decoders)) return nullptr;
  int16_t* listed = machine.reserve<int16_t>(machine.workspace.kernel_scratch, largest);
  if (listed == nullptr) return nullptr;

  WeightCache& cache = machine.workspace.weights;
  int16_t* matrix = cache.insert(encoded);
  if (matrix == nullptr) {
    machine.fault.out_of_memory(WeightMatrix::of(order).size() * sizeof(int16_t) +
                                encoded.total_length());
    return nullptr;
  }
  for (int decoder = 0; decoder < order.decoders; ++decoder) {
    if (const char* problem = decode_weights(encoded, decoder, listed, counts[decoder], matrix)) {
      cache.clear();
      corrupt(machine, decoder, problem);
      return nullptr;
    }
  }
  return matrix;
}

}  // namespace

const char* decode_weights(const EncodedWeights& encoded, int decoder, int16_t* listed,
                           size_t count, int16_t* matrix) {
  const WeightOrder& order = encoded.order;
  const uint8_t* stream = encoded.streams[stream_of(order, decoder)];
  const size_t bytes = encoded.lengths[stream_of(order, decoder)];
  const char* problem = order.codec == WeightOrder::Codec::kFast
                            ? decode_fast_weights(stream, bytes, decoder, order.decoders,
                                                  order.fast_turn(), listed, count)
                            : decode_standard_weights(stream, bytes, listed, count);
  if (problem != nullptr) return problem;
  return place_weights(order, decoder, listed, matrix) ? nullptr : "a padding weight is not zero";
}

const int16_t* load_weights(Machine& machine, const Weights& weights) {
  EncodedWeights encoded{weights.order};
  for (int i = 0; i < weights.order.stream_count(); ++i) {
    const ByteRange& range = weights.streams[i];
    if (range.length == 0) continue;  // A second core may have no channel to work on.
    encoded.streams[i] = machine.resolve("the weight stream", range, Access::kRead);
    encoded.lengths[i] = range.length;
    if (encoded.streams[i] == nullptr || !machine.spend(range.length)) return nullptr;
  }
  const int16_t* cached = machine.workspace.weights.find(encoded);
  return cached != nullptr ? cached : decode_into_cache(machine, encoded);
}

}  // namespace torch_ethosu::emulator
