// The driver as built with ETHOSU_PER_BUFFER_CACHE_HOOKS, for firmware with the older cache hooks.

#include "bench.h"
#include "check.h"
#include "handmade.h"
#include "runtime/core/inference.h"

using namespace handmade;
using namespace torch_ethosu;

using Calls = std::vector<std::pair<const void*, size_t>>;
static Calls g_flushed, g_invalidated;

extern "C" {
void ethosu_flush_dcache(uint32_t* buffer, size_t size) { g_flushed.emplace_back(buffer, size); }
void ethosu_invalidate_dcache(uint32_t* buffer, size_t size) {
  g_invalidated.emplace_back(buffer, size);
}
}

TEST(each_buffer_comes_with_its_size_and_constants_are_not_invalidated) {
  Bench bench(kU55);
  const Data commands = to_data(cop1({kStop})), weights(16), scratch(48);
  const Bytes regions[] = {view(weights), view(scratch), {}};
  CHECK(invoke(&bench.driver, view(commands), regions, 3).ok());
  CHECK(g_flushed == Calls{{&commands[32], 4}, {weights.data(), 16}, {scratch.data(), 48}});
  CHECK(g_invalidated == Calls{{scratch.data(), 48}});
}
