#include "runtime/core/cop.h"

namespace torch_ethosu {
namespace {

constexpr uint32_t kCop1Magic = 0x31504f43;
constexpr uint32_t kCop2Magic = 0x32504f43;

constexpr Status kCutShort{Cause::kTruncatedPayload, "the command data ends early"};

// After the magic come records, each tagged by the low byte of its first word.
Status read_cop1(Bytes cop, CommandStream& stream) {
  constexpr uint32_t kConfigTag = 1, kCommandsTag = 2, kPaddingTag = 5;
  bool has_config = false;
  for (size_t at = 4; at < cop.size;) {
    if (cop.size - at < 4) return kCutShort;
    const uint32_t record = cop.word_at(at);
    at += 4;
    switch (record & 0xff) {
      case kPaddingTag:
        break;
      case kConfigTag:
        if (cop.size - at < 8) return kCutShort;
        stream.config = {cop.word_at(at)};
        stream.id = cop.word_at(at + 4);
        has_config = true;
        at += 8;
        break;
      case kCommandsTag: {
        if (stream.commands.data != nullptr) {
          return {Cause::kUnsupportedPayload, "more than one command stream"};
        }
        const size_t words = record >> 16 | (record & 0xff00) << 8;
        if (words > (cop.size - at) / 4) return kCutShort;
        stream.commands = {cop.data + at, words * 4};
        at += words * 4;
        break;
      }
      default:
        return {Cause::kCorruptPayload, "unknown COP1 record"};
    }
  }
  if (stream.commands.data == nullptr) return kCutShort;
  if (!has_config) return {Cause::kCorruptPayload, "the command data names no NPU"};
  return {};
}

// A 16-byte header, then one entry: its type and length, its metadata's length, the metadata, and
// the commands. Each length counts from the word after it.
Status read_cop2(Bytes cop, CommandStream& stream) {
  constexpr size_t kVersionAt = 4, kEntryTypeAt = 16, kEntrySizeAt = 20, kMetadataSizeAt = 24;
  constexpr size_t kMetadataAt = 28, kConfigAt = 40, kIdAt = 44, kFixedSize = 48;
  constexpr uint32_t kCommandStreamEntry = 1;
  if (cop.size < kFixedSize) return kCutShort;
  if ((cop.word_at(kVersionAt) & 0xffff) != 1 || cop.word_at(kEntryTypeAt) != kCommandStreamEntry) {
    return {Cause::kUnsupportedPayload, "unknown COP2 version or entry"};
  }
  const size_t entry_size = cop.word_at(kEntrySizeAt);
  const size_t metadata_size = cop.word_at(kMetadataSizeAt);
  if (entry_size > cop.size - kMetadataSizeAt) return kCutShort;
  if (entry_size < 4 || metadata_size > entry_size - 4 ||
      metadata_size < kFixedSize - kMetadataAt) {
    return {Cause::kCorruptPayload, "the COP2 metadata does not fit its entry"};
  }
  stream.config = {cop.word_at(kConfigAt)};
  stream.id = cop.word_at(kIdAt);
  stream.commands = {cop.data + kMetadataAt + metadata_size, entry_size - 4 - metadata_size};
  return {};
}

}  // namespace

Status read_cop(Bytes container, CommandStream& stream) {
  stream = {};
  if (container.size < 4) return kCutShort;
  const uint32_t magic = container.word_at(0);
  if (magic != kCop1Magic && magic != kCop2Magic) {
    return {Cause::kCorruptPayload, "the command data is neither COP1 nor COP2"};
  }
  const Status status = (magic == kCop1Magic ? read_cop1 : read_cop2)(container, stream);
  if (status.ok() && (stream.commands.size == 0 || stream.commands.size % 4 != 0)) {
    return {Cause::kCorruptPayload, "the commands are not one or more whole words"};
  }
  return status;
}

}  // namespace torch_ethosu
