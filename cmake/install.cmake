# The package for find_package(ridgeline). All that the library links is private to it.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(component COMPONENT cpp)
if(RIDGELINE_PYTHON)  # a wheel has its own layout
  list(APPEND component EXCLUDE_FROM_ALL)
endif()
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/ridgeline)

install(TARGETS ridgeline EXPORT ridgeline ${component}
  INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/ TYPE INCLUDE ${component})
install(EXPORT ridgeline NAMESPACE ridgeline:: FILE ridgelineConfig.cmake
  DESTINATION ${package_folder} ${component})
write_basic_package_version_file(ridgelineConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/ridgelineConfigVersion.cmake
  DESTINATION ${package_folder} ${component})
