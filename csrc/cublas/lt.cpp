// cuBLASLt's algorithms, each named after its whole configuration. A rank among the suggestions
// would mean a different kernel for each shape and each version of the library.
#include <cublasLt.h>

#include <map>
#include <mutex>

#include "cublas/column_major.h"
#include "cublas/cublas_gemm.h"

namespace gemm_dispatch::cublas {

namespace {

constexpr int kSuggestions = 6;

struct Api {
  GD_CUBLAS_FUNCTION(cublasLtCreate);
  GD_CUBLAS_FUNCTION(cublasLtMatmul);
  GD_CUBLAS_FUNCTION(cublasLtMatmulAlgoConfigGetAttribute);
  GD_CUBLAS_FUNCTION(cublasLtMatmulAlgoGetHeuristic);
  GD_CUBLAS_FUNCTION(cublasLtMatmulDescCreate);
  GD_CUBLAS_FUNCTION(cublasLtMatmulDescDestroy);
  GD_CUBLAS_FUNCTION(cublasLtMatmulDescSetAttribute);
  GD_CUBLAS_FUNCTION(cublasLtMatmulPreferenceCreate);
  GD_CUBLAS_FUNCTION(cublasLtMatmulPreferenceDestroy);
  GD_CUBLAS_FUNCTION(cublasLtMatmulPreferenceSetAttribute);
  GD_CUBLAS_FUNCTION(cublasLtMatrixLayoutCreate);
  GD_CUBLAS_FUNCTION(cublasLtMatrixLayoutDestroy);
  GD_CUBLAS_FUNCTION(cublasLtMatrixLayoutSetAttribute);
};

const Api& api() {
  static const Api loaded;
  return loaded;
}

// Unlike cuBLAS's, these handles keep nothing from call to call, so threads share them.
cublasLtHandle_t handle_of(int device) {
  static std::mutex mutex;
  static std::map<int, cublasLtHandle_t> handles;
  const std::lock_guard lock(mutex);
  cublasLtHandle_t& handle = handles[device];
  if (!handle) check_status(api().cublasLtCreate(&handle), "cublasLtCreate");
  return handle;
}

// Owns one of cuBLASLt's descriptors, given its three functions.
template <class Opaque, auto kCreate, auto kSet, auto kDestroy>
class Descriptor {
 public:
  template <class... Arguments>
  explicit Descriptor(Arguments... arguments) {
    Opaque* created = nullptr;
    check_status((api().*kCreate)(&created, arguments...), "creating a cuBLASLt descriptor");
    owned_.reset(created);
  }

  template <class Value, class Attribute>
  void set(Attribute attribute, Value value) {
    check_status((api().*kSet)(get(), attribute, &value, sizeof value),
                 "setting a cuBLASLt attribute");
  }

  Opaque* get() const { return owned_.get(); }

 private:
  std::unique_ptr<Opaque, cublasStatus_t (*)(Opaque*)> owned_{nullptr, api().*kDestroy};
};

using Layout =
    Descriptor<cublasLtMatrixLayoutOpaque_t, &Api::cublasLtMatrixLayoutCreate,
               &Api::cublasLtMatrixLayoutSetAttribute, &Api::cublasLtMatrixLayoutDestroy>;
using Operation = Descriptor<cublasLtMatmulDescOpaque_t, &Api::cublasLtMatmulDescCreate,
                             &Api::cublasLtMatmulDescSetAttribute, &Api::cublasLtMatmulDescDestroy>;
using Preference =
    Descriptor<cublasLtMatmulPreferenceOpaque_t, &Api::cublasLtMatmulPreferenceCreate,
               &Api::cublasLtMatmulPreferenceSetAttribute, &Api::cublasLtMatmulPreferenceDestroy>;

struct Algorithm {
  std::string name;
  cublasLtMatmulAlgo_t algo;
  size_t workspace_bytes;
};

template <class Value>
Value value_of(const cublasLtMatmulAlgo_t& algo, cublasLtMatmulAlgoConfigAttributes_t attribute) {
  Value value = 0;
  size_t written = 0;
  check_status(
      api().cublasLtMatmulAlgoConfigGetAttribute(&algo, attribute, &value, sizeof value, &written),
      "cublasLtMatmulAlgoConfigGetAttribute");
  return value;
}

bool splits_k(const cublasLtMatmulAlgo_t& algo) {
  return value_of<int32_t>(algo, CUBLASLT_ALGO_CONFIG_SPLITK_NUM) > 1;
}

template <class Value>
std::string setting(const char* label, const cublasLtMatmulAlgo_t& algo,
                    cublasLtMatmulAlgoConfigAttributes_t attribute) {
  const Value value = value_of<Value>(algo, attribute);
  return value == 0 ? "" : label + std::to_string(value);
}

std::string name_of(const cublasLtMatmulAlgo_t& algo) {
  return "lt" + setting<int32_t>("_algo", algo, CUBLASLT_ALGO_CONFIG_ID) +
         setting<uint32_t>("_tile", algo, CUBLASLT_ALGO_CONFIG_TILE_ID) +
         setting<uint32_t>("_stages", algo, CUBLASLT_ALGO_CONFIG_STAGES_ID) +
         setting<uint16_t>("_inner", algo, CUBLASLT_ALGO_CONFIG_INNER_SHAPE_ID) +
         setting<uint16_t>("_cluster", algo, CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID) +
         setting<int32_t>("_split", algo, CUBLASLT_ALGO_CONFIG_SPLITK_NUM) +
         setting<uint32_t>("_swizzle", algo, CUBLASLT_ALGO_CONFIG_CTA_SWIZZLING) +
         setting<uint32_t>("_option", algo, CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION);
}

// One shape in cuBLASLt's terms.
class Matmul {
 public:
  explicit Matmul(const GemmShape& shape)
      : shape_(shape),
        gemm_(shape, shape.rows),
        handle_(handle_of(shape.device)),
        a_(layout(gemm_.a, gemm_.m, gemm_.k)),
        b_(layout(gemm_.b, gemm_.n, gemm_.k)),
        c_(layout(gemm_.c, shape.rows, shape.n)) {}

