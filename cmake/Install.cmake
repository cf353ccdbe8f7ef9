# The wheel gets the command. Any other install also gets the libraries, the headers, a pkg-config
# file and a CMake package, all of which can be moved to another prefix.

if(SKBUILD)
  set(command_folder ${SKBUILD_SCRIPTS_DIR})
else()
  set(command_folder ${CMAKE_INSTALL_BINDIR})
endif()
if(TARGET kvferry_cli)
  install(TARGETS kvferry_cli DESTINATION ${command_folder})
endif()
if(SKBUILD)
  return()
endif()

include(CMakePackageConfigHelpers)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/kvferry)

install(TARGETS kvferry kvferry_static EXPORT kvferry)
install(DIRECTORY include/ TYPE INCLUDE)
install(EXPORT kvferry NAMESPACE kvferry:: FILE kvferry-targets.cmake DESTINATION ${package_folder})
write_basic_package_version_file(kvferry-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/kvferry-config.cmake ${PROJECT_BINARY_DIR}/kvferry-config-version.cmake
        DESTINATION ${package_folder})

file(RELATIVE_PATH KVF_PC_TO_INCLUDES ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/kvferry.pc.in kvferry.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/kvferry.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
