cmake_minimum_required(VERSION 3.22)
project(moeray LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# Slowest first. Each has a header in kernels/csrc/isa, a check in core/isas.cpp and its flags here.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(MOERAY_ISAS portable avx2 avx_vnni avx512 avx512_bf16 amx CACHE STRING "What to build")
else()
  set(MOERAY_ISAS portable CACHE STRING "What to build")
endif()
set(flags_avx2 -mavx2 -mfma -mf16c)
set(flags_avx_vnni ${flags_avx2} -mavxvnni)
set(flags_avx512 ${flags_avx2} -mavx512f -mavx512bw -mavx512vl -mavx512dq -mavx512vnni)
set(flags_avx512_bf16 ${flags_avx512} -mavx512bf16)
set(flags_amx ${flags_avx512_bf16} -mamx-tile -mamx-int8 -mamx-bf16)
set(tile_isas avx512_bf16 amx)

set(csrc ${PROJECT_SOURCE_DIR}/kernels/csrc)
include_directories(${csrc} ${PROJECT_BINARY_DIR})
# Fused multiply-adds are written out, so that every form of a loop rounds alike.
add_compile_options(-ffp-contract=off -fno-math-errno -Wall -Wno-psabi)
# gcc 12 finds thousands of these in its own AVX-512 headers.
add_compile_options(-Wno-uninitialized $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)

set(built "")
foreach(name IN LISTS MOERAY_ISAS)
  # Tests also build ISA_emulated, which runs on AVX2.
  string(REGEX MATCH "_emulated$" emulated ${name})
  string(REGEX REPLACE "_emulated$" "" isa ${name})
  if(isa IN_LIST tile_isas)
    add_library(${name} OBJECT ${csrc}/targets/tiles.cpp)
  else()
    add_library(${name} OBJECT ${csrc}/targets/vectors.cpp)
  endif()
  target_compile_definitions(${name} PRIVATE
    MOERAY_ISA=${name} MOERAY_ISA_HEADER="isa/${isa}.h" MOERAY_VECTORS=avx512${emulated})
  target_compile_options(${name} PRIVATE -fno-strict-aliasing)
  if(emulated)
    target_compile_options(${name} PRIVATE ${flags_avx2}
      -include ${PROJECT_SOURCE_DIR}/tests/kernels/native/emulation.h)
    string(APPEND built " ISA(${name}, avx2)")
  else()
    target_compile_options(${name} PRIVATE ${flags_${isa}} $<$<CONFIG:Release>:-O2>)
    string(APPEND built " ISA(${name}, ${isa})")
  endif()
endforeach()
file(CONFIGURE OUTPUT built_isas.h CONTENT "#define MOERAY_BUILT(ISA)${built}\n")

file(GLOB core_sources CONFIGURE_DEPENDS ${csrc}/*/*.cpp)
list(FILTER core_sources EXCLUDE REGEX "/(bindings|targets)/[^/]+$")
find_package(Threads REQUIRED)
add_library(core STATIC ${core_sources})
target_link_libraries(core PRIVATE ${MOERAY_ISAS} PUBLIC Threads::Threads)

if(MOERAY_TEST_PROGRAM)  # instead of the Python module
  add_executable(test_program ${MOERAY_TEST_PROGRAM})
  target_link_libraries(test_program PRIVATE core)
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)
file(GLOB binding_sources CONFIGURE_DEPENDS ${csrc}/bindings/*.cpp)
nanobind_add_module(_native NOSTRIP ${binding_sources})
target_link_libraries(_native PRIVATE core)
install(TARGETS _native LIBRARY DESTINATION moeray/kernels)
