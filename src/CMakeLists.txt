file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
add_library(kvferry_objects OBJECT ${sources})
target_include_directories(kvferry_objects PRIVATE . ../include)
target_compile_options(kvferry_objects PRIVATE -fno-semantic-interposition)
kvf_embed_kernels(kvferry_objects kvf_cuda_image accel/cuda/kernels.cu)
kvf_embed_kernels(kvferry_objects kvf_cuda_packing_image accel/cuda/packing.cu)

set(dependencies Threads::Threads ${CMAKE_DL_LIBS})

# The static archive is preferred, so that one binary runs where liburing is not installed.
find_library(KVF_URING_LIBRARY NAMES liburing.a uring)
find_path(KVF_URING_INCLUDE liburing.h)
if(KVF_URING_LIBRARY AND KVF_URING_INCLUDE)
  target_compile_definitions(kvferry_objects PRIVATE KVF_HAVE_URING)
  target_include_directories(kvferry_objects SYSTEM PRIVATE ${KVF_URING_INCLUDE})
  list(APPEND dependencies ${KVF_URING_LIBRARY})
else()
  message(STATUS "kvferry: no io_uring back end (liburing is missing)")
endif()

# The store hashes with xxHash, from its header alone, and with libmd's SHA-256.
find_path(KVF_XXHASH_INCLUDE xxh3.h)
find_library(KVF_MD_LIBRARY NAMES libmd.a md)
find_path(KVF_MD_INCLUDE sha2.h)
if(KVF_XXHASH_INCLUDE AND KVF_MD_LIBRARY AND KVF_MD_INCLUDE)
  set(KVF_HAVE_STORE ON PARENT_SCOPE)
  target_compile_definitions(kvferry_objects PRIVATE KVF_HAVE_DIGESTS)
  target_include_directories(kvferry_objects SYSTEM PRIVATE ${KVF_XXHASH_INCLUDE} ${KVF_MD_INCLUDE})
  list(APPEND dependencies ${KVF_MD_LIBRARY})
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    set_source_files_properties(store/digest_avx2.c PROPERTIES COMPILE_OPTIONS "-mavx2;-O3")
  endif()
else()
  message(STATUS "kvferry: no store (xxHash 0.8 or libmd is missing)")
endif()

add_library(kvferry SHARED $<TARGET_OBJECTS:kvferry_objects>)
add_library(kvferry_static STATIC $<TARGET_OBJECTS:kvferry_objects>)
foreach(library kvferry kvferry_static)
  add_library(kvferry::${library} ALIAS ${library})
  target_link_libraries(${library} PRIVATE ${dependencies})
  target_include_directories(${library} INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                                  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  set_target_properties(
    ${library} PROPERTIES OUTPUT_NAME kvferry LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
                          ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endforeach()

set(exports ${CMAKE_CURRENT_SOURCE_DIR}/kvferry.map)
set_target_properties(kvferry PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0 LINK_DEPENDS ${exports})
target_link_options(kvferry PRIVATE LINKER:--version-script=${exports})
