/* Lane-wise basics: comparisons, selection, conversion, arithmetic and reductions. Part of vector.h.
 *
 * Where one instruction matters it is inline assembly, which reads the same in GCC and Clang and at every
 * register width. */

#define CONVERT(x, T) __builtin_convertvector(x, v##T)
#define LANE_INDEX(i, k) (i)
#define LANE_VALUE(i, k) (k)
#define LANE_XOR(i, k) ((i) ^ (k))
#ifdef __clang__
#define SHUFFLE(a, b, F, k) __builtin_shufflevector(a, b, EACH_LANE(F, k))
#else
#define SHUFFLE(a, b, F, k) __builtin_shuffle(a, b, (vi32){EACH_LANE(F, k)})
#endif

/* GCC compares vectors wider than a register lane by lane, so 64-bit lanes are taken a register at a time. */
typedef f64 pf64 __attribute__((vector_size(REGISTER_BYTES)));
typedef i64 pi64 __attribute__((vector_size(REGISTER_BYTES)));
typedef union { vf64 whole; pf64 part[PARTS]; } parts_f64;
typedef union { vi64 whole; pi64 part[PARTS]; } parts_i64;
#if PARTS == 1
#define FOR_PARTS(...) { enum { j = 0 }; __VA_ARGS__; }
#else
#define FOR_PARTS(...) { enum { j = 0 }; __VA_ARGS__; } { enum { j = 1 }; __VA_ARGS__; }
#endif

/* ---- Changes of integer width. GCC only vectorises a doubling or a halving. ---- */

typedef u64 xmm __attribute__((vector_size(16)));
#if defined(TC_AVX)
/* The instructions read at least a 16-byte register, so a shorter vector is padded. */
#define WIDEN(T, instruction, via)                                                                    \
  INLINE vi32 i32_from_##T(v##T x) {                                                                  \
    u64 low = 0;                                                                                      \
    __builtin_memcpy(&low, &x, sizeof x < 8 ? sizeof x : 8);                                          \
    vi32 r;                                                                                           \
    __asm__(instruction " %1, %0" : "=v"(r) : "v"(__builtin_choose_expr(sizeof x < 16, ((xmm){low}), x))); \
    return r;                                                                                         \
  }
#else
#define WIDEN(T, instruction, via) INLINE vi32 i32_from_##T(v##T x) { return CONVERT(CONVERT(x, via), i32); }
#endif
WIDEN(i8, "vpmovsxbd", i16) WIDEN(u8, "vpmovzxbd", u16) WIDEN(i16, "vpmovsxwd", i16) WIDEN(u16, "vpmovzxwd", u16)

#if defined(TC_AVX512)
INLINE vi16 i16_from_i32(vi32 x) { vi16 r; __asm__("vpmovdw %1, %0" : "=v"(r) : "v"(x)); return r; }
INLINE vi8 i8_from_i32(vi32 x) {
  union { xmm full; vi8 lanes; } r;
  __asm__("vpmovdb %1, %0" : "=v"(r.full) : "v"(x));
  return r.lanes;
}
#else
INLINE vi16 i16_from_i32(vi32 x) { return CONVERT(x, i16); }
INLINE vi8 i8_from_i32(vi32 x) { return CONVERT(CONVERT(x, i16), i8); }
#endif
INLINE vu8 u8_from_i32(vi32 x) { return (vu8)i8_from_i32(x); }
INLINE vi32 i32_from_i32(vi32 x) { return x; }
INLINE vi32 i32_from_i64(vi64 x) { return CONVERT(x, i32); }
INLINE vi64 i64_from_i32(vi32 x) { return CONVERT(x, i64); }

/* ---- Comparison and selection ---- */

#define COMPARE_32(T, name, op) INLINE vbool name##_##T(v##T a, v##T b) { return (vbool)(a op b); }
#define COMPARE_NARROW(T, name, op)                                                                   \
  INLINE vbool name##_##T(v##T a, v##T b) { return i32_from_##T(a) op i32_from_##T(b); }
