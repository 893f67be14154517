// Runs arbitrary commands over arbitrary constants. The input is laid out as write_corpus.py says.
#include <cstdlib>
#include <cstring>
#include <vector>

#include "runtime/emulator/emulator.h"

namespace {

using namespace torch_ethosu::emulator;
using Bytes = std::vector<uint8_t>;

constexpr NpuConfig kNpus[] = {{Product::kU55, 32},   {Product::kU55, 64},  {Product::kU55, 128},
                               {Product::kU55, 256},  {Product::kU65, 256}, {Product::kU65, 512},
                               {Product::kU85, 128},  {Product::kU85, 256}, {Product::kU85, 512},
                               {Product::kU85, 1024}, {Product::kU85, 2048}};

struct Header {
  uint16_t npu;
  uint16_t command_bytes;
  uint16_t scratch_bytes;
  uint16_t fast_scratch_bytes;
};

Bytes noise(size_t size) {
  Bytes bytes(size);
  for (size_t i = 0; i < size; ++i) bytes[i] = i * 151 >> 3;
  return bytes;
}

void require(bool condition) {
  if (!condition) std::abort();
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  Header header;
  if (size < sizeof header) return 0;
  std::memcpy(&header, data, sizeof header);
  if (size - sizeof header < header.command_bytes) return 0;
  // Each part gets an allocation of its exact size, so that ASan sees any access beyond it.
  const uint8_t* first_constant = data + sizeof header + header.command_bytes;
  const Bytes commands(data + sizeof header, first_constant);
  const Bytes original_constants(first_constant, data + size);

  HeapAllocator allocator(16 << 20);
  Limits limits;
  limits.max_branches = 20;
  limits.max_work = 200'000;
  Emulator emulator(allocator, limits);

  // The second run finds the first one's cache and working memory, and must not differ for it.
  Status statuses[2];
  Bytes scratches[2];
  for (int run = 0; run < 2; ++run) {
    Bytes constants = original_constants;
    Bytes fast_scratch = noise(header.fast_scratch_bytes);
    Bytes& scratch = scratches[run] = noise(header.scratch_bytes);
    const Region regions[] = {{constants.data(), constants.size(), false},
                              {scratch.data(), scratch.size()},
                              {fast_scratch.data(), fast_scratch.size()}};
    const Status& status = statuses[run] = emulator.run(
        kNpus[header.npu % std::size(kNpus)], commands.data(), commands.size(), regions, 3);
    require(constants == original_constants);
    require(status.ok() == (status.message[0] == '\0') && status.offset <= commands.size());
    // Decoding weights counts as work and takes memory, so a warm cache can get further.
    if (status.error == Error::kLimitReached || status.error == Error::kOutOfMemory) return 0;
  }
  require(statuses[0].error == statuses[1].error && scratches[0] == scratches[1]);
  return 0;
}
