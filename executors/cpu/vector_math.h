/* Transcendental functions. Part of vector.h. */

#define LIBM_CALLS(T)                                                                                 \
  OUTLINE v##T each_##T(T (*f)(T), v##T x) { FOR_LANES(LANES) x[i] = f(x[i]); return x; }             \
  OUTLINE v##T each_pair_##T(T (*f)(T, T), v##T x, v##T y) { FOR_LANES(LANES) x[i] = f(x[i], y[i]); return x; }
LIBM_CALLS(f32) LIBM_CALLS(f64)
#define LIBM(name)                                                       \
  f32 name##f(f32); f64 name(f64);                                       \
  INLINE vf32 name##_f32(vf32 x) { return each_f32(name##f, x); }        \
  INLINE vf64 name##_f64(vf64 x) { return each_f64(name, x); }
#define LIBM_PAIR(name)                                                              \
  f32 name##f(f32, f32); f64 name(f64, f64);                                         \
  INLINE vf32 name##_f32(vf32 x, vf32 y) { return each_pair_f32(name##f, x, y); }    \
  INLINE vf64 name##_f64(vf64 x, vf64 y) { return each_pair_f64(name, x, y); }
LIBM(exp) LIBM(exp2) LIBM(expm1) LIBM(log) LIBM(log2) LIBM(log10) LIBM(log1p) LIBM(tanh) LIBM(erf) LIBM(sin) LIBM(cos)
LIBM(erfc) LIBM(tan) LIBM(asin) LIBM(acos) LIBM(atan) LIBM(sinh) LIBM(cosh) LIBM(asinh) LIBM(acosh) LIBM(atanh) LIBM(lgamma)
LIBM_PAIR(pow) LIBM_PAIR(atan2) LIBM_PAIR(fmod) LIBM_PAIR(nextafter) LIBM_PAIR(hypot)
INLINE vf32 sigmoid_f32(vf32 x) { return 1 / (1 + exp_f32(-x)); }
INLINE vf64 sigmoid_f64(vf64 x) { return 1 / (1 + exp_f64(-x)); }