#define COMPARE_64(T, name, op)                                                                       \
  INLINE vbool name##_##T(v##T a, v##T b) {                                                           \
    parts_##T x = {a}, y = {b};                                                                       \
    parts_i64 r;                                                                                      \
    FOR_PARTS(r.part[j] = (pi64)(x.part[j] op y.part[j]))                                             \
    return i32_from_i64(r.whole);                                                                     \
  }
#define COMPARE_BOOL(T, name, op) INLINE vbool name##_bool(vbool a, vbool b) { return (vu32)a op (vu32)b; }

#define SPLAT_WHOLE(T, x) return (v##T){EACH_LANE(LANE_VALUE, x)}
/* GCC would fill a vector of two registers through memory. x - 0 keeps the sign of a zero. */
#define SPLAT_PARTS(T, x) parts_##T r; FOR_PARTS(r.part[j] = x - (p##T){0}) return r.whole

/* I is the signed integer type as wide as T. */
#define BASICS(T, I, COMPARE, SPLAT)                                                                  \
  COMPARE(T, eq, ==) COMPARE(T, ne, !=) COMPARE(T, lt, <) COMPARE(T, le, <=) COMPARE(T, gt, >)        \
  COMPARE(T, ge, >=)                                                                                  \
  INLINE v##T splat_##T(T x) { SPLAT(T, x); }                                                         \
  INLINE v##T iota_##T(void) { return (v##T){EACH_LANE(LANE_INDEX, 0)}; }                             \
  INLINE v##T neg_##T(v##T x) { return -x; }                                                          \
  INLINE vbool bool_from_##T(v##T x) { return ne_##T(x, (v##T){0}); }                                 \
  INLINE v##T select_##T(vbool mask, v##T a, v##T b) {                                                \
    v##I m = I##_from_i32(mask);                                                                      \
    return (v##T)((m & (v##I)a) | (~m & (v##I)b));                                                    \
  }
BASICS(f32, i32, COMPARE_32, SPLAT_WHOLE) BASICS(i32, i32, COMPARE_32, SPLAT_WHOLE)
BASICS(f64, i64, COMPARE_64, SPLAT_PARTS) BASICS(i64, i64, COMPARE_64, SPLAT_PARTS)
BASICS(i8, i8, COMPARE_NARROW, SPLAT_WHOLE) BASICS(u8, i8, COMPARE_NARROW, SPLAT_WHOLE)
BASICS(i16, i16, COMPARE_NARROW, SPLAT_WHOLE)

COMPARE_BOOL(, eq, ==) COMPARE_BOOL(, ne, !=) COMPARE_BOOL(, lt, <) COMPARE_BOOL(, le, <=)
COMPARE_BOOL(, gt, >) COMPARE_BOOL(, ge, >=)
INLINE vbool splat_bool(int x) { return splat_i32(x ? -1 : 0); }
INLINE vbool select_bool(vbool mask, vbool a, vbool b) { return select_i32(mask, a, b); }
INLINE vbool maximum_bool(vbool a, vbool b) { return a | b; }
INLINE vbool minimum_bool(vbool a, vbool b) { return a & b; }
INLINE vbool bool_from_bool(vbool x) { return x; }
INLINE vbool first_lanes(i64 n) { return iota_i32() < splat_i32(n < 0 ? 0 : n > LANES ? LANES : (i32)n); }

INLINE int any(vbool mask) {
#if defined(TC_AVX512)
  u16 bits;
  __asm__("vpmovd2m %1, %0" : "=k"(bits) : "v"(mask));
#elif defined(TC_AVX)
  int bits;
  __asm__("vmovmskps %1, %0" : "=r"(bits) : "x"(mask));
#else
  union { vbool lanes; u64 pairs[LANES / 2]; } in = {mask};
  u64 bits = in.pairs[0] | in.pairs[LANES / 2 - 1];
#endif
  return bits != 0;
}
INLINE int all(vbool mask) { return !any(~mask); }

/* ---- Float arithmetic ---- */

#if defined(TC_AVX)
#define ONE_INSTRUCTION(name, x86, arm)                                                               \
  INLINE vf32 name##_f32(vf32 x) { vf32 r; __asm__(x86("ps") " %1, %0" : "=v"(r) : "v"(x)); return r; } \
  INLINE vf64 name##_f64(vf64 x) {                                                                    \
    parts_f64 in = {x}, r;                                                                            \
    FOR_PARTS(__asm__(x86("pd") " %1, %0" : "=v"(r.part[j]) : "v"(in.part[j])))                       \
    return r.whole;                                                                                   \
  }
