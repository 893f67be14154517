#include "runtime/core/payload.h"

#include <set>

#include "check.h"
#include "handmade.h"
#include "reader_invariants.h"

using namespace handmade;
using namespace torch_ethosu;

static Cause cause_of(const Data& bytes) {
  Payload payload;
  return read_payload(view(bytes), payload).cause;
}

static Cause cause_with(const std::string& block, const Words& words) {
  return cause_of(Blocks().with(block, words).payload());
}

TEST(reads_every_field) {
  const Data bytes = Blocks().payload();
  Payload payload;
  CHECK(read_payload(view(bytes), payload).ok());
  CHECK(payload.stream.config.bits == kU55 && payload.stream.id == 0x10066001);
  CHECK(payload.stream.commands.data == bytes.data() + 96 && payload.stream.commands.size == 44);
  CHECK(payload.weights.size == 20 && payload.weights.data[19] == 7);
  CHECK(payload.scratch_size == 32 && payload.inputs.size() == 1 && payload.tensor_count() == 2);
  const StreamTensor output = payload.tensor(1);
  CHECK(output.shape[5] == 8 && output.element_size == 2 && output.offset == 16);
  CHECK(output.size == 16);
}

TEST(both_containers_hold_more_than_65535_words) {
  const Words commands(70'000, kStop);
  for (const Data& bytes : {to_data(cop1(commands, kU85)), to_data(cop2(commands, kU85))}) {
    CommandStream stream;
    CHECK(read_cop(view(bytes), stream).ok());
    CHECK(stream.config.product() == ConfigWord::kU85 && stream.config.log2_macs() == 8);
    CHECK(stream.commands.size == 280'000);
    CHECK(stream.commands.data + stream.commands.size == bytes.data() + bytes.size());
  }
}

TEST(every_prefix_is_truncated) {
  const Data whole = Blocks().payload();
  for (size_t size = 0; size < whole.size(); ++size) {
    CHECK(cause_of(Data(whole.begin(), whole.begin() + size)) == Cause::kTruncatedPayload);
  }
  for (const Data& cop : {to_data(cop1({1, kStop})), to_data(cop2({1, kStop}))}) {
    for (size_t size = 0; size < cop.size(); ++size) {
      CommandStream stream;
      const Data prefix(cop.begin(), cop.begin() + size);
      CHECK(read_cop(view(prefix), stream).cause == Cause::kTruncatedPayload);
    }
  }
}

TEST(no_damaged_word_escapes_the_checks) {
  for (const Words& cop : {cop1({kStop}), cop2({kStop})}) {
    const Data whole = Blocks().with("cmd_data", cop).payload();
    for (size_t at = 0; at < whole.size(); at += 4) {
      for (const uint32_t word : {0u, 1u, 3u, 17u, 33u, 1u << 16, 1u << 31, ~15u, ~3u, ~0u}) {
        Data damaged = whole;
        std::memcpy(&damaged[at], &word, 4);
        CHECK(readers_are_sound(view(damaged)));
      }
    }
  }
}

TEST(blocks_must_be_known_present_single_and_inline) {
  Blocks missing, twice, unknown;
  missing.list.erase(missing.list.begin() + 2);
  twice.list.insert(twice.list.begin() + 1, Blocks().list[2]);
  unknown.list.insert(unknown.list.begin() + 1, {"inputs_2", {}});
  Data external = Blocks().payload();
  external[32 + 20] = 1;
  CHECK(cause_of(missing.payload()) == Cause::kCorruptPayload);
  CHECK(cause_of(twice.payload()) == Cause::kCorruptPayload);
  CHECK(cause_of(unknown.payload()) == Cause::kUnsupportedPayload);
  CHECK(cause_of(external) == Cause::kUnsupportedPayload);
  CHECK(cause_of(Data(500, 'x')) == Cause::kCorruptPayload);
  CHECK(cause_with("scratch_size", {}) == Cause::kCorruptPayload);
}

TEST(tensors_must_lie_in_scratch) {
  CHECK(cause_with("inputs", Words{1} + tensor(16, 1, 16)) == Cause::kOk);
  CHECK(cause_with("inputs", Words{0}) == Cause::kOk);
  CHECK(cause_with("inputs", Words{1} + tensor(16, 1, 17)) == Cause::kCorruptPayload);
  CHECK(cause_with("inputs", Words{1} + tensor(16, 1, ~0u)) == Cause::kCorruptPayload);
  CHECK(cause_with("inputs", Words{1} + tensor(0, 1, 0)) == Cause::kCorruptPayload);
  CHECK(cause_with("inputs", Words{1} + tensor(4, 3, 0)) == Cause::kCorruptPayload);
  CHECK(cause_with("inputs", Words{2} + tensor(4, 1, 0)) == Cause::kCorruptPayload);
  CHECK(cause_with("outputs", Words{1} + tensor(4, 1, 0, 4)) == Cause::kUnsupportedPayload);
  // In 32 bits these would wrap to 16 bytes, and to one row.
  CHECK(cause_with("outputs", Words{1} + tensor(0x40000004, 4, 0)) == Cause::kCorruptPayload);
  CHECK(cause_with("outputs", Words{0x40000001} + tensor(4, 1, 0)) == Cause::kCorruptPayload);
}

TEST(command_data_must_be_well_formed) {
  CHECK(cause_with("cmd_data", {0x33504f43, 0}) == Cause::kCorruptPayload);
  CHECK(cause_with("cmd_data", cop1({})) == Cause::kCorruptPayload);
  CHECK(cause_with("cmd_data", cop1({kStop}) + Words{9}) == Cause::kCorruptPayload);
  CHECK(cause_with("cmd_data", {0x31504f43, 0x00010002, kStop}) == Cause::kCorruptPayload);
  CHECK(cause_with("cmd_data", cop1({kStop}) + Words{0x00010002, kStop}) ==
        Cause::kUnsupportedPayload);
  Words long_metadata = cop2({kStop});
  long_metadata[6] = 44;
  CHECK(cause_with("cmd_data", long_metadata) == Cause::kCorruptPayload);
}

TEST(causes_have_distinct_names) {
  std::set<std::string> names = {cause_name(static_cast<Cause>(255))};
  for (int cause = 0; cause <= static_cast<int>(Cause::kNpuFault); ++cause) {
    CHECK(names.insert(cause_name(static_cast<Cause>(cause))).second);
  }
}
