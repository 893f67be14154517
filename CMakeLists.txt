# Builds libtorch_ethosu, which the Python package loads, and on request the C++ tests.
# The firmware is a project of its own, in runtime/corstone.
cmake_minimum_required(VERSION 3.20)
project(torch_ethosu LANGUAGES CXX)

option(TORCH_ETHOSU_TESTS "Build the C++ tests" OFF)
option(TORCH_ETHOSU_SANITIZE "Build everything with ASan and UBSan" OFF)
option(TORCH_ETHOSU_FUZZ "Also build the libFuzzer targets (needs clang)" OFF)
set(EXECUTORCH_WHEEL "" CACHE PATH "The installed executorch package, for the delegate's tests")

# Where git checks out links as text files, the wheel would silently lack these folders.
if(SKBUILD)
  foreach(folder backends examples passes quantizer runtime scripts)
    if(NOT IS_DIRECTORY "${PROJECT_SOURCE_DIR}/src/torch_ethosu/${folder}")
      message(FATAL_ERROR "src/torch_ethosu/${folder} should be a link to a folder. "
                          "Clone again with: git clone -c core.symlinks=true")
    endif()
  endforeach()
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

if(TORCH_ETHOSU_SANITIZE OR TORCH_ETHOSU_FUZZ)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=address,undefined)
endif()
if(TORCH_ETHOSU_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()

if(TORCH_ETHOSU_TESTS AND EXECUTORCH_WHEEL)
  include(test/runtime/native/executorch_wheel.cmake)
endif()
add_subdirectory(runtime)

add_library(torch_ethosu SHARED runtime/host/c_api.cpp runtime/host/c_api_commands.cpp)
target_compile_options(torch_ethosu PRIVATE -Wall -Wextra)
target_link_libraries(torch_ethosu PRIVATE torch_ethosu_inference torch_ethosu_emulated_driver)
target_include_directories(torch_ethosu INTERFACE "${PROJECT_SOURCE_DIR}")
install(TARGETS torch_ethosu LIBRARY DESTINATION torch_ethosu/lib)

if(TORCH_ETHOSU_TESTS)
  enable_testing()
  add_subdirectory(test/runtime/native)
  add_subdirectory(test/runtime/emulator)
endif()
