# The runtime's libraries. To use them in firmware, add this folder to your own build, with
# add_subdirectory; see docs/porting.md. Only what you link is compiled.
cmake_minimum_required(VERSION 3.20)

get_filename_component(TORCH_ETHOSU_ROOT "${CMAKE_CURRENT_SOURCE_DIR}" DIRECTORY)

option(TORCH_ETHOSU_PER_BUFFER_CACHE_HOOKS
       "Call the cache hooks with a pointer and a size, as Arm's driver did before April 2025" OFF)

# A library that can run on the device: no exceptions, RTTI or heap.
function(torch_ethosu_device_library name)
  add_library(${name} STATIC EXCLUDE_FROM_ALL ${ARGN})
  target_include_directories(${name} PUBLIC "${TORCH_ETHOSU_ROOT}")
  target_compile_features(${name} PUBLIC cxx_std_17)
  target_compile_options(${name} PRIVATE -Wall -Wextra -fno-exceptions -ffunction-sections
                                         -fdata-sections)
  # On a host, UBSan checks virtual calls by their RTTI.
  if(CMAKE_CROSSCOMPILING)
    target_compile_options(${name} PRIVATE -fno-rtti)
  endif()
endfunction()

add_subdirectory(emulator EXCLUDE_FROM_ALL)

torch_ethosu_device_library(torch_ethosu_payload core/cop.cpp core/payload.cpp core/status.cpp)

# Leaves the driver's functions open: link one of the two drivers below after it, or Arm's.
torch_ethosu_device_library(torch_ethosu_inference core/inference.cpp)
target_link_libraries(torch_ethosu_inference PUBLIC torch_ethosu_payload)

torch_ethosu_device_library(torch_ethosu_driver driver/driver.cpp driver/mmio_bus.cpp)
target_include_directories(torch_ethosu_driver INTERFACE driver)
target_link_libraries(torch_ethosu_driver PUBLIC torch_ethosu_payload)
if(TORCH_ETHOSU_PER_BUFFER_CACHE_HOOKS)
  target_compile_definitions(torch_ethosu_driver PUBLIC ETHOSU_PER_BUFFER_CACHE_HOOKS)
endif()

torch_ethosu_device_library(torch_ethosu_emulated_driver driver/driver.cpp driver/emulated_npu.cpp)
target_link_libraries(torch_ethosu_emulated_driver PUBLIC torch_ethosu_payload ethosu_emulator)

# The delegate takes its headers and flags from ExecuTorch's own target.
if(TARGET executorch_core)
  torch_ethosu_device_library(torch_ethosu_delegate delegate/delegate.cpp delegate/board.cpp)
  target_link_libraries(torch_ethosu_delegate PUBLIC torch_ethosu_inference executorch_core)
  # ExecuTorch's option may define this only for its own folders.
  if(EXECUTORCH_ENABLE_EVENT_TRACER)
    target_compile_definitions(torch_ethosu_delegate PRIVATE ET_EVENT_TRACER_ENABLED)
  endif()
  if(APPLE)
    target_link_options(torch_ethosu_delegate INTERFACE LINKER:-u,_torch_ethosu_delegate_registered)
  else()
    target_link_options(torch_ethosu_delegate INTERFACE LINKER:-u,torch_ethosu_delegate_registered)
  endif()
endif()
