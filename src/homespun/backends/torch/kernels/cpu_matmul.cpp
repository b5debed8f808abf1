// Matrix products in float32 and bfloat16, tuned for AMD's processors with AVX-512. cpu_matmul.py calls them.
//
// Unlike PyTorch's libraries this sets nothing up for a new shape, reads transposed operands where they lie, and adds
// a product of bfloat16 to float32 gradients in place. Each sum is taken in one order, whatever the thread count.

#include <memory>

#include "cpu_tiles.h"

constexpr int TILE_ROWS = 6, PANEL = TILE_VECTORS * LANES;  // a tile's sums fill 24 of the 32 registers
constexpr int NARROW_ROWS = 2 * TILE_ROWS;                  // of a tile that is one vector wide, as for an adapter
// A thread's share is computed a block at a time. The depth is in words. All three are tuned.
constexpr int BLOCK_ROWS = 1056, BLOCK_COLUMNS = 512, BLOCK_DEPTH = 1024;
constexpr int AT_ONCE_DEPTH = 512;             // of a block whose panels are all packed at once
constexpr int A_STRIDE = BLOCK_DEPTH + LANES;  // not a power of two, so that rows do not compete for the cache's sets
constexpr int PACKING_COST = 16;               // packing a number takes as long as multiplying it this many times
constexpr int64_t MIN_SHARED_PRODUCTS = 1 << 21;

// out = alpha * a @ b + beta * out. Each of `a` and `b` has a stride of 1, and `out` a column stride of 1.
struct Product {
    Matrix out, a, b;
    float alpha, beta;
};

struct Range {
    int first, count;
};

// One of `parts` nearly equal parts, which begin at multiples of `unit`. It may be empty.
static Range share_of(Range whole, int index, int parts, int unit) {
    int64_t units = round_up(whole.count, unit) / unit;
    auto start = [&](int i) { return std::min(int(units * i / parts * unit), whole.count); };
    return {whole.first + start(index), start(index + 1) - start(index)};
}

// Calls `visit` with nearly equal parts of at most `most`, which is a multiple of `unit`.
template <typename Visit>
INLINE void for_each_block(Range whole, int most, int unit, Visit visit) {
    int parts = round_up(whole.count, most) / most;
    for (int index = 0; index < parts; index++) visit(share_of(whole, index, parts, unit));
}

static Matrix moved(Matrix x, int64_t numbers) {
    x.data = (char*)x.data + numbers * (x.bfloat ? 2 : 4);
    return x;
}

static Matrix part(Matrix x, Range rows, Range columns) {
    x.rows = rows.count;
    x.columns = columns.count;
    return moved(x, rows.first * x.row_stride + columns.first * x.column_stride);
}

static Matrix transposed(Matrix x) { return {x.data, x.column_stride, x.row_stride, x.columns, x.rows, x.bfloat}; }

// Each thread keeps one. It is not zeroed, so pages that no product has needed take no memory.
struct alignas(64) Scratch {
    float b[std::max(BLOCK_DEPTH * PANEL, AT_ONCE_DEPTH * BLOCK_COLUMNS)];
    float a[(BLOCK_ROWS + LANES) * A_STRIDE];
    float sums[BLOCK_ROWS * BLOCK_COLUMNS];  // over the earlier parts of the depth
};

// `x` has the depth along its rows. As `a` it keeps that order, and as `b` it is transposed.
template <typename T, Order ORDER>
static void pack_operand(float* to, int stride, Matrix x) {
    if (x.column_stride == 1) {
        auto row = [=](int i) { return (const T*)x.data + i * x.row_stride; };
        pack<T, ALONG_ROWS, ORDER>(to, stride, row, x.rows, x.columns);
    } else {
        auto column = [=](int k) { return (const T*)x.data + k * x.column_stride; };
        pack<T, ACROSS_ROWS, ORDER == STRAIGHT ? TRANSPOSED : STRAIGHT>(to, stride, column, x.columns, x.rows);
    }
}

// Whether the rows of `a` are whole words already.
template <typename T>
static bool is_packed(const Matrix& a) {
    bool fills_words = sizeof(T) * PER_WORD<T> == 4;
    return fills_words && a.column_stride == 1 && a.columns % PER_WORD<T> == 0 && a.row_stride % PER_WORD<T> == 0;
}

