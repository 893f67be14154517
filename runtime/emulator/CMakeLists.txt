# The command-stream emulator. It depends on nothing but the C library, on hosts and on Cortex-M.
add_library(ethosu_emulator STATIC
  emulator.cpp
)
target_include_directories(ethosu_emulator PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}/../..")
target_compile_features(ethosu_emulator PUBLIC cxx_std_17)
target_compile_options(ethosu_emulator PRIVATE -Wall -Wextra -fno-exceptions)
set_target_properties(ethosu_emulator PROPERTIES POSITION_INDEPENDENT_CODE ON)
