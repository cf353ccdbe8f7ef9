# Compiles CUDA kernels and embeds them, so that nothing links the CUDA runtime.

option(KVF_KERNELS "Embed the CUDA kernels, which needs nvcc" ON)

function(kvf_find_nvcc)
  find_program(KVF_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda
               PATH_SUFFIXES bin)
  # Else NVIDIA's Python packages, from scripts/setup or from pip's build environment.
  set(venv .venv)
  if(DEFINED ENV{VENV})
    set(venv $ENV{VENV})
  endif()
  get_filename_component(sites ${venv}/nvcc ABSOLUTE BASE_DIR ${PROJECT_SOURCE_DIR})
  if(Python_EXECUTABLE)
    execute_process(COMMAND ${Python_EXECUTABLE} -c "import sys; print(*sys.path, sep=';', end='')"
                    OUTPUT_VARIABLE import_path)
    list(APPEND sites ${import_path})
  endif()
  find_program(KVF_NVCC nvcc PATHS ${sites} PATH_SUFFIXES nvidia/cu13/bin NO_DEFAULT_PATH)
  if(NOT KVF_NVCC)
    message(FATAL_ERROR "kvferry: the CUDA kernels need nvcc, on PATH or in CUDA_HOME. "
                        "`scripts/setup build` installs it. -DKVF_KERNELS=OFF builds without them.")
  endif()
endfunction()

set(KVF_NVCC_MAJOR 0)
if(KVF_KERNELS)
  kvf_find_nvcc()
  execute_process(COMMAND ${KVF_NVCC} --version OUTPUT_VARIABLE kvf_nvcc_version)
  string(REGEX REPLACE ".*release ([0-9]+)\\..*" "\\1" KVF_NVCC_MAJOR "${kvf_nvcc_version}")
  if(NOT KVF_NVCC_MAJOR GREATER_EQUAL 11)
    message(FATAL_ERROR "kvferry: ${KVF_NVCC} does not run, or is older than CUDA 11")
  endif()
  execute_process(COMMAND ${KVF_NVCC} --list-gpu-code OUTPUT_VARIABLE kvf_known_chips)
  # Machine code for each generation from sm_80 that this nvcc knows, and PTX for the others.
  # Sanitizers look at host code, so their builds save the time.
  set(KVF_GENCODE -gencode arch=compute_80,code=compute_80)
  foreach(chip 80 90 100 120)
    if(kvf_known_chips MATCHES "sm_${chip}\n" AND NOT KVF_SANITIZE)
      list(APPEND KVF_GENCODE -gencode arch=compute_${chip},code=sm_${chip})
    endif()
  endforeach()
endif()

# Gives `target` the symbol `const kvf_cuda_image name`.
function(kvf_embed_kernels target name source)
  set(KVF_IMAGE_NAME ${name})
  set(stem ${CMAKE_CURRENT_BINARY_DIR}/${name})
  if(KVF_KERNELS)
    get_filename_component(source ${source} ABSOLUTE)
    set(script ${PROJECT_SOURCE_DIR}/cmake/PortablePtx.cmake)
    # The fat binary compresses its PTX, so the text is taken from nvcc's intermediate files.
    add_custom_command(
      OUTPUT ${stem}.fatbin ${stem}.ptx
      COMMAND ${CMAKE_COMMAND} -E make_directory ${stem}.parts
      COMMAND ${KVF_NVCC} -fatbin -O3 -std=c++17 -Werror all-warnings ${KVF_GENCODE}
              -I${PROJECT_SOURCE_DIR}/src -MD -MF ${stem}.fatbin.d --keep --keep-dir ${stem}.parts
              -o ${stem}.fatbin ${source}
      COMMAND ${CMAKE_COMMAND} -DNVCC=${KVF_NVCC} -DPARTS=${stem}.parts -DPTX=${stem}.ptx -P ${script}
      COMMAND ${CMAKE_COMMAND} -E rm -r ${stem}.parts
      DEPENDS ${source} ${script}
      DEPFILE ${stem}.fatbin.d
      VERBATIM)
    set(KVF_EMBED_FAT_BINARY ".incbin \\\"${stem}.fatbin\\\"")
    set(KVF_EMBED_PTX ".incbin \\\"${stem}.ptx\\\"")
    set_source_files_properties(${stem}.c PROPERTIES OBJECT_DEPENDS "${stem}.fatbin;${stem}.ptx")
    target_sources(${target} PRIVATE ${stem}.fatbin)
  endif()
  configure_file(${PROJECT_SOURCE_DIR}/cmake/image.c.in ${stem}.c @ONLY)
  target_sources(${target} PRIVATE ${stem}.c)
endfunction()
