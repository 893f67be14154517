# Stands in for the `executorch_core` target of an ExecuTorch source build, from the wheel that is
# installed at EXECUTORCH_WHEEL. For the device, the wheel has only headers.
add_library(executorch_core INTERFACE IMPORTED)
target_include_directories(executorch_core INTERFACE
  "${EXECUTORCH_WHEEL}/include"
  "${EXECUTORCH_WHEEL}/include/executorch/runtime/core/portable_type/c10")
target_compile_definitions(executorch_core INTERFACE C10_USING_CUSTOM_GENERATED_MACROS)
if(NOT CMAKE_CROSSCOMPILING)
  set(EXECUTORCH_ENABLE_EVENT_TRACER ON) # as in the wheel's library
  target_link_libraries(executorch_core INTERFACE
    "${EXECUTORCH_WHEEL}/lib/libexecutorch${CMAKE_SHARED_LIBRARY_SUFFIX}")
endif()
