#include "common/loading.h"
#include "mma/instances.h"
#include "quant/formats.h"

namespace gemm_dispatch::mma {
namespace {

__global__ void empty_kernel() {}

std::unique_ptr<Plan> plan_request(const Request& request) {
  return quant::with_format(request.shape.w_quantization.format,
                            [&](auto format) { return plan_format<format()>(request); });
}

}  // namespace

void load() { load_kernel(empty_kernel); }

std::unique_ptr<Plan> plan(const GemmShape& shape, int rows, int cols) {
  return plan_request({shape, std::nullopt, rows, cols});
}

std::unique_ptr<Plan> plan_gathered(const GemmShape& shape, moe::Activation activation, int rows,
                                    int cols) {
  return plan_request({shape, activation, rows, cols});
}

}  // namespace gemm_dispatch::mma
