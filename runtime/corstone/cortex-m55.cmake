# A toolchain for the Cortex-M55. Its code also runs on the Corstone-320's Cortex-M85, which has the
# same architecture and which GCC 12 does not know.
set(CMAKE_SYSTEM_NAME Generic)
set(CMAKE_SYSTEM_PROCESSOR arm)
set(CMAKE_CXX_COMPILER arm-none-eabi-g++)
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
# Set in the cache, so that the host's CXXFLAGS and LDFLAGS stay out.
set(CMAKE_CXX_FLAGS
    "-mcpu=cortex-m55 -mthumb -mfloat-abi=hard -fno-exceptions -fno-rtti -fno-threadsafe-statics \
-ffunction-sections -fdata-sections -Wno-psabi" CACHE STRING "")
set(CMAKE_EXE_LINKER_FLAGS "-Wl,--gc-sections" CACHE STRING "")