#elif defined(__aarch64__)
#if LANES == 4
#define ARM_F32 ".4s"
#else
#define ARM_F32 ".2s"
#endif
#define ONE_INSTRUCTION(name, x86, arm)                                                               \
  INLINE vf32 name##_f32(vf32 x) { __asm__(arm " %0" ARM_F32 ", %0" ARM_F32 : "+w"(x)); return x; }   \
  INLINE vf64 name##_f64(vf64 x) {                                                                    \
    parts_f64 r = {x};                                                                                \
    FOR_PARTS(__asm__(arm " %0.2d, %0.2d" : "+w"(r.part[j])))                                         \
    return r.whole;                                                                                   \
  }
#else
#define ONE_INSTRUCTION(name, x86, arm)                                                               \
  INLINE vf32 name##_f32(vf32 x) { FOR_LANES(LANES) x[i] = __builtin_##name##f(x[i]); return x; }     \
  INLINE vf64 name##_f64(vf64 x) { FOR_LANES(LANES) x[i] = __builtin_##name(x[i]); return x; }
#endif
#ifdef TC_AVX512
#define X86_ROUND "vrndscale"
#else
#define X86_ROUND "vround"
#endif
#define X86_SQRT(type) "vsqrt" type
#define X86_RINT(type) X86_ROUND type " $8,"
#define X86_FLOOR(type) X86_ROUND type " $9,"
#define X86_CEIL(type) X86_ROUND type " $10,"
#define X86_TRUNC(type) X86_ROUND type " $11,"
ONE_INSTRUCTION(sqrt, X86_SQRT, "fsqrt") ONE_INSTRUCTION(rint, X86_RINT, "frintn")
ONE_INSTRUCTION(floor, X86_FLOOR, "frintm") ONE_INSTRUCTION(ceil, X86_CEIL, "frintp")
ONE_INSTRUCTION(trunc, X86_TRUNC, "frintz")

/* On x86 a builtin, so that the compiler picks which operand to overwrite. */
#ifndef __has_builtin
#define __has_builtin(name) 0
#endif
#if __has_builtin(__builtin_elementwise_fma)
#define FMA_F32 __builtin_elementwise_fma
#define FMA_F64 __builtin_elementwise_fma
#elif defined(TC_AVX)
#if LANES == 16
#define FMA_F32(a, b, c) __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4)
#elif LANES == 8
#define FMA_F32 __builtin_ia32_vfmaddps256
#else
#define FMA_F32 __builtin_ia32_vfmaddps
#endif
#ifdef TC_AVX512
#define FMA_F64(a, b, c) __builtin_ia32_vfmaddpd512_mask(a, b, c, -1, 4)
#else
#define FMA_F64 __builtin_ia32_vfmaddpd256
#endif
#elif defined(__aarch64__)
#define ARM_FMA(a, b, c, T) ({ __asm__("fmla %0" T ", %1" T ", %2" T : "+w"(c) : "w"(a), "w"(b)); c; })
#define FMA_F32(a, b, c) ARM_FMA(a, b, c, ARM_F32)
#define FMA_F64(a, b, c) ARM_FMA(a, b, c, ".2d")
#else
#define FMA_F32(a, b, c) ({ FOR_LANES(LANES) c[i] = __builtin_fmaf(a[i], b[i], c[i]); c; })
#define FMA_F64(a, b, c) ({ FOR_LANES(2) c[i] = __builtin_fma(a[i], b[i], c[i]); c; })
#endif
INLINE vf32 fma_f32(vf32 a, vf32 b, vf32 c) { return FMA_F32(a, b, c); }
INLINE vf64 fma_f64(vf64 a, vf64 b, vf64 c) {
  parts_f64 x = {a}, y = {b}, r = {c};
  FOR_PARTS(r.part[j] = FMA_F64(x.part[j], y.part[j], r.part[j]))
  return r.whole;
}

