# The folder to put in LD_LIBRARY_PATH for a run against the fake driver.
set(KVF_FAKE_CUDA_DIR ${PROJECT_BINARY_DIR}/fake_cuda)

file(GLOB parts CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(part ${parts})
  get_filename_component(part ${part} DIRECTORY)
  add_subdirectory(${part})
endforeach()
