// Each kind of bad stream gives its own error, and a message that says where.
#include "test/runtime/emulator/program.h"
#include "test/runtime/native/check.h"

using namespace torch_ethosu::emulator;
using namespace torch_ethosu::emulator::testing;
using Mode = ElementwiseMode;

TEST(unknown_npu) {
  CHECK(Program({Product::kU55, 512}).fails(Error::kUnknownNpu, "512 MACs"));
  CHECK(Program({Product::kU85, 384}).fails(Error::kUnknownNpu, "384 MACs"));
  CHECK(Program(NpuConfig::from_config_word(0x30000008)).fails(Error::kUnknownNpu, "product 3"));
}

TEST(every_truncation_is_reported) {
  Program program(kU85);
  program.tensors({1, 1, 4}).copy().act(Action::kStop);
  HeapAllocator allocator;
  Emulator emulator(allocator);
  const Region regions[] = {{}, {program.scratch.data(), program.scratch.size()}};
  const auto* first = reinterpret_cast<const uint8_t*>(program.words.data());
  for (size_t bytes = 0; bytes <= program.here(); ++bytes) {
    const std::vector<uint8_t> cut(first, first + bytes);
    const Error error = emulator.run(kU85, cut.data(), bytes, regions, 2).error;
    CHECK(error == (bytes < program.here() ? Error::kTruncatedStream : Error::kOk));
  }
}

TEST(commands_of_another_npu) {
  CHECK(Program(kU55).act(Action::kResize).fails(Error::kUnknownCommand, "0x00000007"));
  CHECK(Program(kU55).branch(0).fails(Error::kUnknownCommand, "0x00004100"));
  CHECK(Program(kU55).set(Reg16::kWeightFormat, 0).fails(Error::kUnknownCommand, "0x0000012e"));
  CHECK(Program(kU85).set(Reg16::kIfm2Scalar, 0).fails(Error::kUnknownCommand, "0x00000181"));
}

TEST(status_names_the_command_and_its_offset) {
  Program program(kU55);
  const Status status = program.act(Action::kKernelWait).dma(0, 1000, 1, 0, 32).run();
  CHECK(status.offset == program.here() - 4);
  CHECK(std::string(status.message) ==
        "DMA_START at byte 36: out of bounds: the source reads bytes 1000 to 1031 of region 0, "
        "which has 1024 bytes");
}

TEST(the_last_byte_of_a_region_is_the_limit) {
  for (const NpuConfig npu : {kU55, kU85}) {
    const auto with = [&](Reg48 reg, uint32_t value, uint32_t high = 0) {
      return Program(npu).tensors({2, 3, 20}).set(reg, value, high).copy();
    };
    CHECK(with(Reg48::kOfmBase0, 1024 - 120).run().ok());
    CHECK(with(Reg48::kOfmBase0, 1024 - 119).fails(Error::kOutOfBounds, "OFM writes"));
    CHECK(with(Reg48::kIfmBase0, 1024 - 119).fails(Error::kOutOfBounds, "IFM reads"));
    CHECK(with(Reg48::kOfmStrideY, -512, 0xff).run().ok());
    CHECK(with(Reg48::kOfmStrideY, -513, 0xff).fails(Error::kOutOfBounds, "bytes -1 to"));
  }
}

TEST(a_partial_brick_needs_only_its_own_channels) {
  const auto bricks_at = [](uint32_t base) {
    Program program(kU55);
    program.tensors({1, 2, 20}).set(Reg16::kIfmPrecision, 0x41).set(Reg48::kIfmStrideC, 32);
    return program.set(Reg48::kIfmBase0, base).copy();
  };
  CHECK(bricks_at(1024 - 52).run().ok());
  CHECK(bricks_at(1024 - 51).fails(Error::kOutOfBounds, "IFM"));
}

TEST(the_second_tile_is_checked_before_the_first_is_written) {
  Program program(kU55);
  program.write<int8_t>(kIfmAt, {5, 6});
  program.tensors({2, 1, 1}).set(Reg16::kOfmHeight0, 0).set(Reg48::kOfmBase2, 1024).copy();
  CHECK(program.fails(Error::kOutOfBounds, "OFM"));
  CHECK(program.output_is<int8_t>({0}));
}

TEST(regions_that_are_missing_or_read_only) {
  CHECK(Program(kU55).dma(1, 0, 2, 0, 16).fails(Error::kOutOfBounds, "region 2, which has 0"));
  CHECK(Program(kU55).dma(1, 0, 0, 0, 16).fails(Error::kReadOnlyRegion, "region 0"));
  CHECK(Program(kU85)
            .tensors({1, 1, 1})
            .set(Reg16::kOfmRegion, 0)
            .copy()
            .fails(Error::kReadOnlyRegion, "OFM"));
}

