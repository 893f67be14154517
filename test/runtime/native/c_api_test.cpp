#include <thread>

#include "check.h"
#include "handmade.h"
#include "runtime/host/torch_ethosu.h"

using namespace handmade;

// Returns the error, or an empty string.
static std::string run(const Data& payload, Data input, Data& output, size_t scratch_size = 32,
                       size_t fast_size = 0, uint32_t config = 0) {
  Data scratch(scratch_size);
  const torch_ethosu_buffer tensors[] = {{input.data(), input.size()},
                                         {output.data(), output.size()}};
  torch_ethosu_npu* const npu = torch_ethosu_npu_create(config);
  const int result = torch_ethosu_run_payload(npu, payload.data(), payload.size(), tensors, 2,
                                              {scratch.data(), scratch.size()}, fast_size);
  torch_ethosu_npu_destroy(npu);
  return result == 0 ? "" : torch_ethosu_last_error();
}

static bool has_cause(const std::string& error, const std::string& cause) {
  return error.rfind(cause + ": ", 0) == 0;
}

static Data payload_for(const Words& commands, uint32_t config = kU55) {
  return Blocks().with("cmd_data", cop1(commands + Words{kStop}, config)).payload();
}

TEST(describes_no_more_tensors_than_there_is_room_for) {
  const Data payload = Blocks().payload();
  torch_ethosu_payload_info info;
  std::vector<torch_ethosu_tensor_info> tensors(1);
  CHECK(torch_ethosu_read_payload(payload.data(), payload.size(), &info, tensors.data(), 1) == 0);
  CHECK(info.config == kU55 && info.weights_size == 20 && info.output_count == 1);
  CHECK(tensors[0].shape[5] == 16 && tensors[0].element_size == 1);
}

TEST(each_failure_has_its_cause) {
  const Data sound = Blocks().payload();
  Data output(16);
  CHECK(
      has_cause(run({sound.begin(), sound.end() - 1}, counting(16), output), "truncated payload"));
  CHECK(has_cause(run(Data(64, 1), counting(16), output), "corrupt payload"));
  CHECK(has_cause(run(sound, counting(15), output), "wrong input size"));
  CHECK(has_cause(run(sound, counting(16), output, 31), "scratch too small"));
  CHECK(has_cause(run(sound, counting(16), output, 32, 0, kU85), "wrong NPU"));
  CHECK(has_cause(run(payload_for(copy(1, 32, 1, 0, 16)), counting(16), output), "out of bounds"));
  CHECK(has_cause(run(sound, counting(16), output, 32, SIZE_MAX - 1), "out of memory"));
  CHECK(output == Data(16));
}

TEST(fast_scratch_has_the_size_given_and_starts_as_noise) {
  const Data payload = payload_for(copy(2, 4096, 1, 16, 16), kU65);
  Data output(16);
  CHECK(has_cause(run(payload, counting(16), output, 32, 4111), "out of bounds"));
  for (const size_t size : {size_t{4112}, TORCH_ETHOSU_UNKNOWN_SIZE}) {
    Data ignored(16);
    CHECK(run(payload_for(copy(1, 0, 2, 4096, 16), kU65), Data(16), ignored, 32, size).empty());
    CHECK(run(payload, counting(16), output, 32, size).empty() && output != Data(16));
  }
}

TEST(threads_share_neither_memory_nor_errors) {
  bool passed[4] = {};
  std::vector<std::thread> threads;
  for (uint8_t i = 0; i < 4; ++i) {
    threads.emplace_back([i, &passed] {
      const Data payload =
          payload_for(copy(1, 0, 2, 0, 16) + copy(2, 0, 1, 16, 16), i % 2 ? kU65 : kU85);
      bool good = true;
      for (int round = 0; round < 200; ++round) {
        Data output(16);
        good &= run(payload, counting(16, i), output, 32, 16).empty() && output == counting(16, i);
        good &= i % 2 ? has_cause(run(payload, Data(1), output), "wrong input size")
                      : has_cause(run(payload, Data(16), output, 1), "scratch too small");
      }
      passed[i] = good;
    });
  }
  for (std::thread& thread : threads) thread.join();
  CHECK(passed[0] && passed[1] && passed[2] && passed[3]);
}
