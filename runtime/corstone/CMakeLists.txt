# Firmware for QEMU and the Corstone FVPs. qemu.elf, corstone300.elf and corstone320.elf each run one
# delegate's payload. qemu.o and so on are the same code, to link with a generated library.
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
  add_library(${name}_code OBJECT
    job.cpp library_job.cpp payload_job.cpp record.cpp semihosting.cpp startup.cpp ${npu_source})
  target_compile_definitions(${name}_code PRIVATE CORSTONE=${board})
  target_compile_options(${name}_code PRIVATE -Wall -Wextra)
  target_link_libraries(${name}_code PUBLIC torch_ethosu_inference ${driver})

  add_executable(${name})
  set_target_properties(${name} PROPERTIES
    SUFFIX .elf
    LINK_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/corstone${board}.ld;${CMAKE_CURRENT_SOURCE_DIR}/sections.ld")
  target_link_libraries(${name} PRIVATE ${name}_code)
  target_link_options(${name} PRIVATE -nostartfiles --specs=nosys.specs
    "-T${CMAKE_CURRENT_SOURCE_DIR}/corstone${board}.ld" "-T${CMAKE_CURRENT_SOURCE_DIR}/sections.ld")

  add_executable(${name}_object)
  set_target_properties(${name}_object PROPERTIES OUTPUT_NAME ${name} SUFFIX .o)
  target_link_libraries(${name}_object PRIVATE ${name}_code)
  target_link_options(${name}_object PRIVATE -r -nostdlib LINKER:--no-gc-sections)
endfunction()

add_firmware(qemu 300 emulated_npu.cpp torch_ethosu_emulated_driver)
add_firmware(corstone300 300 real_npu.cpp torch_ethosu_driver)
add_firmware(corstone320 320 real_npu.cpp torch_ethosu_driver)