TEST(table_memory) {
  constexpr uint32_t kInternal = 0x103;
  CHECK(Program(kU85).dma(0, 0, kInternal, 1792, 256).run().ok());
  CHECK(Program(kU85).dma(0, 0, kInternal, 1793, 256).fails(Error::kOutOfBounds, "table memory"));
  CHECK(Program(kU55).dma(0, 0, kInternal, 22 * 1024, 256).run().ok());
  CHECK(Program(kU55).dma(0, 0, kInternal, 0, 256).fails(Error::kOutOfBounds, "table memory"));
  Program second_table(kU85);
  second_table.dma(0, 0, kInternal, 0, 256).tensors({1, 1, 1}).set(Reg16::kActivation, 0x24).copy();
  CHECK(second_table.fails(Error::kInvalidOperand, "no DMA has loaded the table at byte 256"));
}

TEST(state_that_no_operation_left) {
  CHECK(Program(kU85)
            .tensors({1, 1, 4})
            .set(Reg16::kAccFormat, 0x10)
            .copy()
            .fails(Error::kInvalidOperand, "kept no accumulators"));
  Program chained(kU85);
  chained.tensors({1, 1, 4}).set(Reg16::kIfmPrecision, 0x8001).elementwise(Mode::kAbs);
  CHECK(chained.fails(Error::kInvalidOperand, "chain buffer 1"));
}

TEST(features_are_refused_by_name) {
  const auto refuses = [](NpuConfig npu, Reg16 reg, uint32_t value, const char* name) {
    return Program(npu).tensors({1, 2, 1}).set(reg, value).copy().fails(Error::kNotModelled, name);
  };
  CHECK(refuses(kU55, Reg16::kActivation, 3, "tanh"));
  CHECK(refuses(kU85, Reg16::kActivation, 11, "sigmoid"));
  CHECK(refuses(kU55, Reg16::kOfmPrecision, 0x4101, "truncating"));
  CHECK(refuses(kU55, Reg16::kAccFormat, 2, "floating-point"));
  CHECK(refuses(kU55, Reg16::kKernelStride, 0x20, "4x4"));
  CHECK(refuses(kU55, Reg16::kIfmWidth0, 0, "split into tiles"));
  CHECK(refuses(kU85, Reg16::kIfmPrecision, 0x4001, "3x1 tiles"));
  for (const NpuConfig npu : {kU55, kU85}) {
    Program program(npu);
    CHECK(program.tensors({1, 1, 1})
              .elementwise(Mode::kLeakyRelu)
              .fails(Error::kNotModelled, "leaky"));
    CHECK(Program(npu)
              .tensors({1, 1, 1})
              .act(Action::kElementwise, 12)
              .fails(Error::kInvalidOperand, "elementwise mode 12 is reserved"));
  }
}

TEST(values_whose_result_is_not_known_are_refused) {
  const auto refuses = [](NpuConfig npu, Mode mode, int32_t a, int32_t b, const char* name) {
    Program program(npu);
    program.write<int32_t>(kIfmAt, {a});
    program.write<int32_t>(kIfm2At, {b});
    return program.tensors({1, 1, 1}, 4, 4).elementwise(mode).fails(Error::kNotModelled, name);
  };
  CHECK(refuses(kU55, Mode::kAdd, INT32_MAX, 1, "overflows 32 bits"));
  CHECK(refuses(kU55, Mode::kShl, 1, 32, "shift"));
  CHECK(refuses(kU85, Mode::kShr, 1, -1, "shift"));
  CHECK(refuses(kU85, Mode::kDiv, 1, 0, "division by zero"));
}

TEST(branches) {
  CHECK(Program(kU85).branch(12).fails(Error::kBadBranch, "byte 12"));
  CHECK(Program(kU85).branch(2).fails(Error::kBadBranch, "byte 2"));
  CHECK(Program(kU85).branch(0).fails(Error::kLimitReached, "more than 1000000 branches"));
}

TEST(work_limit) {
  Program huge(kU55);
  huge.tensors({65536, 65536, 512});
  for (const Reg48 stride : {Reg48::kOfmStrideX, Reg48::kOfmStrideY}) huge.set(stride, 0);
  CHECK(huge.copy().fails(Error::kLimitReached, "max_work"));
}

TEST(corrupt_weights) {
  Program stray = scaling_program(3);
  stray.constants[20] ^= 1;
  CHECK(stray.fails(Error::kCorruptWeights, "padding weight is not zero"));
  CHECK(scaling_program(3)
            .set(Reg48::kWeightLength, 32)
            .act(Action::kDepthwise)
            .fails(Error::kCorruptWeights, "ends early"));
  CHECK(scaling_program(3)
            .tensors({1, 1, 9})
            .act(Action::kDepthwise)
            .fails(Error::kCorruptWeights, "fewer weights"));
}
