# A project of its own, which uses an installed Ridgeline.
cmake_minimum_required(VERSION 3.25)
project(ridgeline_examples LANGUAGES CXX)

find_package(ridgeline 0.1 REQUIRED)

foreach(name norm profile row_norm sparse weight_norm)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE ridgeline::ridgeline)
endforeach()
