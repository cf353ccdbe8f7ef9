# Two runtimes, each in the folder to put in LD_LIBRARY_PATH. The old one has the older name, and
# lacks the calls that came with CANN 8.3 or later.
foreach(fake fake_ascend fake_ascend_old)
  add_library(${fake} SHARED context.c copy.c memory.c stream.c)
  target_link_libraries(${fake} PRIVATE fake_device)
  target_include_directories(${fake} PRIVATE ${PROJECT_SOURCE_DIR}/include)
  set_target_properties(${fake} PROPERTIES OUTPUT_NAME acl_rt C_VISIBILITY_PRESET hidden
                                           LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${fake})
  file(WRITE ${PROJECT_BINARY_DIR}/${fake}/libcuda.so.1 "") # or a real GPU would come first
endforeach()
target_compile_definitions(fake_ascend_old PRIVATE FAKE_ASCEND_OLD)
set_target_properties(fake_ascend_old PROPERTIES OUTPUT_NAME ascendcl)
