// A stand-in for libcublasLt, with the types and alignments that its manual allows.

#include <cublasLt.h>

#include <cmath>
#include <cstring>
#include <vector>

#include "shared.h"

namespace {

struct Description {
    cublasComputeType_t compute;
    cudaDataType_t scale;
    int32_t transpose_a = CUBLAS_OP_N;
};

struct Layout {
    cudaDataType_t type;
    uint64_t rows;
    uint64_t columns;
    int64_t stride;

    size_t width() const {
        return type == CUDA_R_32F || type == CUDA_R_32I    ? 4
               : type == CUDA_R_16F || type == CUDA_R_16BF ? 2
                                                           : 1;
    }

    size_t bytes() const {
        return ((columns - 1) * stride + rows) * width();
    }

    double get(const void* values, size_t i) const {
        if (type == CUDA_R_32F) {
            return ((const float*)values)[i];
        }
        if (type == CUDA_R_32I) {
            return ((const int32_t*)values)[i];
        }
        if (type == CUDA_R_8I) {
            return ((const int8_t*)values)[i];
        }
        if (type == CUDA_R_16F) {
            return ((const _Float16*)values)[i];
        }
        if (type == CUDA_R_16BF) {
            return __builtin_bit_cast(float, (uint32_t)((const uint16_t*)values)[i] << 16);
        }
        int code = ((const uint8_t*)values)[i];
        int exponent = code >> 3 & 15;
        double magnitude = (code & 127) == 127 ? NAN
                           : exponent          ? ldexp(8 + code % 8, exponent - 10)
                                               : ldexp(code % 8, -9);
        return code & 128 ? -magnitude : magnitude;
    }

    void put(void* values, size_t i, double value) const {
        uint32_t bits = __builtin_bit_cast(uint32_t, (float)value);
        if (type == CUDA_R_32F) {
            ((float*)values)[i] = value;
        }
        if (type == CUDA_R_32I) {
            ((int32_t*)values)[i] = value;
        }
        if (type == CUDA_R_16BF) {
            ((uint16_t*)values)[i] = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        }
    }
};

struct Preference {
    uint64_t workspace = 0;
    uint32_t alignments[4] = {256, 256, 256, 256};
};

bool is_supported(const Description& description, const Layout& a, const Layout& b,
                  const Layout& c) {
    bool is_float = description.compute == CUBLAS_COMPUTE_32F && description.scale == CUDA_R_32F;
    bool is_wide = c.type == CUDA_R_32F || c.type == CUDA_R_16BF;
    if (description.transpose_a != CUBLAS_OP_T || a.type != b.type) {
        return false;
    }
    if (a.type == CUDA_R_16BF) {
        return is_float && is_wide;
    }
    if (a.type == CUDA_R_16F) {
        return is_float && c.type == CUDA_R_32F;
    }
    if (a.type == CUDA_R_8F_E4M3) {
        return is_float && is_wide && a.rows % 16 == 0 && c.rows % 16 == 0 &&
               std::stoi(setting("STAND_IN_GENERATION", "89")) >= 89;
    }
    return a.type == CUDA_R_8I && c.type == CUDA_R_32I &&
           description.compute == CUBLAS_COMPUTE_32I && description.scale == CUDA_R_32I &&
           a.rows % 4 == 0 && c.rows % 4 == 0;
}

template <class Handle, class T>
cublasStatus_t make(Handle* handle, T* made) {
    *handle = (Handle)made;
    return CUBLAS_STATUS_SUCCESS;
}

template <class T>
cublasStatus_t set(T& attribute, const void* value, size_t bytes) {
    if (bytes != sizeof(T)) {
        return CUBLAS_STATUS_INVALID_VALUE;
    }
    memcpy(&attribute, value, bytes);
    return CUBLAS_STATUS_SUCCESS;
}

}  // namespace

