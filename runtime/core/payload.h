// Reads `vela_bin_stream`, the payload of an EthosUBackend delegate, in place.
#pragma once

#include "runtime/core/bytes.h"
#include "runtime/core/cop.h"
#include "runtime/core/status.h"

namespace torch_ethosu {

// An input or output of the command stream: dense, and somewhere in scratch.
struct StreamTensor {
  static constexpr size_t kRank = 6;

  uint32_t shape[kRank];  // Padded with leading ones.
  uint32_t element_size;
  uint32_t offset;
  uint32_t size;  // In bytes.
};

// The rows of an `inputs` or `outputs` block, all of which lie inside scratch.
class TensorTable {
 public:
  Status read(Bytes block, uint32_t scratch_size);

  size_t size() const { return count_; }
  StreamTensor operator[](size_t index) const;

 private:
  Bytes rows_;
  size_t count_ = 0;
};

// Points into the bytes that it was read from.
struct Payload {
  Bytes whole;
  Bytes command_data;  // What the driver takes: `stream` in its container.
  CommandStream stream;
  Bytes weights;
  uint32_t scratch_size = 0;
  TensorTable inputs;
  TensorTable outputs;

  // A delegate's arguments are its inputs, then its outputs.
  size_t tensor_count() const { return inputs.size() + outputs.size(); }
  StreamTensor tensor(size_t index) const {
    return index < inputs.size() ? inputs[index] : outputs[index - inputs.size()];
  }
};

// Checks every length and offset. Needs no alignment, though running the payload does.
Status read_payload(Bytes bytes, Payload& payload);

}  // namespace torch_ethosu
