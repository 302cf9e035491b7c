# Installs the library and its header, with what find_package and pkg-config look for.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

install(TARGETS pyc10d EXPORT pyc10d INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")

# The library needs no other package, so the list of its targets is the whole configuration.
set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/pyc10d")
install(EXPORT pyc10d NAMESPACE pyc10d:: FILE pyc10dConfig.cmake DESTINATION "${package_folder}")
# A later version keeps the earlier ones' programs working.
write_basic_package_version_file(pyc10dConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES "${PROJECT_BINARY_DIR}/pyc10dConfigVersion.cmake" DESTINATION "${package_folder}")

file(RELATIVE_PATH includedir_from_libdir "${CMAKE_INSTALL_FULL_LIBDIR}"
     "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
configure_file(cmake/pyc10d.pc.in pyc10d.pc @ONLY)
install(FILES "${PROJECT_BINARY_DIR}/pyc10d.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
