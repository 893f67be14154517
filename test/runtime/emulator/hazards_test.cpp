// A command that could race with an unfinished one is an error, and the right wait removes it.
#include <algorithm>
#include <random>
#include <set>

#include "runtime/emulator/footprint.h"
#include "test/runtime/emulator/program.h"
#include "test/runtime/native/check.h"

using namespace torch_ethosu::emulator;
using namespace torch_ethosu::emulator::testing;

namespace {

constexpr NpuConfig kU65{Product::kU65, 256};
constexpr uint32_t kElsewhere = 768;

Program copying(NpuConfig npu) { return Program(npu).tensors({1, 2, 16}); }

}  // namespace

TEST(a_kernel_waits_for_the_dma_that_fills_or_reads_its_tensors) {
  for (const NpuConfig npu : {kU55, kU65, kU85}) {
    Program fills = copying(npu).dma(0, 0, 1, kIfmAt + 31, 1);
    CHECK(Program(fills).copy().fails(Error::kHazard, "IFM reads what the DMA at byte"));
    CHECK(Program(fills).act(Action::kKernelWait).copy().fails(Error::kHazard, "no DMA_WAIT"));
    CHECK(fills.act(Action::kDmaWait).copy().run().ok());
    CHECK(copying(npu).dma(0, 0, 1, kIfmAt + 32, 16).copy().run().ok());
    CHECK(copying(npu).dma(1, kIfmAt, 1, kElsewhere, 16).copy().run().ok());
    CHECK(copying(npu).dma(1, kOfmAt, 1, kElsewhere, 16).copy().fails(Error::kHazard, "OFM over"));
  }
}

TEST(a_dma_waits_for_the_kernel_that_uses_its_bytes) {
  for (const NpuConfig npu : {kU55, kU65, kU85}) {
    CHECK(copying(npu).copy().dma(0, 0, 1, kIfmAt, 16).fails(Error::kHazard, "still be reading"));
    CHECK(copying(npu).copy().dma(1, kOfmAt, 1, 64, 16).fails(Error::kHazard, "still be writing"));
    CHECK(copying(npu).copy().act(Action::kKernelWait).dma(1, kOfmAt, 1, 0, 16).run().ok());
  }
}

TEST(a_wait_leaves_as_many_unfinished_as_its_parameter_says) {
  for (const NpuConfig npu : {kU55, kU85}) {
    Program two = copying(npu).copy().set(Reg48::kOfmBase0, kElsewhere).copy();
    CHECK(Program(two).dma(1, kOfmAt, 1, 64, 16).fails(Error::kHazard, "no KERNEL_WAIT"));
    CHECK(Program(two).copy().dma(1, kOfmAt, 1, 64, 16).run().ok());  // The queue holds two.
    two.act(Action::kKernelWait, 1);
    CHECK(Program(two).dma(1, kOfmAt, 1, 64, 16).run().ok());
    CHECK(two.dma(1, kElsewhere, 1, 64, 16).fails(Error::kHazard, "no KERNEL_WAIT"));
  }
}

TEST(the_dma_queue_holds_one_two_or_four) {
  for (const auto& [npu, length] : {std::pair{kU55, 1}, {kU65, 2}, {kU85, 4}}) {
    Program program = copying(npu).dma(0, 0, 1, kIfmAt, 16);
    for (int later = 0; later < length; ++later) {
      CHECK(Program(program).copy().fails(Error::kHazard, "no DMA_WAIT"));
      CHECK(Program(program).act(Action::kDmaWait, later).copy().run().ok());
      program.dma(0, 0, 1, kElsewhere + 16 * later, 16);
    }
    CHECK(program.copy().run().ok());
    Program twice = Program(npu).dma(0, 0, 1, 0, 16).dma(1, 0, 1, 16, 16);
    CHECK(twice.run().error == (length == 1 ? Error::kOk : Error::kHazard));
  }
}

