# Compiles CUDA kernels to a fat binary and embeds it, so that nothing links the CUDA runtime.

option(KVF_KERNELS "Embed the CUDA kernels when nvcc is found" ON)
find_program(KVF_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)

if(KVF_KERNELS AND KVF_NVCC)
  execute_process(COMMAND ${KVF_NVCC} --list-gpu-code OUTPUT_VARIABLE kvf_known_chips)
  # Machine code for each generation from sm_80 that this nvcc knows, and PTX for the others.
  # Sanitizers look at host code, so their builds save the time.
  set(KVF_GENCODE -gencode arch=compute_80,code=compute_80)
  foreach(chip 80 90 100 120)
    if(kvf_known_chips MATCHES "sm_${chip}\n" AND NOT KVF_SANITIZE)
      list(APPEND KVF_GENCODE -gencode arch=compute_${chip},code=sm_${chip})
    endif()
  endforeach()
else()
  message(STATUS "kvferry: no CUDA kernels (nvcc is missing, or KVF_KERNELS is off)")
endif()

# Gives `target` the symbols `const unsigned char name[]` and `const size_t name_size`.
# Without nvcc the size is 0.
function(kvf_embed_kernels target name source)
  set(KVF_IMAGE_NAME ${name})
  set(KVF_IMAGE_DIRECTIVE "")
  set(embedding ${CMAKE_CURRENT_BINARY_DIR}/${name}.c)
  if(KVF_GENCODE)
    set(image ${CMAKE_CURRENT_BINARY_DIR}/${name}.fatbin)
    get_filename_component(source ${source} ABSOLUTE)
    add_custom_command(
      OUTPUT ${image}
      COMMAND ${KVF_NVCC} -fatbin -O3 -std=c++17 -Werror all-warnings ${KVF_GENCODE}
              -I${PROJECT_SOURCE_DIR}/src -MD -MF ${image}.d -o ${image} ${source}
      DEPENDS ${source}
      DEPFILE ${image}.d
      VERBATIM)
    set(KVF_IMAGE_DIRECTIVE ".incbin \\\"${image}\\\"")
    set_source_files_properties(${embedding} PROPERTIES OBJECT_DEPENDS ${image})
    target_sources(${target} PRIVATE ${image})
  endif()
  configure_file(${PROJECT_SOURCE_DIR}/cmake/image.c.in ${embedding} @ONLY)
  target_sources(${target} PRIVATE ${embedding})
endfunction()
