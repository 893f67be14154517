// The weight cache, the allocators, and emulators side by side.
#include <map>
#include <thread>

#include "test/runtime/emulator/program.h"
#include "test/runtime/native/check.h"

using namespace torch_ethosu::emulator;
using namespace torch_ethosu::emulator::testing;

namespace {

struct CountingAllocator final : Allocator {
  HeapAllocator heap;
  std::map<void*, size_t> live;
  int requests = 0;
  int refuse_from = INT32_MAX;

  void* allocate(size_t bytes) override {
    if (requests++ >= refuse_from) return nullptr;
    void* memory = heap.allocate(bytes);
    live[memory] = bytes;
    return memory;
  }
  void release(void* memory, size_t bytes) override {
    CHECK(live[memory] == bytes);
    live.erase(memory);
    heap.release(memory, bytes);
  }
};

bool scales_by(Emulator& emulator, int factor) {
  Program program = scaling_program(factor);
  std::vector<int8_t> expected;
  for (const int value : {1, 2, 3, 4, -1, -2, -3, -4}) expected.push_back(value * factor);
  return program.run(emulator).ok() && program.output_is(expected);
}

}  // namespace

TEST(weights_are_decoded_once_and_found_by_content) {
  CountingAllocator allocator;
  Emulator emulator(allocator);
  CHECK(scales_by(emulator, 3) && scales_by(emulator, -5));  // At the same address.
  const int requests = allocator.requests;
  CHECK(scales_by(emulator, 3) && scales_by(emulator, -5));
  CHECK(allocator.requests == requests);
}

TEST(corrupt_weights_are_not_cached) {
  HeapAllocator allocator;
  Emulator emulator(allocator);
  Program program = scaling_program(3);
  program.constants[20] ^= 1;
  for (int run = 0; run < 2; ++run) CHECK(program.run(emulator).error == Error::kCorruptWeights);
}

TEST(the_cache_keeps_to_its_limit) {
  CountingAllocator allocator;
  Limits limits;
  limits.max_cache_bytes = 1;
  Emulator emulator(allocator, limits);
  CHECK(scales_by(emulator, 1));
  const size_t blocks = allocator.live.size();
  for (int factor = 2; factor < 9; ++factor) CHECK(scales_by(emulator, factor));
  CHECK(allocator.live.size() == blocks);
}

TEST(any_allocation_may_fail) {
  for (int granted = 0;; ++granted) {
    CountingAllocator allocator;
    allocator.refuse_from = granted;
    Error error;
    {
      Emulator emulator(allocator);
      error = scaling_program(3).run(emulator).error;
      allocator.refuse_from = INT32_MAX;
      CHECK(scales_by(emulator, 3));
    }
    CHECK(allocator.live.empty());
    if (error != Error::kOutOfMemory) {
      CHECK(error == Error::kOk && granted > 3);
      break;
    }
  }
}

TEST(an_arena_joins_what_is_released) {
  alignas(16) uint8_t buffer[1 + 15 + 3 * 64];
  ArenaAllocator arena(buffer + 1, sizeof buffer - 1);
  void* blocks[] = {arena.allocate(64), arena.allocate(50), arena.allocate(64)};
  CHECK(blocks[0] == buffer + 16 && blocks[2] == buffer + 144);
  CHECK(arena.allocate(1) == nullptr && arena.allocate(SIZE_MAX) == nullptr);
  arena.release(blocks[2], 64);
  arena.release(blocks[0], 64);
  CHECK(arena.allocate(65) == nullptr);
  arena.release(blocks[1], 50);
  CHECK(arena.allocate(3 * 64) == blocks[0]);
}

TEST(an_arena_of_the_peak_size_is_enough_for_any_number_of_programs) {
  std::vector<uint8_t> buffer(1 << 16);
  size_t peak;
  {
    ArenaAllocator arena(buffer.data(), buffer.size());
    Emulator emulator(arena);
    CHECK(scales_by(emulator, 3));
    peak = arena.peak();
  }
  ArenaAllocator arena(buffer.data(), peak);
  Emulator emulator(arena);
  for (int factor = 1; factor < 9; ++factor) CHECK(scales_by(emulator, factor));
}

TEST(cached_weights_make_way_for_working_memory) {
  std::vector<uint8_t> buffer(1 << 14);
  ArenaAllocator arena(buffer.data(), buffer.size());
  Emulator emulator(arena);
  for (int factor = -31; arena.peak() < buffer.size() - 1000; ++factor) {
    CHECK(scales_by(emulator, factor));
  }
  CHECK(Program(kU55).tensors({1, 1, 250}).copy().run(emulator).ok());
}

TEST(a_run_does_not_see_the_tables_of_the_last) {
  HeapAllocator allocator;
  Emulator emulator(allocator);
  for (const uint32_t loaded_bytes : {256, 16}) {
    Program program(kU85);
    program.constants[128] = 77;
    program.dma(0, 0, 0x103, 0, loaded_bytes).act(Action::kDmaWait);
    program.tensors({1, 1, 1}).set(Reg16::kActivation, 4).copy();
    CHECK(program.run(emulator).ok() && program.output_is<int8_t>({77}) == (loaded_bytes == 256));
  }
}

TEST(two_threads_run_two_programs) {
  const auto work = [](int factor, bool* right) {
    HeapAllocator allocator;
    Emulator emulator(allocator);
    for (int run = 0; run < 500; ++run) *right &= scales_by(emulator, factor + run % 7);
  };
  bool right[] = {true, true};
  std::thread other(work, -20, &right[0]);
  work(10, &right[1]);
  other.join();
  CHECK(right[0] && right[1]);
}
