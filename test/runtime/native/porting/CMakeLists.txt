# Adds the delegate to an application as docs/porting.md says, to show that it cross-compiles and to
# measure it. ExecuTorch's own functions stay undefined: the wheel has no library for the device.
cmake_minimum_required(VERSION 3.20)
set(RUNTIME "${CMAKE_CURRENT_SOURCE_DIR}/../../../../runtime")
set(CMAKE_TOOLCHAIN_FILE "${RUNTIME}/corstone/cortex-m55.cmake")
set(CMAKE_BUILD_TYPE MinSizeRel CACHE STRING "")
project(application LANGUAGES CXX)

include(../executorch_wheel.cmake)
add_subdirectory("${RUNTIME}" torch_ethosu)

add_executable(application application.cpp)
target_link_libraries(application PRIVATE torch_ethosu_delegate torch_ethosu_driver)
target_link_options(application PRIVATE -nostartfiles --specs=nosys.specs
  LINKER:--entry=start_npu,-u,npu_interrupt,--unresolved-symbols=ignore-all,--emit-relocs)