// Where a panel's products go: out = alpha * (product + earlier) + beta * out.
struct Target {
    Matrix out;
    const float* earlier;  // the sums over earlier parts of the depth, [rows][the panel's width], or null
    float alpha, beta;
};

// Asks for these rows of `x`, whose column stride is 1, to be brought to the cache.
template <typename T>
INLINE void prefetch_rows(const Matrix& x, int first, int end) {
    for (int64_t row = first; row < std::min(end, x.rows); row++)
        for (int i = 0; i < x.columns; i += 64 / sizeof(T))
            __builtin_prefetch((T*)x.data + row * x.row_stride + i, 0, 2);
}

// The rows of `a` times a panel of `b`, which is packed. Meanwhile `next`, the next panel's source, is prefetched.
template <typename T, int ROWS, int VECTORS>
static void multiply_panel(Target target, const float* a, int64_t a_row, const float* b, int words, Matrix next) {
    constexpr int WIDTH = VECTORS * LANES;
    if (next.column_stride != 1) next = transposed(next);
    int next_per_tile = next.rows * ROWS / target.out.rows + 1;
    alignas(64) float tile[ROWS * WIDTH];
    auto run = [&](auto* data) {
        const auto [out, earlier, alpha, beta] = target;
        for (int done = 0, fetched = 0; done < out.rows; done += ROWS, fetched += next_per_tile) {
            int first = std::max(std::min(done, out.rows - ROWS), 0);  // the last tile overlaps the one before it
            int end = std::min(done + ROWS, out.rows);
            prefetch_rows<T>(next, fetched, fetched + next_per_tile);
            for (int m = done; m < end; m++)
                for (int n = 0; n < WIDTH; n += LANES) {
                    __builtin_prefetch(data + m * out.row_stride + n);
                    if (earlier) __builtin_prefetch(earlier + m * WIDTH + n);
                }
            matmul_tile<ROWS, VECTORS, false, T, true>(tile, a + first * a_row, a_row, 1, b, WIDTH, words);
            for (int m = done; m < end; m++) {
                auto* row = data + m * out.row_stride;
#pragma GCC unroll 4
                for (int n = 0; n < WIDTH; n += LANES) {
                    int count = std::max(out.columns - n, 0);
                    Floats sum = vector_at(tile + (m - first) * WIDTH + n);
                    if (earlier) sum += widened(earlier + m * WIDTH + n);
                    sum *= alpha;
                    if (beta != 0) sum += beta * widened(row + n, count);
                    store(row + n, sum, count);
                }
            }
        }
    };
    target.out.bfloat ? run((BFloat*)target.out.data) : run((float*)target.out.data);
}

// Calls visit(done, width, panel) for each panel: the columns before it, its packed width, and its own columns.
template <typename Visit>
INLINE void for_each_panel(Range columns, Visit visit) {
    for (int done = 0, width; done < columns.count; done += width) {
        width = columns.count - done > PANEL / 2 ? PANEL : LANES;
        visit(done, width, Range{columns.first + done, std::min(width, columns.count - done)});
    }
}

// Packs the panels of `b` one behind the other, each with `words` rows. It reads `b` from its first row to its last.
template <typename T>
static void pack_all_panels(float* to, int words, Matrix b) {
    constexpr int ROWS = LANES * PER_WORD<T>;
    for (int first = 0; first < b.rows; first += ROWS)
        for_each_panel({0, b.columns}, [&](int done, int width, Range panel) {
            Matrix rows = part(b, {first, std::min(ROWS, b.rows - first)}, panel);
            pack_operand<T, TRANSPOSED>(to + done * words + first / PER_WORD<T> * width, width, transposed(rows));
        });
}