#define FLOAT_BASICS(T, I, MAGNITUDE)                                                                 \
  INLINE v##T abs_##T(v##T x) { return (v##T)((v##I)x & MAGNITUDE); }                                 \
  INLINE v##T copysign_##T(v##T x, v##T s) { return (v##T)(((v##I)x & MAGNITUDE) | ((v##I)s & ~MAGNITUDE)); } \
  INLINE vbool signbit_##T(v##T x) { return lt_##I((v##I)x, (v##I){0}); }                             \
  INLINE vbool isnan_##T(v##T x) { return ne_##T(x, x); }                                             \
  INLINE v##T round_##T(v##T x) { return rint_##T(x); }                                               \
  INLINE v##T reciprocal_##T(v##T x) { return 1 / x; }                                                \
  INLINE v##T rsqrt_##T(v##T x) { return 1 / sqrt_##T(x); }
FLOAT_BASICS(f32, i32, 0x7fffffff) FLOAT_BASICS(f64, i64, 0x7fffffffffffffffLL)

/* at_least(bound, x) and at_most(bound, x) are x where either is NaN, as x86's own max and min are. */
#if defined(TC_AVX)
#define BOUND(name, instruction, passes)                                                              \
  INLINE vf32 name##_f32(vf32 bound, vf32 x) {                                                        \
    __asm__(instruction "ps %2, %1, %0" : "=v"(x) : "v"(bound), "v"(x));                              \
    return x;                                                                                         \
  }                                                                                                   \
  INLINE vf64 name##_f64(vf64 bound, vf64 x) {                                                        \
    parts_f64 b = {bound}, r = {x};                                                                   \
    FOR_PARTS(__asm__(instruction "pd %2, %1, %0" : "=v"(r.part[j]) : "v"(b.part[j]), "v"(r.part[j]))) \
    return r.whole;                                                                                   \
  }
#else
#define BOUND(name, instruction, passes)                                                              \
  INLINE vf32 name##_f32(vf32 bound, vf32 x) { return select_f32(passes##_f32(x, bound), bound, x); } \
  INLINE vf64 name##_f64(vf64 bound, vf64 x) { return select_f64(passes##_f64(x, bound), bound, x); }
#endif
BOUND(at_least, "vmax", lt) BOUND(at_most, "vmin", gt)

#if defined(TC_AVX512)
#define EXTREMUM_F32(name, instruction, bounded)                                                      \
  INLINE vf32 name##_f32(vf32 a, vf32 b) {                                                            \
    u16 ordered;                                                                                      \
    __asm__("vcmpordps %1, %1, %0" : "=Yk"(ordered) : "v"(a));                                        \
    __asm__(instruction " %1, %0, %0%{%2%}" : "+v"(a) : "v"(b), "Yk"(ordered));                       \
    return a;                                                                                         \
  }
#else
#define EXTREMUM_F32(name, instruction, bounded)                                                      \
  INLINE vf32 name##_f32(vf32 a, vf32 b) { return (vf32)((vi32)bounded(a, b) | (a != a)); }
#endif
EXTREMUM_F32(maximum, "vmaxps", at_least_f32) EXTREMUM_F32(minimum, "vminps", at_most_f32)
INLINE vf64 maximum_f64(vf64 a, vf64 b) { return select_f64(gt_f64(a, b) | isnan_f64(a), a, b); }
INLINE vf64 minimum_f64(vf64 a, vf64 b) { return select_f64(lt_f64(a, b) | isnan_f64(a), a, b); }

/* ---- Integer arithmetic. U is the unsigned type as wide as T. ---- */

