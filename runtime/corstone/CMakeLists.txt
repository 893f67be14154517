# Firmware that runs one delegate payload: qemu.elf, corstone300.elf and corstone320.elf.
cmake_minimum_required(VERSION 3.20)
set(CMAKE_TOOLCHAIN_FILE "${CMAKE_CURRENT_SOURCE_DIR}/cortex-m55.cmake" CACHE FILEPATH "")
set(CMAKE_BUILD_TYPE Release CACHE STRING "")
project(torch_ethosu_corstone LANGUAGES CXX)

# GCC for Arm makes int32_t a long, which templates such as std::min tell from int. Make it an int,
# as on the hosts for which the emulator is written. The two have the same size and ABI.
add_compile_options(-U__INT32_TYPE__ -D__INT32_TYPE__=int
                    -U__UINT32_TYPE__ -D__UINT32_TYPE__=unsigned)

add_subdirectory(.. runtime)
set_target_properties(ethosu_emulator PROPERTIES POSITION_INDEPENDENT_CODE OFF)

function(add_firmware name board npu_source driver)
  add_executable(${name} main.cpp record.cpp semihosting.cpp startup.cpp ${npu_source})
  set_target_properties(${name} PROPERTIES
    SUFFIX .elf
    LINK_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/corstone${board}.ld;${CMAKE_CURRENT_SOURCE_DIR}/sections.ld")
  target_compile_definitions(${name} PRIVATE CORSTONE=${board})
  target_compile_options(${name} PRIVATE -Wall -Wextra)
  target_link_libraries(${name} PRIVATE torch_ethosu_inference ${driver})
  target_link_options(${name} PRIVATE -nostartfiles --specs=nosys.specs
    "-T${CMAKE_CURRENT_SOURCE_DIR}/corstone${board}.ld" "-T${CMAKE_CURRENT_SOURCE_DIR}/sections.ld")
endfunction()

add_firmware(qemu 300 emulated_npu.cpp torch_ethosu_emulated_driver)
add_firmware(corstone300 300 real_npu.cpp torch_ethosu_driver)
add_firmware(corstone320 320 real_npu.cpp torch_ethosu_driver)
