// Fuzzes the payload reader and the COP reader. Run: payload_fuzzer -max_total_time=600 CORPUS

#include <cstdlib>

#include "handmade.h"
#include "reader_invariants.h"

using namespace handmade;

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

// Starts again from a sound input now and then, so that no seed files are needed.
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  static const Words commands = copy(1, 0, 1, 16, 16) + Words{kStop};
  static const Data sound[] = {Blocks().payload(),
                               Blocks().with("cmd_data", cop2(commands)).payload(),
                               to_data(cop1(commands)), to_data(cop2(commands))};
  if (const size_t choice = seed % 64; choice < 4 && sound[choice].size() <= max_size) {
    size = sound[choice].size();
    std::memcpy(data, sound[choice].data(), size);
  }
  return LLVMFuzzerMutate(data, size, max_size);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (!torch_ethosu::readers_are_sound({data, size})) std::abort();
  return 0;
}
