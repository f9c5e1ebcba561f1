cmake_minimum_required(VERSION 3.18...3.30)
project(firstword LANGUAGES CXX)

option(FIRSTWORD_WERROR "Treat warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

include(CheckCXXCompilerFlag)
find_package(Threads REQUIRED)

# The compiler may neither fuse nor reorder arithmetic: the bits must not depend on it.
add_library(settings INTERFACE)
target_include_directories(settings INTERFACE csrc)
target_compile_options(settings INTERFACE -ffp-contract=off -fno-fast-math -fno-math-errno
  -Wall -Wextra -Wno-psabi $<$<BOOL:${FIRSTWORD_WERROR}>:-Werror>)

add_library(core STATIC csrc/runtime/cpu.cpp csrc/runtime/pool.cpp csrc/runtime/program.cpp
  csrc/runtime/probe.cpp csrc/runtime/read_tuner.cpp csrc/runtime/sampler.cpp
  csrc/runtime/self_check.cpp csrc/runtime/stages.cpp)
target_link_libraries(core PUBLIC settings Threads::Threads)

function(add_kernels isa header)
  add_library(kernels_${isa} OBJECT csrc/kernels/table.cpp)
  target_link_libraries(kernels_${isa} PRIVATE settings)
  target_compile_definitions(kernels_${isa} PRIVATE
    FW_ISA=${isa} FW_ISA_NAME="${isa}" FW_ISA_HEADER="simd/${header}")
  target_compile_options(kernels_${isa} PRIVATE ${ARGN})
  target_sources(core PRIVATE $<TARGET_OBJECTS:kernels_${isa}>)
endfunction()

add_kernels(scalar scalar.h -DFW_SCALAR -O2)
if(CMAKE_OSX_ARCHITECTURES)
  set(architecture ${CMAKE_OSX_ARCHITECTURES})
else()
  set(architecture ${CMAKE_SYSTEM_PROCESSOR})
endif()
if(architecture MATCHES "x86_64|AMD64|amd64")
  set(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx2 avx2.h ${avx2})
  check_cxx_compiler_flag(-mavx512vnni compiler_has_avx512)
  if(compiler_has_avx512)
    set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
    add_kernels(avx512bw avx512.h ${avx512})
    add_kernels(avx512 avx512.h ${avx512} -mavx512vnni -DFW_VNNI)
    target_compile_definitions(core PRIVATE FW_HAS_AVX512)
  endif()
  check_cxx_compiler_flag(-mavxvnni compiler_has_avxvnni)
  if(compiler_has_avxvnni)
    add_kernels(avxvnni avx2.h ${avx2} -mavxvnni -DFW_VNNI)
    target_compile_definitions(core PRIVATE FW_HAS_AVXVNNI)
  endif()
else()
  add_kernels(neon neon.h -march=armv8.2-a+dotprod)
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_native STABLE_ABI NB_SUPPRESS_WARNINGS csrc/bindings/module.cpp)
target_link_libraries(_native PRIVATE core)
install(TARGETS _native LIBRARY DESTINATION firstword/devices/cpu)
