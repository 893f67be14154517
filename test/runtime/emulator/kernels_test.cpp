// Arithmetic at its edges, with expected values worked out by hand. Random graphs cover the rest.
#include "test/runtime/emulator/program.h"
#include "test/runtime/native/check.h"

using namespace torch_ethosu::emulator;
using namespace torch_ethosu::emulator::testing;
using Mode = ElementwiseMode;

TEST(rounding_modes) {
  // Quarters: -1.5, -0.5, -0.25, 0.25, 0.5 and 1.5. Rounding twice takes 0.25 to 0.5, and on to 1.
  const auto rounds = [](uint32_t mode, const std::vector<int8_t>& expected) {
    Program program(kU85);
    program.write<int8_t>(kIfmAt, {-6, -2, -1, 1, 2, 6});
    program.tensors({1, 1, 6}).set(Reg48::kOfmScale, 1 << 30, mode << 13 | 32).copy();
    return program.run().ok() && program.output_is(expected);
  };
  CHECK(rounds(0, {-2, -1, 0, 1, 1, 2}));
  CHECK(rounds(1, {-1, 0, 0, 0, 1, 2}));
  CHECK(rounds(3, {-2, -1, 0, 0, 1, 2}));
  CHECK(rounds(5, {-2, -1, -1, 0, 0, 1}));
}

TEST(the_u85_wraps_where_the_clamp_is_off) {
  Program program(kU85);
  program.write<int16_t>(kIfmAt, {300, -200});
  CHECK(program.tensors({1, 1, 2}, 2, 1).copy().run().ok() &&
        program.output_is<int8_t>({127, -128}));
  CHECK(program.set(Reg16::kActivation, 0x1000).copy().run().ok());
  CHECK(program.output_is<int8_t>({44, 56}));
}

TEST(a_32_bit_multiply_takes_only_the_shift) {
  for (const NpuConfig npu : {kU55, kU85}) {
    Program program(npu);
    program.write<int32_t>(kIfmAt, {1 << 30});
    program.write<int32_t>(kIfm2At, {-(1 << 20)});
    program.tensors({1, 1, 1}, 4, 4).set(Reg48::kOfmScale, 1 << 30, 25).elementwise(Mode::kMul);
    CHECK(program.run().ok() && program.output_is<int32_t>({-(1 << 25)}));
  }
}

TEST(a_widening_multiply_broadcasts_and_takes_zero_points) {
  for (const NpuConfig npu : {kU55, kU85}) {
    Program program(npu);
    program.write<int8_t>(kIfmAt, {-128, 127, 0, 1, 2, 3, 4, 5});
    program.write<int8_t>(kIfm2At, {-128, 10, 0, 0, -1, 2});
    program.tensors({2, 2, 2}, 1, 4).set(Reg16::kIfmZeroPoint, 127);
    program.set(Reg16::kIfm2Broadcast, kAlongWidth).elementwise(Mode::kMul);
    CHECK(program.run().ok());
    CHECK(program.output_is<int32_t>({32640, 0, 16256, -1260, 125, -248, 123, -244}));
    program.set(Reg16::kIfm2Broadcast, kAlongHeight).elementwise(Mode::kMul);
    CHECK(program.run().ok() && program.output_is<int32_t>({32640, 0, 0, 0, 16000, -1240, 0, 0}));
    program.set(Reg48::kOfmScale, 1, 4).elementwise(Mode::kMul);
    CHECK(program.run().ok() && program.output_is<int32_t>({2040, 0, 0, 0, 1000, -77, 0, 0}));
  }
}

TEST(a_widening_multiply_may_overwrite_its_input) {
  Program program(kU55);
  program.write<int8_t>(kOfmAt, {1, 2, 3, 4});
  program.write<int8_t>(kIfm2At, {5, 6, 7, 8});
  program.tensors({4, 1, 1}, 1, 4).set(Reg48::kIfmBase0, kOfmAt).elementwise(Mode::kMul);
  CHECK(program.run().ok() && program.output_is<int32_t>({5, 12, 21, 32}));
}

TEST(a_sum_over_depth_takes_the_zero_point_from_each_channel) {
  for (const NpuConfig npu : {kU55, kU85}) {
    Program program(npu);
    program.write<int8_t>(kIfmAt, {-128, -128, -128, 1, 2, 127});
    program.tensors({1, 2, 3}, 1, 4).set(Reg16::kIfmZeroPoint, 5).set(Reg16::kOfmDepth, 0);
    program.set(Reg48::kOfmStrideX, 4).act(Action::kPool, 2);
    CHECK(program.run().ok() && program.output_is<int32_t>({-399, 115}));
  }
}

TEST(an_output_may_overwrite_its_input) {
  Program program(kU55);
  program.write<int8_t>(kOfmAt, {1, 2, 3, 4});
  program.tensors({4, 1, 1}).set(Reg48::kIfmBase0, kOfmAt);
  program.set(Reg48::kOfmBase0, kOfmAt + 3).set(Reg48::kOfmStrideY, -1).copy();
  CHECK(program.run().ok() && program.output_is<int8_t>({4, 3, 2, 1}));
}

TEST(a_kept_maximum_survives_a_window_of_padding) {
  Program program(kU85);
  program.write<int8_t>(kIfmAt, {-100});
  program.tensors({1, 1, 1}).set(Reg16::kAccFormat, 0x40).act(Action::kPool, 0);
  program.set(Reg16::kAccFormat, 0x10).set(Reg16::kPadTop, 1).act(Action::kPool, 0);
  CHECK(program.run().ok() && program.output_is<int8_t>({-100}));
}

TEST(sums_of_16_bit_products_pass_32_bits) {
  Program program(kU85);
  program.write(kIfmAt, std::vector<int16_t>(64, INT16_MIN));
  program.write(kIfm2At, std::vector<int16_t>(64, INT16_MIN));
  program.tensors({1, 1, 1}, 2, 4).set(Reg16::kIfmDepth, 63).set(Reg16::kAccFormat, 1);
  program.set(Reg48::kOfmScale, 1, 16).act(Action::kConv, 1);
  CHECK(program.run().ok() && program.output_is<int32_t>({1 << 20}));
}

TEST(a_gather_skips_indices_out_of_range) {
  Program program(kU85);
  program.write<int8_t>(kIfmAt, {10, 11, 12, 13});
  program.write<int32_t>(kIfm2At, {2, 3, -1, 0});
  program.set(Reg16::kDmaIndexRegion, 1).set(Reg48::kDmaIndex, kIfm2At).set(Reg48::kDmaIndexMax, 2);
  program.set(Reg48::kDmaSourceStride0, 1).set(Reg48::kDmaDestinationStride0, 1);
  program.set(Reg16::kDmaSize0, 4).dma(0xa01, kIfmAt, 1, kOfmAt, 1);
  CHECK(program.run().ok() && program.output_is<int8_t>({12, 0, 0, 10}));
}

TEST(a_loop_may_take_exactly_the_branch_limit) {
  // Halves 7 in place while the result is odd: 3, 1, 0.
  Program program(kU85);
  program.tensors({1, 1, 1}).set(Reg48::kIfmBase0, kOfmAt).set(Reg48::kOfmScale, 1, 5 << 13 | 1);
  const uint32_t top = program.here();
  program.copy().branch(top, /*conditional=*/true);
  Limits limits;
  for (limits.max_branches = 1; limits.max_branches <= 2; ++limits.max_branches) {
    program.write<int8_t>(kOfmAt, {7});
    CHECK(program.run(limits).ok() == (limits.max_branches == 2));
  }
  CHECK(program.output_is<int8_t>({0}));
}
