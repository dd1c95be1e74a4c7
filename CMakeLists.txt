cmake_minimum_required(VERSION 3.18)
project(truetoken LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(TRUETOKEN_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# Same bits: the compiler may neither fuse nor reorder floating-point operations on its own.
add_compile_options(-ffp-contract=off -fno-fast-math -fno-math-errno -Wno-psabi)
if(TRUETOKEN_SANITIZE)
  add_compile_options(-fsanitize=${TRUETOKEN_SANITIZE} -fno-sanitize-recover=all -g)
  add_link_options(-fsanitize=${TRUETOKEN_SANITIZE})
endif()

file(GLOB sources CONFIGURE_DEPENDS
  csrc/*.cpp csrc/bindings/*.cpp csrc/ops/*.cpp csrc/runtime/*.cpp csrc/weights/*.cpp)
nanobind_add_module(_native NOMINSIZE NOSTRIP ${sources})
target_include_directories(_native PRIVATE csrc)
target_compile_options(_native PRIVATE -Wall -Wextra)
target_link_libraries(_native PRIVATE Threads::Threads)

# One source, compiled once for each instruction set.
function(add_kernel_set name lanes)
  add_library(${name} OBJECT csrc/isa/kernel_set.cpp csrc/isa/matmul_set.cpp)
  target_include_directories(${name} PRIVATE csrc)
  target_compile_definitions(${name} PRIVATE TT_SET=${name} TT_LANES=${lanes})
  target_compile_options(${name} PRIVATE -Wall -Wextra ${ARGN})
  # Otherwise GCC moves some of a tile's sums between registers in its inner loop.
  target_compile_options(${name} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-tree-coalesce-vars>)
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_kernel_set(portable 4)
add_kernel_set(wide 16 -O1)  # AVX-512's tiling in plain C++, so that any CPU can test it
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernel_set(avx2 8 -mavx2 -mfma -mf16c -mprfchw)
  add_kernel_set(avx512 16 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c -mprfchw)
else()
  add_kernel_set(plain8 8 -O1)  # AVX2's panels in plain C++, since a GPU takes that width
endif()

install(TARGETS _native LIBRARY DESTINATION truetoken/kernels)
# The CUDA kernels are compiled where they run.
install(DIRECTORY csrc/common csrc/cuda DESTINATION truetoken/kernels/csrc)
