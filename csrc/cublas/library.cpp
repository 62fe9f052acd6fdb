#include "cublas/library.h"

#include <dlfcn.h>
#include <link.h>

#include <cstring>

namespace gemm_dispatch::cublas {
namespace {

void* open_loaded_cublas() {
  std::string path;
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t, void* found) {
        if (!std::strstr(library->dlpi_name, "/libcublas.so")) return 0;
        *static_cast<std::string*>(found) = library->dlpi_name;
        return 1;
      },
      &path);
  if (path.empty()) throw std::runtime_error("torch has not loaded a libcublas.so");
  void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (!library) throw std::runtime_error("cannot open " + path);
  return library;
}

}  // namespace

void* find_symbol(const char* name) {
  static void* const library = open_loaded_cublas();
  void* symbol = dlsym(library, name);
  if (!symbol) throw std::runtime_error(std::string("torch's cuBLAS has no ") + name);
  return symbol;
}

void check_status(cublasStatus_t status, const char* function) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  cudaGetLastError();  // or the next launch would be blamed too
  if (status == CUBLAS_STATUS_ALLOC_FAILED) throw CudaError(cudaErrorMemoryAllocation, function);
  const char* cause = status == CUBLAS_STATUS_NOT_SUPPORTED ? " (not supported)" : "";
  throw std::runtime_error(std::string(function) + " failed with cuBLAS status " +
                           std::to_string(int(status)) + cause);
}

}  // namespace gemm_dispatch::cublas
