# Stages the importable package in the build tree: put <build>/python on PYTHONPATH.
# A sanitized module cannot load into a plain interpreter.
if(NOT KVF_PYTHON OR KVF_SANITIZE)
  return()
endif()
find_package(Python 3.10 COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  message(FATAL_ERROR "kvferry: the Python package needs the headers of Python 3.10 or later "
                      "(python3-dev). -DKVF_PYTHON=OFF builds the C library and the command alone.")
endif()

set(stage ${CMAKE_CURRENT_BINARY_DIR}/kvferry)
file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/kvferry
     kvferry/*.py kvferry/*.pyi kvferry/py.typed)
foreach(module ${modules})
  add_custom_command(
    OUTPUT ${stage}/${module}
    COMMAND ${CMAKE_COMMAND} -E copy ${CMAKE_CURRENT_SOURCE_DIR}/kvferry/${module} ${stage}/${module}
    DEPENDS kvferry/${module}
    VERBATIM)
  list(APPEND staged ${stage}/${module})
endforeach()
add_custom_target(kvferry_python_modules DEPENDS ${staged})

file(GLOB sources CONFIGURE_DEPENDS binding/*.c)
add_library(kvferry_python MODULE ${sources})
add_dependencies(kvferry_python kvferry_python_modules)
target_compile_definitions(kvferry_python PRIVATE Py_LIMITED_API=0x030A0000)
target_include_directories(kvferry_python PRIVATE ../src)
target_link_libraries(kvferry_python PRIVATE kvferry_static Python::Module)
target_link_options(kvferry_python PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(
  kvferry_python PROPERTIES OUTPUT_NAME _native PREFIX "" SUFFIX .abi3.so
                            LIBRARY_OUTPUT_DIRECTORY ${stage} C_VISIBILITY_PRESET hidden)

if(SKBUILD)
  install(TARGETS kvferry_python DESTINATION kvferry)
endif()