  std::vector<Algorithm> suggestions() const {
    Preference preference;
    preference.set<uint64_t>(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_limit(shape_));
    // The other ways to split K round their partial sums to the output's type.
    preference.set<uint32_t>(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                             CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    for (const auto operand :
         {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
          CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
      preference.set<uint32_t>(operand, shape_.alignment);
    }
    const auto* any_bias = reinterpret_cast<const void*>(16);  // only its alignment is read

    cublasLtMatmulHeuristicResult_t results[kSuggestions];
    int count = 0;
    const cublasStatus_t status = api().cublasLtMatmulAlgoGetHeuristic(
        handle_, operation(any_bias).get(), a_.get(), b_.get(), c_.get(), c_.get(),
        preference.get(), kSuggestions, results, &count);
    // Both mean that it has no kernel for these layouts.
    if (status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_INVALID_VALUE) return {};
    check_status(status, "cublasLtMatmulAlgoGetHeuristic");

    std::vector<Algorithm> algorithms;
    for (int i = 0; i < count; ++i) {
      if (results[i].state != CUBLAS_STATUS_SUCCESS) continue;
      // Some that split K round their sum before they add the bias.
      if (shape_.has_bias && splits_k(results[i].algo)) continue;
      algorithms.push_back({name_of(results[i].algo), results[i].algo, results[i].workspaceSize});
    }
    return algorithms;
  }

  void run(const Algorithm& algorithm, const GemmOperands& operands, cudaStream_t stream) const {
    const void* a = gemm_.a_is_w ? operands.w : operands.x;
    const void* b = gemm_.a_is_w ? operands.x : operands.w;
    const float alpha = 1, beta = 0;
    check_status(
        api().cublasLtMatmul(handle_, operation(operands.bias).get(), &alpha, a, a_.get(), b,
                             b_.get(), &beta, operands.out, c_.get(), operands.out, c_.get(),
                             &algorithm.algo, operands.scratch, algorithm.workspace_bytes, stream),
        "cublasLtMatmul");
  }

 private:
  Layout layout(const Matrix& matrix, int rows, int cols) const {
    if (matrix.transposed) std::swap(rows, cols);
    Layout layout(gemm_.type, rows, cols, matrix.leading);
    layout.set<int32_t>(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, shape_.groups);
    layout.set<int64_t>(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.batch_stride);
    return layout;
  }

  // It holds the bias's address, so each launch makes its own.
  Operation operation(const void* bias) const {
    Operation operation(CUBLAS_COMPUTE_32F, CUDA_R_32F);
    operation.set<int32_t>(CUBLASLT_MATMUL_DESC_TRANSA, gemm_.op_a);
    operation.set<int32_t>(CUBLASLT_MATMUL_DESC_TRANSB, gemm_.op_b);
    if (shape_.has_bias) {
      operation.set<uint32_t>(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
      operation.set<const void*>(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
      operation.set<int64_t>(CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE, shape_.bias.group);
    }
    return operation;
  }

  GemmShape shape_;
  ColumnMajorGemm gemm_;
  cublasLtHandle_t handle_;
  Layout a_, b_, c_;
};

class LtPlan final : public Plan {
 public:
  LtPlan(Matmul matmul, Algorithm algorithm)
      : matmul_(std::move(matmul)), algorithm_(std::move(algorithm)) {}

  size_t scratch_bytes() const override { return algorithm_.workspace_bytes; }

  void launch(const GemmOperands& operands, cudaStream_t stream) const override {
    const RelaxedCapture relaxed;
    matmul_.run(algorithm_, operands, stream);
  }

 private:
  Matmul matmul_;
  Algorithm algorithm_;
};

}  // namespace

std::vector<std::string> lt_algorithms(const GemmShape& shape) {
  std::vector<std::string> names;
  const RelaxedCapture relaxed;
  for (const Algorithm& algorithm : Matmul(shape).suggestions()) names.push_back(algorithm.name);
  return names;
}

std::unique_ptr<Plan> plan_lt(const GemmShape& shape, const std::string& name) {
  const RelaxedCapture relaxed;
  Matmul matmul(shape);
  for (const Algorithm& algorithm : matmul.suggestions()) {
    if (algorithm.name == name) return std::make_unique<LtPlan>(std::move(matmul), algorithm);
  }
  throw std::invalid_argument("cuBLASLt does not offer " + name + " for this shape");
}

}  // namespace gemm_dispatch::cublas
