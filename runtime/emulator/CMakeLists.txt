# The command-stream emulator. It depends on nothing but the C library, on hosts and on Cortex-M.
add_library(ethosu_emulator STATIC
  allocator.cpp
  command_reader.cpp
  decode.cpp
  decode_u55.cpp
  decode_u85.cpp
  dma.cpp
  elementwise.cpp
  emulator.cpp
  execute.cpp
  fault.cpp
  feature_map.cpp
  footprint.cpp
  hazards.cpp
  machine.cpp
  output_stage.cpp
  pool.cpp
  products.cpp
  registers.cpp
  resize.cpp
  weight_cache.cpp
  weight_codec.cpp
  weight_order.cpp
  weights.cpp
  widening_multiply.cpp
)
target_include_directories(ethosu_emulator PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}/../..")
target_compile_features(ethosu_emulator PUBLIC cxx_std_17)
target_compile_options(ethosu_emulator PRIVATE -Wall -Wextra -fno-exceptions)
set_target_properties(ethosu_emulator PROPERTIES POSITION_INDEPENDENT_CODE ON)
# The inner loops rely on the vectorizer, which GCC holds back below -O3.
target_compile_options(ethosu_emulator PRIVATE "$<$<CONFIG:Release,RelWithDebInfo>:-O3>")
# This one interleaves a depthwise convolution's taps, and the result no longer vectorizes.
target_compile_options(ethosu_emulator PRIVATE "$<$<CXX_COMPILER_ID:GNU>:-fno-loop-unroll-and-jam>")
