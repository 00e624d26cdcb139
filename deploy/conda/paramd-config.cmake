# Defines paramd::client, and paramd::paddle_optimizer for Paddle's C API.
include(CMakeFindDependencyMacro)
find_dependency(absl CONFIG)
find_dependency(protobuf CONFIG)
get_filename_component(_paramd_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

if(NOT TARGET paramd::client)
  add_library(paramd::client SHARED IMPORTED)
  # The prebuilt Abseil has no debug-only symbols.
  set_target_properties(paramd::client PROPERTIES
    IMPORTED_LOCATION "${_paramd_prefix}/lib/libparamd.so"
    INTERFACE_INCLUDE_DIRECTORIES "${_paramd_prefix}/include/paramd"
    INTERFACE_COMPILE_DEFINITIONS NDEBUG
    INTERFACE_COMPILE_FEATURES cxx_std_20
    INTERFACE_LINK_LIBRARIES "protobuf::libprotobuf;absl::statusor")

  add_library(paramd::paddle_optimizer SHARED IMPORTED)
  set_target_properties(paramd::paddle_optimizer PROPERTIES
    IMPORTED_LOCATION "${_paramd_prefix}/lib/libpaddle_optimizer.so"
    INTERFACE_INCLUDE_DIRECTORIES "${_paramd_prefix}/include")
endif()
