cmake_minimum_required(VERSION 3.22)
project(moeray LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# Slowest first. Each has a header in kernels/csrc/isa, a check in isas.cpp and its flags here.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(MOERAY_ISAS portable avx2 avx_vnni avx512 CACHE STRING "The instruction sets to build")
else()
  set(MOERAY_ISAS portable CACHE STRING "The instruction sets to build")
endif()
set(flags_avx2 -mavx2 -mfma -mf16c)
set(flags_avx_vnni ${flags_avx2} -mavxvnni)
set(flags_avx512 ${flags_avx2} -mavx512f -mavx512bw -mavx512vl -mavx512dq -mavx512vnni)

set(csrc ${PROJECT_SOURCE_DIR}/kernels/csrc)
include_directories(${csrc} ${PROJECT_BINARY_DIR})
# Fused multiply-adds are written out, so that every form of a loop rounds alike.
add_compile_options(-ffp-contract=off -fno-math-errno -Wall -Wno-psabi)

set(built "")
foreach(isa IN LISTS MOERAY_ISAS)
  add_library(${isa} OBJECT ${csrc}/target.cpp)
  target_compile_options(${isa} PRIVATE ${flags_${isa}} -O2)
  target_compile_definitions(${isa} PRIVATE MOERAY_ISA=${isa})
  string(APPEND built " ISA(${isa}, ${isa})")
endforeach()
file(CONFIGURE OUTPUT built_isas.h CONTENT "#define MOERAY_BUILT(ISA)${built}\n")

file(GLOB core_sources CONFIGURE_DEPENDS ${csrc}/*.cpp)
list(REMOVE_ITEM core_sources ${csrc}/target.cpp)
find_package(Threads REQUIRED)
add_library(core STATIC ${core_sources})
target_link_libraries(core PRIVATE ${MOERAY_ISAS} PUBLIC Threads::Threads)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)
file(GLOB binding_sources CONFIGURE_DEPENDS ${csrc}/bindings/*.cpp)
nanobind_add_module(_native NOSTRIP ${binding_sources})
target_link_libraries(_native PRIVATE core)
install(TARGETS _native LIBRARY DESTINATION moeray/kernels)
