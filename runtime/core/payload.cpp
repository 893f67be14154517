#include "runtime/core/payload.h"

#include <cstring>

namespace torch_ethosu {
namespace {

// A block is a NUL-padded name, a length, a flag and padding; then its data, padded to 16 bytes.
constexpr size_t kNameSize = 16, kExternalFlagAt = 20, kHeaderSize = 32;

enum Block { kBegin, kCommands, kWeights, kScratchSize, kInputs, kOutputs, kEnd, kBlockCount };
constexpr char kBlockNames[kBlockCount][kNameSize] = {"vela_bin_stream", "cmd_data", "weight_data",
                                                      "scratch_size",    "inputs",   "outputs",
                                                      "vela_end_stream"};

// A table's row is the shape, then these words.
constexpr size_t kElementSizeAt = 24, kOffsetAt = 28, kRegionAt = 32, kRowSize = 36;
constexpr uint32_t kScratchRegion = 1;

size_t find_block(const uint8_t* name) {
  size_t block = 0;
  while (block < kBlockCount && std::memcmp(name, kBlockNames[block], kNameSize) != 0) ++block;
  return block;
}

Status split_blocks(Bytes bytes, Bytes (&blocks)[kBlockCount]) {
  const size_t compared = bytes.size < kNameSize ? bytes.size : kNameSize;
  if (compared != 0 && std::memcmp(bytes.data, kBlockNames[kBegin], compared) != 0) {
    return {Cause::kCorruptPayload, "it does not begin with vela_bin_stream"};
  }
  for (size_t at = 0; blocks[kEnd].data == nullptr;) {
    if (bytes.size - at < kHeaderSize) {
      return {Cause::kTruncatedPayload, "it ends before vela_end_stream"};
    }
    const size_t block = find_block(bytes.data + at);
    if (block == kBlockCount) return {Cause::kUnsupportedPayload, "a block has an unknown name"};
    if (blocks[block].data != nullptr) return {Cause::kCorruptPayload, "a block appears twice"};
    if (bytes.data[at + kExternalFlagAt] != 0) {
      return {Cause::kUnsupportedPayload, "a block is stored outside the payload"};
    }
    const size_t size = bytes.word_at(at + kNameSize);
    const size_t padding = -size % kNpuAlignment;
    at += kHeaderSize;
    if (size > bytes.size - at || padding > bytes.size - at - size) {
      return {Cause::kTruncatedPayload, "a block runs past the end"};
    }
    blocks[block] = {bytes.data + at, size};
    at += size + padding;
  }
  for (const Bytes& block : blocks) {
    if (block.data == nullptr) return {Cause::kCorruptPayload, "a block is missing"};
  }
  return {};
}

Status check_row(Bytes row, uint32_t scratch_size) {
  constexpr Status kOutside{Cause::kCorruptPayload, "an input or output lies outside scratch"};
  uint64_t size = row.word_at(kElementSizeAt);
  if (size != 1 && size != 2 && size != 4 && size != 8) {
    return {Cause::kCorruptPayload, "an element size is not 1, 2, 4 or 8"};
  }
  if (row.word_at(kRegionAt) != kScratchRegion) {
    return {Cause::kUnsupportedPayload, "an input or output is not in the scratch region"};
  }
  for (size_t axis = 0; axis < StreamTensor::kRank; ++axis) {
    size *= row.word_at(4 * axis);
    if (size == 0) return {Cause::kCorruptPayload, "an input or output is empty"};
    if (size > scratch_size) return kOutside;  // At each step, so that the product cannot wrap.
  }
  return row.word_at(kOffsetAt) > scratch_size - size ? kOutside : Status{};
}

}  // namespace

Status TensorTable::read(Bytes block, uint32_t scratch_size) {
  *this = {};
  if (block.size < 4 || uint64_t{block.word_at(0)} * kRowSize != block.size - 4) {
    return {Cause::kCorruptPayload, "a tensor count does not match its block"};
  }
  for (size_t at = 4; at < block.size; at += kRowSize) {
    if (Status status = check_row({block.data + at, kRowSize}, scratch_size); !status.ok()) {
      return status;
    }
  }
  rows_ = {block.data + 4, block.size - 4};
  count_ = block.word_at(0);
  return {};
}

StreamTensor TensorTable::operator[](size_t index) const {
  const size_t row = index * kRowSize;
  StreamTensor tensor;
  tensor.offset = rows_.word_at(row + kOffsetAt);
  tensor.size = tensor.element_size = rows_.word_at(row + kElementSizeAt);
  for (size_t axis = 0; axis < StreamTensor::kRank; ++axis) {
    tensor.shape[axis] = rows_.word_at(row + 4 * axis);
    tensor.size *= tensor.shape[axis];
  }
  return tensor;
}

Status read_payload(Bytes bytes, Payload& payload) {
  payload = {};
  Bytes blocks[kBlockCount];
  Status status = split_blocks(bytes, blocks);
  if (!status.ok()) return status;
  if (blocks[kScratchSize].size != 4) {
    return {Cause::kCorruptPayload, "scratch_size is not one word"};
  }
  payload.whole = bytes;
  payload.command_data = blocks[kCommands];
  payload.weights = blocks[kWeights];
  payload.scratch_size = blocks[kScratchSize].word_at(0);
  status = read_cop(payload.command_data, payload.stream);
  if (status.ok()) status = payload.inputs.read(blocks[kInputs], payload.scratch_size);
  if (status.ok()) status = payload.outputs.read(blocks[kOutputs], payload.scratch_size);
  return status;
}

}  // namespace torch_ethosu
