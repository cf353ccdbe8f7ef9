# Defines kvferry::kvferry (shared) and kvferry::kvferry_static.
include(CMakeFindDependencyMacro)
find_dependency(Threads)
include(${CMAKE_CURRENT_LIST_DIR}/kvferry-targets.cmake)