// For each part of the depth, `a` is packed if need be, and then multiplied by one panel of `b` after the other.
template <typename T>
static void multiply_block(const Product& p, Range rows, Range columns, Scratch* scratch) {
    // In bfloat16 a panel is only 128 bytes of each row of `b`. From many rows, as in a weight's gradient, such short
    // pieces load more slowly than they are multiplied.
    bool is_deep = p.a.columns >= AT_ONCE_DEPTH;
    bool all_at_once = PER_WORD<T> == 2 && p.b.column_stride == 1 && is_deep && rows.count >= PANEL;
    int most_words = all_at_once ? AT_ONCE_DEPTH : BLOCK_DEPTH;
    for_each_block({0, p.a.columns}, most_words * PER_WORD<T>, LANES * PER_WORD<T>, [&](Range depth) {
        const float* a = scratch->a;
        int64_t a_row = A_STRIDE;
        if (is_packed<T>(p.a) && rows.count >= NARROW_ROWS) {
            a = (const float*)part(p.a, rows, depth).data;
            a_row = p.a.row_stride / PER_WORD<T>;
        } else {
            pack_operand<T, STRAIGHT>(scratch->a, A_STRIDE, part(p.a, rows, depth));
        }
        int words = round_up(depth.count, PER_WORD<T>) / PER_WORD<T>, padded_words = round_up(words, LANES);
        if (all_at_once) pack_all_panels<T>(scratch->b, padded_words, part(p.b, depth, columns));
        for_each_panel(columns, [&](int done, int width, Range panel) {
            float* b = scratch->b;
            Matrix next = part(p.b, depth, {panel.first + width, std::clamp(columns.count - done - width, 0, width)});
            if (all_at_once) {
                b += done * padded_words;
                int row = width * sizeof(float) / sizeof(T);
                if (next.columns) next = {b + width * padded_words, row, 1, words, row, p.b.bfloat};
            } else {
                pack_operand<T, TRANSPOSED>(b, width, transposed(part(p.b, depth, panel)));
            }
            // All parts of the depth but the last leave their sums in the scratch.
            float* sums = scratch->sums + done * rows.count;
            const float* earlier = depth.first ? sums : nullptr;
            Target target{{sums, width, 1, rows.count, width}, earlier, 1, 0};
            if (depth.first + depth.count == p.a.columns) target = {part(p.out, rows, panel), earlier, p.alpha, p.beta};
            if (width == PANEL)
                multiply_panel<T, TILE_ROWS, TILE_VECTORS>(target, a, a_row, b, words, next);
            else
                multiply_panel<T, NARROW_ROWS, 1>(target, a, a_row, b, words, next);
        });
    });
}

// The threads form a grid over `out`. This gives the number of its rows at which the slowest thread does the least.
static int grid_rows(const Product& p, int threads) {
    auto cost = [&](int down) {
        int across = threads / down;
        int64_t rows = round_up(p.out.rows, down * TILE_ROWS) / down;
        int64_t columns = round_up(p.out.columns, across * PANEL) / across;
        return rows * columns + PACKING_COST * (columns + (p.a.column_stride == 1 ? 0 : rows));
    };
    int best = 1;
    for (int down = 2; down <= threads; down++)
        if (threads % down == 0 && cost(down) < cost(best)) best = down;
    return best;
}

// `Product` for each of `count` matrices, which are these strides apart. `a` and `b` are of one type, and not empty.
extern "C" void matmul_stack(Matrix out, Matrix a, Matrix b, float alpha, float beta, int count, int64_t out_stride,
                             int64_t a_stride, int64_t b_stride, int threads) {
    if (int64_t(count) * a.rows * a.columns * std::max(b.columns, LANES) < MIN_SHARED_PRODUCTS) threads = 1;
    int shares = round_up(threads, count) / count;  // of each matrix
    int down = grid_rows({out, a, b}, shares), across = shares / down;
#pragma omp parallel for num_threads(threads) if (threads > 1)
    for (int item = 0; item < count * shares; item++) {
        int index = item / shares, share = item % shares;
        Product p{moved(out, index * out_stride), moved(a, index * a_stride), moved(b, index * b_stride), alpha, beta};
        static thread_local std::unique_ptr<Scratch> scratch(new Scratch);
        auto multiply = a.bfloat ? multiply_block<BFloat> : multiply_block<float>;
        Range own_rows = share_of({0, out.rows}, share / across, down, TILE_ROWS);
        Range own_columns = share_of({0, out.columns}, share % across, across, PANEL);
        for_each_block(own_columns, BLOCK_COLUMNS, PANEL, [&](Range columns) {
            for_each_block(own_rows, BLOCK_ROWS, TILE_ROWS, [&](Range rows) { multiply(p, rows, columns, &*scratch); });
        });
    }
}
