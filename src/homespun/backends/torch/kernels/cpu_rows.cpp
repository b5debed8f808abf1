// Kernels that treat each token's row by itself. PyTorch would take several passes over the memory for each.
//
// They compute in float32, and read and write either type. cpu_rows.py calls them.
// `firstprivate` lets the compiler keep the fields of each Matrix in registers.

#include "cpu_vectors.h"

static bool is_large(const Matrix& x) { return int64_t(x.rows) * x.columns >= MIN_SHARED; }

// ---- RMSNorm

INLINE float inverse_rms(const Matrix& x, int row, float eps) {
    Floats squares = {};
    for (int i = 0; i < x.columns; i += LANES) squares += x.load(row, i) * x.load(row, i);
    return 1 / std::sqrt(lane_sum(squares) / x.columns + eps);
}

// `weight` has one row.
extern "C" void rms_norm(Matrix x, Matrix weight, Matrix out, float eps, int threads) {
#pragma omp parallel for num_threads(threads) if (is_large(x)) firstprivate(x, weight, out)
    for (int r = 0; r < x.rows; r++) {
        float gain = inverse_rms(x, r, eps);
        for (int i = 0; i < x.columns; i += LANES) out.store(r, i, x.load(r, i) * gain * weight.load(0, i));
    }
}

// Each `group` rows add their share of the weight's gradient to a row of `grad_weights`, unless that has no rows.
extern "C" void rms_norm_backward(Matrix x, Matrix weight, Matrix grad, Matrix grad_x, Matrix grad_weights, int group,
                                  float eps, int threads) {
#pragma omp parallel for num_threads(threads) if (is_large(x)) firstprivate(x, weight, grad, grad_x, grad_weights)
    for (int first = 0; first < x.rows; first += group) {
        int share = first / group;
        for (int r = first; r < std::min(first + group, x.rows); r++) {
            float gain = inverse_rms(x, r, eps);
            Floats products = {};
            for (int i = 0; i < x.columns; i += LANES) products += grad.load(r, i) * weight.load(0, i) * x.load(r, i);
            // Scaling x does not change the output, so the gradient loses its component along x.
            float along_x = lane_sum(products) * gain / x.columns;
            for (int i = 0; i < x.columns; i += LANES) {
                Floats normed = x.load(r, i) * gain, g = grad.load(r, i);
                grad_x.store(r, i, (g * weight.load(0, i) - normed * along_x) * gain);
                if (grad_weights.rows) grad_weights.store(share, i, grad_weights.load(share, i) + g * normed);
            }
        }
    }
}

// ---- Gated activations. Each is x * sigmoid(x * (linear + cubic * x^2)), with coefficients of its own

// out = activation(gate) * up.
extern "C" void glu(Matrix gate, Matrix up, Matrix out, float linear, float cubic, int threads) {
#pragma omp parallel for num_threads(threads) if (is_large(out)) firstprivate(gate, up, out)
    for (int r = 0; r < out.rows; r++)
        for (int i = 0; i < out.columns; i += LANES) {
            Floats x = gate.load(r, i);
            out.store(r, i, x * sigmoid(x * (linear + cubic * x * x)) * up.load(r, i));
        }
}

extern "C" void glu_backward(Matrix gate, Matrix up, Matrix grad, Matrix grad_gate, Matrix grad_up, float linear,
                             float cubic, int threads) {
#pragma omp parallel for num_threads(threads) if (is_large(grad)) firstprivate(gate, up, grad, grad_gate, grad_up)
    for (int r = 0; r < grad.rows; r++)
        for (int i = 0; i < grad.columns; i += LANES) {
            Floats x = gate.load(r, i), g = grad.load(r, i);
            Floats s = sigmoid(x * (linear + cubic * x * x));
            Floats slope = s + x * s * (1.f - s) * (linear + 3 * cubic * x * x);
            grad_gate.store(r, i, g * up.load(r, i) * slope);
            grad_up.store(r, i, g * x * s);
        }
}

// ---- Rotary positions

// A row of `x` has a token's heads, and a row of the tables has one head's features. The first
// half of `sin` is negated already. The backward pass turns the other way, with a `direction` of -1.
extern "C" void rope(Matrix x, Matrix cos, Matrix sin, Matrix out, float direction, int threads) {
    int dim = cos.columns, half = dim / 2;
#pragma omp parallel for num_threads(threads) if (is_large(out)) firstprivate(x, cos, sin, out)
    for (int r = 0; r < out.rows; r++)
        for (int i = 0, j = half; i < half; i += LANES, j += LANES) {
            int count = half - i;
            Floats cos_i = cos.load(r, i, count), sin_i = sin.load(r, i, count) * direction;
            Floats cos_j = cos.load(r, j, count), sin_j = sin.load(r, j, count) * direction;
            for (int head = 0; head < out.columns; head += dim) {
                Floats first = x.load(r, head + i, count), second = x.load(r, head + j, count);
                out.store(r, head + i, first * cos_i + second * sin_i, count);
                out.store(r, head + j, second * cos_j + first * sin_j, count);
            }
        }
}
