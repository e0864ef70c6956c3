# Adds the CPU kernels to ridgeline_objects, compiled once for each instruction set.

# Without contraction, backward recomputes the very bits that forward saw.
set(arithmetic -ffp-contract=off -fno-math-errno -fno-trapping-math -fopenmp-simd)
target_compile_options(ridgeline_objects PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${arithmetic}>")

set(isas baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND isas avx2 avx512)
  set(avx2_flags -mavx2 -mfma -mf16c -mbmi2)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()

# Of an inline function's copies the linker keeps the first. So these are archives, which come after
# all objects, and from the narrowest up: no caller gets a copy with instructions that it lacks.
foreach(isa IN LISTS isas)
  add_library(ridgeline_${isa} STATIC src/norm/cpu/kernels.cpp src/sparse/cpu/kernels.cpp
    src/row_norm/cpu/kernels.cpp src/frozen_norm/cpu_kernels.cpp)
  target_include_directories(ridgeline_${isa} PRIVATE include src)
  target_compile_definitions(ridgeline_${isa} PRIVATE RIDGELINE_ISA=${isa})
  target_compile_options(ridgeline_${isa} PRIVATE ${arithmetic} ${${isa}_flags})
  if(RIDGELINE_SANITIZE)  # watching each vector's scope would double the time to compile
    target_compile_options(ridgeline_${isa} PRIVATE -fno-sanitize-address-use-after-scope)
  endif()
  list(APPEND RIDGELINE_CPU_KERNELS ridgeline_${isa})
endforeach()
target_link_libraries(ridgeline_objects PUBLIC ${RIDGELINE_CPU_KERNELS})

# Each binary compiles this itself, and gets OpenMP's threads if it links OpenMP.
target_sources(ridgeline_objects INTERFACE ${PROJECT_SOURCE_DIR}/src/cpu/default_threads.cpp)
find_package(OpenMP COMPONENTS CXX)
if(NOT OpenMP_CXX_FOUND AND NOT RIDGELINE_PYTHON)
  message(WARNING "OpenMP was not found: without a ThreadPool, CPU kernels will use one thread.")
endif()