TEST(a_chain_takes_one_place_in_the_queue) {
  constexpr uint32_t kChained = 0x8000;
  Program program = copying(kU85).copy();
  program.set(Reg16::kOfmPrecision, 0x101 | kChained).copy();
  program.set(Reg16::kIfmPrecision, 1 | kChained).set(Reg16::kOfmPrecision, 0x101);
  program.set(Reg48::kOfmBase0, kElsewhere).elementwise(ElementwiseMode::kAbs);
  CHECK(Program(program).dma(1, kOfmAt, 1, 64, 16).fails(Error::kHazard, "no KERNEL_WAIT"));
  program.act(Action::kKernelWait, 1);
  CHECK(Program(program).dma(1, kOfmAt, 1, 64, 16).run().ok());
  CHECK(program.dma(0, 0, 1, kIfmAt, 16).fails(Error::kHazard, "still be reading"));
}

TEST(block_dependencies_do_not_cover_weights) {
  const auto weights_at = [](uint32_t base, bool wait) {
    Program program = scaling_program(2);
    program.words.pop_back();
    std::copy_n(program.constants.begin(), 64, program.scratch.begin() + kIfm2At);
    program.tensors({1, 1, 64}).set(Reg48::kIfmBase0, kIfm2At).set(Reg48::kOfmBase0, base).copy();
    if (wait) program.act(Action::kKernelWait);
    program.tensors({1, 1, 8}).set(Reg16::kWeightRegion, 1).set(Reg48::kWeightBase, base);
    return program.act(Action::kDepthwise);
  };
  CHECK(weights_at(kElsewhere, false).fails(Error::kHazard, "the weight stream reads what the k"));
  CHECK(weights_at(kElsewhere, true).run().ok());
  CHECK(weights_at(kOfmAt, true).fails(Error::kHazard, "the weight stream of its own kernel"));
}

TEST(a_table_is_not_replaced_while_in_use) {
  constexpr uint32_t kTables = 0x103, kFirstSlot = 22 * 1024;
  Program program = copying(kU55).set(Reg16::kActivation, 16).dma(0, 0, kTables, kFirstSlot, 256);
  CHECK(Program(program).copy().fails(Error::kHazard, "the table reads"));
  program.act(Action::kDmaWait).copy();
  CHECK(Program(program).dma(0, 0, kTables, kFirstSlot + 256, 256).run().ok());
  CHECK(program.dma(0, 0, kTables, kFirstSlot, 256).fails(Error::kHazard, "still be reading"));
}

TEST(regions_that_share_memory_are_compared) {
  Program program = copying(kU55).dma(0, 0, 2, 0, 16).copy().act(Action::kStop);
  HeapAllocator allocator;
  Emulator emulator(allocator);
  for (const size_t shift : {16, 32}) {
    const Region regions[] = {{program.constants.data(), 16},
                              {program.scratch.data(), program.scratch.size()},
                              {program.scratch.data() + shift, 16}};
    const Status status = emulator.run(kU55, program.words.data(), program.here(), regions, 3);
    CHECK(status.error == (shift == 16 ? Error::kHazard : Error::kOk));
  }
}

TEST(strided_bytes_intersect_exactly_when_they_share_one) {
  std::mt19937 random(0);
  const auto draw = [&](std::set<int64_t>& listed) {
    StridedBytes bytes{static_cast<int64_t>(random() % 60), static_cast<int64_t>(1 + random() % 3)};
    for (int64_t i = 0; i < bytes.length; ++i) listed.insert(bytes.start + i);
    for (int axis = 0; axis < StridedBytes::kAxes; ++axis) {
      const int64_t count = 1 + random() % 3, stride = static_cast<int64_t>(random() % 61) - 30;
      bytes.repeat(count, stride);
      for (const int64_t at : std::set<int64_t>(listed)) {
        for (int64_t i = 1; i < count; ++i) listed.insert(at + i * stride);
      }
    }
    return bytes;
  };
  for (int trial = 0; trial < 5000; ++trial) {
    std::set<int64_t> in_a, in_b;
    const StridedBytes a = draw(in_a), b = draw(in_b);
    const auto shared = [&](int64_t at) { return in_b.count(at) > 0; };
    CHECK(intersect(a, b) == std::any_of(in_a.begin(), in_a.end(), shared));
  }
}
