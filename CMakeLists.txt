# Compiles every Triton kernel ahead of time. Needs a Python with torch and triton, and no GPU.
cmake_minimum_required(VERSION 3.25)
project(fastadv_kernels LANGUAGES NONE)

find_package(Python 3.14 REQUIRED COMPONENTS Interpreter)
enable_testing()

set(FASTADV_ARCHITECTURES 80 90 100 CACHE STRING "Compute capabilities to compile for")
file(GLOB kernel_sources CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/kernels/fastadv_kernels/*.py")
set(ahead_of_time
    "${CMAKE_COMMAND}" -E env --unset=TRITON_INTERPRET "PYTHONPATH=${PROJECT_SOURCE_DIR}/kernels"
    "${Python_EXECUTABLE}" -m fastadv_kernels.ahead_of_time)

foreach(architecture IN LISTS FASTADV_ARCHITECTURES)
  set(cubin_directory "${PROJECT_BINARY_DIR}/cubin/sm_${architecture}")
  add_custom_command(
    OUTPUT "${cubin_directory}.built"
    COMMAND ${ahead_of_time} "${cubin_directory}" --build ${architecture}
    COMMAND "${CMAKE_COMMAND}" -E touch "${cubin_directory}.built"
    DEPENDS ${kernel_sources}
    COMMENT "Compiling the Triton kernels for sm_${architecture}"
    VERBATIM)
  add_custom_target(sm_${architecture} ALL DEPENDS "${cubin_directory}.built")
  add_test(NAME no_spills_sm_${architecture} COMMAND ${ahead_of_time} "${cubin_directory}")
endforeach()
