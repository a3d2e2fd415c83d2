/* Products of a weight with a few rows of floats, as in decoding. Both go from memory to registers as they lie:
 * with so few uses for each weight, packing or widening it would take longer than the arithmetic. */
#include "products.h"

#if defined(TC_AVX512) || defined(__aarch64__)
enum { DOT_WEIGHTS = 4, DOT_INPUTS = 6 };
#else
enum { DOT_WEIGHTS = 4, DOT_INPUTS = 3 };
#endif
enum { SOME_INPUTS = (DOT_INPUTS + 1) * 2 / 3 };

INLINE vf32 load_codes(const i8 *codes) {
#ifdef TC_AVX /* One instruction loads and widens, which compilers do not find. */
  vi32 wide;
  __asm__("vpmovsxbd %1, %0" : "=v"(wide) : "m"(*(const i8 (*)[LANES])codes));
  return f32_from_i32(wide);
#else
  return f32_from_i8(load_i8(codes));
#endif
}

/* The sums of four vectors, in the first four lanes. */
INLINE vf32 four_sums(vf32 a, vf32 b, vf32 c, vf32 d) {
#define FOLD(a, b, k) (SHUFFLE(a, b, UPPER_ROW, k) + SHUFFLE(a, b, LOWER_ROW, k))
  a = FOLD(a, b, 1), c = FOLD(c, d, 1), a = FOLD(a, c, 2);
  BUTTERFLY(a, ADD, 4) BUTTERFLY(a, ADD, 8)
  return a;
}

#define EACH_INPUT(F, r) F(0, r) F(1, r) F(2, r) F(3, r) F(4, r) F(5, r)
/* Weights and inputs past the end repeat the last one. */
#define START_INPUT(i, r)                               \
  const f32 *row##i = x + LESSER(i, count - 1) * x_row; \
  vf32 x##i, sum##i##0 = {0}, sum##i##1 = {0}, sum##i##2 = {0}, sum##i##3 = {0};
#define LOAD_INPUT(i, r) if (i < INPUTS) { x##i = load_f32(row##i + at); KEEP(x##i) }
#define STEP_INPUT(i, r) if (i < INPUTS) sum##i##r = fma_f32(w, x##i, sum##i##r);
#define STEP_WEIGHT(r, load) { vf32 w = load(w##r + at); KEEP(w) EACH_INPUT(STEP_INPUT, r) }
#define FINISH_INPUT(i, r) \
  if (i < INPUTS && i < count) store_some(out + i * out_row, four_sums(sum##i##0, sum##i##1, sum##i##2, sum##i##3), height);

#define DOTS(name, T, load, inputs)                                                                          \
  OUTLINE void name(i64 height, i64 count, i64 depth, const void *weights, i64 weights_row, const char *ahead, \
                    i64 pace, const f32 *x, i64 x_row, f32 *out, i64 out_row) {                              \
    enum { INPUTS = inputs };                                                                                \
    const T *w0 = weights, *w1 = w0 + (height > 1) * weights_row, *w2 = w1 + (height > 2) * weights_row;     \
    const T *w3 = w2 + (height > 3) * weights_row;                                                           \
    EACH_INPUT(START_INPUT, 0)                                                                               \
    for (i64 at = 0; at < depth; at += LANES, ahead += pace) {                                               \
      __builtin_prefetch(ahead, 0, 2);                                                                       \
      EACH_INPUT(LOAD_INPUT, 0)                                                                              \
      STEP_WEIGHT(0, load) STEP_WEIGHT(1, load) STEP_WEIGHT(2, load) STEP_WEIGHT(3, load)                    \
    }                                                                                                        \
    EACH_INPUT(FINISH_INPUT, 0)                                                                              \
  }
DOTS(dot_one_with_codes, i8, load_codes, 1) DOTS(dot_some_with_codes, i8, load_codes, SOME_INPUTS)
DOTS(dot_all_with_codes, i8, load_codes, DOT_INPUTS) DOTS(dot_all_with_floats, f32, load_f32, DOT_INPUTS)

/* out[i][r] is the dot product of x[i] and weights[r]. `depth` is a multiple of LANES. */
static void dot_products(i64 rows, i64 inputs, i64 depth, const char *weights, i64 weights_row, i64 type, const f32 *x,
                         i64 x_row, f32 *out, i64 out_row) {
  i64 size = type == INT8 ? 1 : sizeof(f32), passes = pieces(inputs, DOT_INPUTS), most = pieces(inputs, passes);
  i64 bytes = DOT_WEIGHTS * weights_row * size, pace = DOT_WEIGHTS * LANES * size / passes;
  for (i64 row = 0; row < rows; row += DOT_WEIGHTS, weights += bytes)
    for (i64 input = 0, pass = 0; input < inputs; input += most, pass++) {
      i64 count = LESSER(most, inputs - input);
      (type != INT8 ? dot_all_with_floats : count == 1 ? dot_one_with_codes : count <= SOME_INPUTS ? dot_some_with_codes : dot_all_with_codes)(
          LESSER(DOT_WEIGHTS, rows - row), count, depth, weights, weights_row, weights + 2 * bytes + pass * bytes / passes, pace,
          x + input * x_row, x_row, out + input * out_row + row, out_row);
    }
}