size_t cublasLtGetVersion() {
    return 130100;
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
    return make(handle, new int(current_gpu()));
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
    delete (int*)handle;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* description,
                                        cublasComputeType_t compute, cudaDataType_t scale) {
    return make(description, new Description{compute, scale});
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t description,
                                              cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, size_t bytes) {
    return attribute == CUBLASLT_MATMUL_DESC_TRANSA
               ? set(((Description*)description)->transpose_a, value, bytes)
               : CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t description) {
    delete (Description*)description;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t stride) {
    return rows && columns && stride >= (int64_t)rows
               ? make(layout, new Layout{type, rows, columns, stride})
               : CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
    delete (Layout*)layout;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
    return make(preference, new Preference);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void* value, size_t bytes) {
    if (attribute == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES) {
        return set(((Preference*)preference)->workspace, value, bytes);
    }
    unsigned matrix = attribute - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES;
    return matrix < 4 ? set(((Preference*)preference)->alignments[matrix], value, bytes)
                      : CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
    delete (Preference*)preference;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t description,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t preference, int,
                                              cublasLtMatmulHeuristicResult_t* results,
                                              int* count) {
    if (!is_supported(*(Description*)description, *(Layout*)a, *(Layout*)b, *(Layout*)c)) {
        return CUBLAS_STATUS_NOT_SUPPORTED;
    }
    // The algorithm takes all that it is offered.
    *results = {};
    *count = 1;
    results->workspaceSize = ((Preference*)preference)->workspace;
    results->wavesCount = 1;
    memcpy(&results->algo, preference, sizeof(Preference));
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t description,
                              const void* alpha, const void* A, cublasLtMatrixLayout_t a_layout,
                              const void* B, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* C, cublasLtMatrixLayout_t c_layout, void* D,
                              cublasLtMatrixLayout_t, const cublasLtMatmulAlgo_t* algorithm,
                              void* workspace, size_t workspace_bytes, cudaStream_t stream) {
    const Layout a = *(Layout*)a_layout;
    const Layout b = *(Layout*)b_layout;
    const Layout c = *(Layout*)c_layout;
    const Layout scalars = {((Description*)description)->scale};
    Preference promised;
    memcpy((void*)&promised, algorithm, sizeof promised);
    const void* matrices[] = {A, B, C, D};
    for (int i = 0; i < 4; i++) {
        require((size_t)matrices[i] % promised.alignments[i] == 0,
                "a matrix is less aligned than was promised");
    }
    require(*(int*)handle == current_gpu() && (size_t)workspace % 256 == 0 &&
                workspace_bytes >= promised.workspace,
            "a GEMM has the wrong handle or workspace");
    require(a.rows == b.rows && a.columns == c.rows && b.columns == c.columns,
            "a GEMM's shapes do not match");
    require_on_gpu(A, a.bytes());
    require_on_gpu(B, b.bytes());
    require_on_gpu(D, c.bytes());
    require_on_gpu(workspace, workspace_bytes);
    double alpha_value = scalars.get(alpha, 0) * (setting("STAND_IN_PLANT") == "blas" ? -1 : 1);
    double beta_value = scalars.get(beta, 0);
    trace("gemm " + std::to_string(a.width()) + " " + std::to_string(c.columns));
    enqueue(stream, [=] {
        auto decoded = [](const Layout& layout, const void* values) {
            std::vector<float> all(layout.rows * layout.columns);
            for (size_t i = 0; i < all.size(); i++) {
                all[i] = layout.get(values, i / layout.rows * layout.stride + i % layout.rows);
            }
            return all;
        };
        std::vector<float> left = decoded(a, A);
        std::vector<float> right = decoded(b, B);
        for (size_t column = 0; column < c.columns; column++) {
            for (size_t row = 0; row < c.rows; row++) {
                double sum = 0;
                for (size_t k = 0; k < a.rows; k++) {
                    sum += left[row * a.rows + k] * right[column * a.rows + k];
                }
                c.put(D, column * c.stride + row,
                      alpha_value * sum +
                          (beta_value ? beta_value * c.get(C, column * c.stride + row) : 0));
            }
        }
    });
    return CUBLAS_STATUS_SUCCESS;
}