#define INTEGER_BASICS(T, U)                                                                          \
  INLINE v##T abs_##T(v##T x) { return select_##T(lt_##T(x, (v##T){0}), -x, x); }                     \
  INLINE v##T maximum_##T(v##T a, v##T b) { return select_##T(gt_##T(a, b), a, b); }                  \
  INLINE v##T minimum_##T(v##T a, v##T b) { return select_##T(lt_##T(a, b), a, b); }                  \
  OUTLINE v##T pow_##T(v##T a, v##T b) {                                                              \
    FOR_LANES(LANES) a[i] = (T)integer_power(a[i], b[i]);                                             \
    return a;                                                                                         \
  }                                                                                                   \
  INLINE vbool shift_fits_##T(v##T count) { return eq_##T(count & (T)-(8 * sizeof(T)), (v##T){0}); }  \
  INLINE v##T shift_left_##T(v##T a, v##T count) {                                                    \
    v##U shifted = (v##U)a << ((v##U)count & (U)(8 * sizeof(T) - 1));                                 \
    return select_##T(shift_fits_##T(count), (v##T)shifted, (v##T){0});                               \
  }                                                                                                   \
  INLINE v##T shift_right_##T(v##T a, v##T count) {                                                   \
    v##T shifted = a >> (count & (T)(8 * sizeof(T) - 1));                                             \
    return select_##T(shift_fits_##T(count), shifted, a >> (T)(8 * sizeof(T) - 1) >> 1);              \
  }

INLINE u64 integer_power(i64 base, i64 exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
  u64 result = 1;
  for (u64 square = base; exponent; exponent >>= 1, square *= square)
    if (exponent & 1) result *= square;
  return result;
}
INTEGER_BASICS(i8, u8) INTEGER_BASICS(u8, u8) INTEGER_BASICS(i16, u16) INTEGER_BASICS(i32, u32) INTEGER_BASICS(i64, u64)

INLINE vu32 mix_bits(vu32 bits) {
  bits = (bits ^ (bits >> 16)) * 0x85ebca6bu;
  bits = (bits ^ (bits >> 13)) * 0xc2b2ae35u;
  return bits ^ (bits >> 16);
}
INLINE vi32 random_bits_i32(vi32 counter, vi32 first_key, vi32 second_key) {
  return (vi32)mix_bits(mix_bits((vu32)counter + (vu32)first_key) ^ (vu32)second_key);
}

/* ---- Conversions ---- */

#define DIRECT(D, S) INLINE v##D D##_from_##S(v##S x) { return CONVERT(x, D); }
#define THROUGH(D, M, S) INLINE v##D D##_from_##S(v##S x) { return D##_from_##M(M##_from_##S(x)); }
/* C leaves NaN and values out of range undefined. They give the least integer, as torch does on x86. */
#define TRUNCATE(D, S, LIMIT)                                                                         \
  INLINE v##D D##_from_##S(v##S x) {                                                                  \
    return CONVERT(select_##S(lt_##S(abs_##S(x), splat_##S(LIMIT)), x, splat_##S(-LIMIT)), D);        \
  }
DIRECT(f32, f32) DIRECT(f32, f64) DIRECT(f32, i32) DIRECT(f32, i64)
DIRECT(f64, f32) DIRECT(f64, f64) DIRECT(f64, i32) DIRECT(f64, i64) DIRECT(i64, i64)
TRUNCATE(i32, f32, 0x1p31f) TRUNCATE(i32, f64, 0x1p31) TRUNCATE(i64, f32, 0x1p63f) TRUNCATE(i64, f64, 0x1p63)
INLINE vi32 i32_from_bool(vbool x) { return x & 1; }
INLINE vf32 f32_from_bool(vbool x) { return (vf32)(x & (vi32)splat_f32(1)); }
#define FROM_NARROW(S)                                                                                \
  THROUGH(f64, i32, S) THROUGH(i64, i32, S) THROUGH(i8, i32, S) THROUGH(u8, i32, S) THROUGH(i16, i32, S)
FROM_NARROW(i8) FROM_NARROW(u8) FROM_NARROW(i16)
THROUGH(f32, i32, i8) THROUGH(f32, i32, u8) THROUGH(f32, i32, i16)
THROUGH(f64, i32, bool) THROUGH(i64, i32, bool) THROUGH(i8, i32, bool) THROUGH(u8, i32, bool) THROUGH(i16, i32, bool)
THROUGH(i8, i32, i64) THROUGH(u8, i32, i64) THROUGH(i16, i32, i64)
THROUGH(i8, i32, f32) THROUGH(u8, i64, f32) THROUGH(i16, i32, f32)
THROUGH(i8, i32, f64) THROUGH(u8, i64, f64) THROUGH(i16, i32, f64)

/* ---- Integer division. Below 2^52 the float64 quotient truncates to the exact one, and is far quicker. ---- */

