// The driver and its caller, against the emulated NPU.

#include "bench.h"
#include "check.h"
#include "handmade.h"
#include "runtime/core/inference.h"

using namespace handmade;
using namespace torch_ethosu;

struct Job {
  explicit Job(const Words& cop) : bytes(Blocks().with("cmd_data", cop).payload()) {}

  Cause run(Bench& bench, size_t scratch_offset = 0) {
    Payload payload;
    CHECK(bench.ready && read_payload(view(bytes), payload).ok());
    const MutableBytes tensors[] = {{input.data(), input.size()}, {output.data(), output.size()}};
    const Buffers buffers{tensors,
                          tensor_count,
                          {scratch.data() + scratch_offset, scratch.size() - scratch_offset},
                          {fast.data(), fast.size()}};
    return infer(&bench.driver, payload, buffers).cause;
  }

  Data bytes, input = counting(16), output = Data(16), scratch = Data(32), fast;
  size_t tensor_count = 2;
};

static const Words kCopy = copy(1, 0, 1, 16, 16) + Words{kStop};
static const Words kCopyViaFast = copy(1, 0, 2, 16, 16) + copy(2, 16, 1, 16, 16) + Words{kStop};

TEST(runs_both_containers_on_all_products) {
  for (const uint32_t config : {kU55, kU65, kU85}) {
    Bench bench(config);
    for (Job job : {Job(cop1(kCopy, config)), Job(cop2(kCopy, config))}) {
      CHECK(job.run(bench) == Cause::kOk && job.output == job.input);
    }
  }
}

TEST(reads_weights_in_place_and_never_writes_them) {
  Bench bench(kU55);
  Job read(cop1(copy(0, 0, 1, 16, 16) + Words{kStop}));
  CHECK(read.run(bench) == Cause::kOk && read.output == Data(16, 7));
  Job write(cop1(copy(1, 0, 0, 0, 16) + Words{kStop}));
  const Data before = write.bytes;
  CHECK(write.run(bench) == Cause::kNpuFault && write.bytes == before);
}

TEST(refuses_a_stream_for_another_npu) {
  Bench u55(kU55), u85(kU85);
  const uint32_t more_macs = 0x3008, next_version = kU55 | 0x10, custom_dma = kU55 | 1 << 27;
  for (const uint32_t config : {kU65, kU85, more_macs, next_version, custom_dma}) {
    CHECK(Job(cop1(kCopy, config)).run(u55) == Cause::kWrongNpu);
  }
  CHECK(Job(cop1(kCopy, kU85 + 0x100)).run(u85) == Cause::kWrongNpu);  // More SRAM ports.
  for (const uint32_t id : {0x10166001u, 0x20066001u}) {
    Words newer = cop1(kCopy);
    newer[3] = id;
    CHECK(Job(newer).run(u55) == Cause::kWrongNpu);
  }
  CHECK(Job(cop1(kCopy, 0x1007)).run(u55) == Cause::kOk);  // Shared RAM is not compared.
  CHECK(u55.npu.become({0x00000009}).cause == Cause::kWrongNpu);
}

TEST(checks_the_callers_buffers) {
  Bench bench(kU55);
  const auto cause_after = [&](void (*change)(Job&), size_t scratch_offset = 0) {
    Job job(cop1(kCopy));
    change(job);
    const Cause cause = job.run(bench, scratch_offset);
    CHECK(job.output == Data(job.output.size()));
    return cause;
  };
  CHECK(cause_after([](Job& job) { job.tensor_count = 1; }) == Cause::kWrongTensorCount);
  CHECK(cause_after([](Job& job) { job.input = Data(17); }) == Cause::kWrongInputSize);
  CHECK(cause_after([](Job& job) { job.output = Data(15); }) == Cause::kWrongOutputSize);
  CHECK(cause_after([](Job& job) { job.scratch = Data(31); }) == Cause::kScratchTooSmall);
  CHECK(cause_after([](Job& job) { job.scratch = Data(36); }, 4) == Cause::kMisaligned);
}

TEST(a_fault_stays_in_bounds_and_the_next_job_runs) {
  Bench bench(kU55);
  Job overrun(cop1(copy(1, 0, 1, 32, 16) + Words{kStop}));
  overrun.scratch = Data(48);  // Room that the payload did not ask for.
  CHECK(overrun.run(bench) == Cause::kNpuFault);
  CHECK(bench.npu.last_job().error == emulator::Error::kOutOfBounds);
  CHECK(overrun.scratch[32] == 0 && overrun.output == Data(16));
  CHECK(Job(cop1({0x3ff, kStop})).run(bench) == Cause::kNpuFault);
  Job sound(cop1(kCopy));
  CHECK(sound.run(bench) == Cause::kOk && sound.output == sound.input);
}

TEST(fast_memory_given_to_init_replaces_region_2) {
  Data memory(32);
  Bench bench(kU65, memory.data(), memory.size());
  Job job(cop1(kCopyViaFast, kU65));
  job.fast = Data(32);
  CHECK(job.run(bench) == Cause::kOk && job.output == job.input);
  CHECK(memory[16] == 1 && job.fast == Data(32));
  job.fast = Data(48);
  CHECK(job.run(bench) == Cause::kFastScratchTooSmall);
}

TEST(each_driver_is_reserved_once) {
  CHECK(ethosu_reserve_driver() == nullptr);
  Bench first(kU55), second(kU55);
  CHECK(ethosu_init(&first.driver, &first.npu, nullptr, 0, 1, 1) == 0);
  ethosu_driver* const a = ethosu_reserve_driver();
  ethosu_driver* const b = ethosu_reserve_driver();
  CHECK(a != nullptr && b != nullptr && a != b);
  ethosu_release_driver(b);
  CHECK(ethosu_reserve_driver() == b);
}