OUTLINE vi64 div_large(vi64 a, vi64 b) {
  FOR_LANES(LANES) a[i] = b[i] == 0 ? 0 : b[i] == -1 ? -a[i] : a[i] / b[i];
  return a;
}
INLINE vi64 div_i64(vi64 a, vi64 b) {
  if (__builtin_expect(any(bool_from_i64((vi64)((vu64)(a + (1LL << 52)) >> 53))), 0)) return div_large(a, b);
  vf64 quotient = f64_from_i64(a) / f64_from_i64(b);
  return CONVERT(select_f64(bool_from_i64(b), quotient, (vf64){0}), i64);
}
#define NARROW_DIV(T)                                                                                 \
  INLINE v##T div_##T(v##T a, v##T b) { return T##_from_i64(div_i64(i64_from_##T(a), i64_from_##T(b))); }
#define FMOD(T)                                                                                       \
  INLINE v##T fmod_##T(v##T a, v##T b) { return select_##T(bool_from_##T(b), a - div_##T(a, b) * b, b); }
NARROW_DIV(i8) NARROW_DIV(u8) NARROW_DIV(i16) NARROW_DIV(i32)
FMOD(i8) FMOD(u8) FMOD(i16) FMOD(i32) FMOD(i64)

/* ---- Across lanes ---- */

#define ADD(a, b) ((a) + (b))
#define MULTIPLY(a, b) ((a) * (b))
#define GREATER(a, b) ((a) > (b) || (a) != (a) ? (a) : (b))
#define LESSER(a, b) ((a) < (b) || (a) != (a) ? (a) : (b))
#define BUTTERFLY(x, combine, distance)                                                               \
  if (LANES > distance) x = combine(x, SHUFFLE(x, x, LANE_XOR, distance % LANES));
#define REDUCE_F32(name, combine)                                                                     \
  INLINE f32 reduce_##name##_f32(vf32 x) {                                                            \
    BUTTERFLY(x, combine, 8) BUTTERFLY(x, combine, 4) BUTTERFLY(x, combine, 2) BUTTERFLY(x, combine, 1) \
    return x[0];                                                                                      \
  }
REDUCE_F32(sum, ADD) REDUCE_F32(prod, MULTIPLY) REDUCE_F32(max, maximum_f32) REDUCE_F32(min, minimum_f32)

#define REDUCE(T, name, combine)                                                                      \
  INLINE T reduce_##name##_##T(v##T x) {                                                              \
    T total = x[0];                                                                                   \
    for (int i = 1; i < LANES; i++) total = combine(total, x[i]);                                     \
    return total;                                                                                     \
  }
#define REDUCTIONS(T) REDUCE(T, sum, ADD) REDUCE(T, prod, MULTIPLY) REDUCE(T, max, GREATER) REDUCE(T, min, LESSER)
REDUCTIONS(f64) REDUCTIONS(i8) REDUCTIONS(u8) REDUCTIONS(i16) REDUCTIONS(i32) REDUCTIONS(i64)
INLINE int reduce_max_bool(vbool x) { return any(x); }
INLINE int reduce_min_bool(vbool x) { return all(x); }

/* Each stage swaps one bit of the row number with the same bit of the lane number. */
#define UPPER_ROW(i, k) ((i) & (k) ? LANES + ((i) ^ (k)) : (i))
#define LOWER_ROW(i, k) ((i) & (k) ? LANES + (i) : (i) ^ (k))
#define TRANSPOSE_STAGE(k)                                                                            \
  _Pragma("GCC unroll 16") FOR_LANES(LANES) if (k && !(i & k)) {                                      \
    vf32 upper = rows[i], lower = rows[i | k];                                                        \
    rows[i] = SHUFFLE(upper, lower, UPPER_ROW, k);                                                    \
    rows[i | k] = SHUFFLE(upper, lower, LOWER_ROW, k);                                                \
  }
INLINE void transpose_f32(vf32 rows[LANES]) {
  TRANSPOSE_STAGE((8 % LANES)) TRANSPOSE_STAGE((4 % LANES)) TRANSPOSE_STAGE((2 % LANES)) TRANSPOSE_STAGE(1)
}
