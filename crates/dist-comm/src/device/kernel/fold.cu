// Folds rows of elements by the pairwise tree, with the bits of the CPU's fold.
//
// A thread folds 16 bytes of every row, so each byte is read once and the result written once.
// Float arithmetic uses the `_rn` intrinsics, which no compiler fuses. No header is needed.
//
// `cargo xtask gpu-test --write-ptx` makes fold.ptx from this file.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define INLINE static __device__ __forceinline__

struct alignas(16) Pack { u64 low, high; };
template <class T> struct Complex { T re, im; };

// What tells apart the reductions that share a kernel. `variant.rs` fills it.
struct Constants { u64 first, second; };

INLINE float add(float a, float b) { return __fadd_rn(a, b); }
INLINE double add(double a, double b) { return __dadd_rn(a, b); }
INLINE float multiply(float a, float b) { return __fmul_rn(a, b); }
INLINE double multiply(double a, double b) { return __dmul_rn(a, b); }
template <class T> INLINE T add(T a, T b) { return a + b; }
template <class T> INLINE T multiply(T a, T b) { return 1u * a * b; }
template <class T> INLINE Complex<T> multiply(Complex<T> a, Complex<T> b) {
  return {add(multiply(a.re, b.re), -multiply(a.im, b.im)),
          add(multiply(a.re, b.im), multiply(a.im, b.re))};
}

struct Add { template <class T> INLINE T combine(T a, T b) { return add(a, b); } };
struct Multiply { template <class T> INLINE T combine(T a, T b) { return multiply(a, b); } };
struct Least { template <class T> INLINE T combine(T a, T b) { return a < b ? a : b; } };
struct And { template <class T> INLINE T combine(T a, T b) { return a & b; } };
struct Or { template <class T> INLINE T combine(T a, T b) { return a | b; } };
struct Xor { template <class T> INLINE T combine(T a, T b) { return a ^ b; } };

// A format turns what is `Stored` into the `Value` to combine, and back. A row is aligned for `Unit`.

template <class T, class U = T> struct Plain {
  typedef T Stored; typedef T Value; typedef U Unit;
  INLINE T load(T stored, Constants) { return stored; }
  INLINE T store(T value, Constants) { return value; }
};

// The float formats multiply the result by `first`, which is 1 for all but a mean.
struct F32 : Plain<float, u32> {
  INLINE float store(float value, Constants c) { return multiply(value, __uint_as_float(c.first)); }
};

struct F64 : Plain<double, u64> {
  INLINE double store(double value, Constants c) { return multiply(value, __longlong_as_double(c.first)); }
};

struct F16 {
  typedef u16 Stored; typedef float Value; typedef u16 Unit;
  INLINE float load(u16 stored, Constants) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(stored));
    return value;
  }
  INLINE u16 store(float value, Constants c) {
    u16 stored;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(stored) : "f"(F32::store(value, c)));
    return stored;
  }
};

// Rounded with integers, since GPUs before Ampere have no instruction for it.
struct Bf16 {
  typedef u16 Stored; typedef float Value; typedef u16 Unit;
  INLINE float load(u16 stored, Constants) { return __uint_as_float((u32)stored << 16); }
  INLINE u16 store(float value, Constants c) {
    float scaled = F32::store(value, c);
    u32 bits = __float_as_uint(scaled);
    return scaled != scaled ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

// Integers as keys, of which the least wins. `first` flips the sign bit, and for a maximum the rest.
template <class T> struct IntegerKey : Plain<T> {
  INLINE T load(T stored, Constants c) { return stored ^ (T)c.first; }
  INLINE T store(T key, Constants c) { return key ^ (T)c.first; }
};

// Floats as keys, with -0 below +0. `first` is all ones for a maximum, and `second` is infinity.
// Every NaN is key 0, which no number has.
template <class T> struct FloatKey : Plain<T> {
  enum : T { SIGN = (T)1 << (8 * sizeof(T) - 1) };
  INLINE T load(T bits, Constants c) {
    T key = (bits & SIGN ? (T)~bits : bits | SIGN) ^ (T)c.first;
    return (T)(bits & ~SIGN) > (T)c.second ? 0 : key;
  }
  INLINE T store(T key, Constants c) {
    T ordered = key ^ (T)c.first, infinity = c.second;
    return key == 0 ? infinity | infinity >> 1 : ordered & SIGN ? ordered ^ SIGN : (T)~ordered;
  }
};

// Eight bytes at once. If `first` is set they are truth values, and any but zero reads as 1.
struct Bytes : Plain<u64, u8> {
  INLINE u64 load(u64 bytes, Constants c) {
    const u64 LOW = 0x7f7f7f7f7f7f7f7f;
    return c.first ? ((((bytes & LOW) + LOW) | bytes) & ~LOW) >> 7 : bytes;
  }
};

// The slow way to a pack, for the end of a row and for rows that are not aligned to 16 bytes.
template <class Unit> INLINE Pack read_units(const u8 *from, u32 bytes) {
  Pack pack = {0, 0};
#pragma unroll 1
  for (u32 at = 0; at < bytes; at += sizeof(Unit)) {
    u64 unit = (u64)*(const Unit *)(from + at) << (at % 8 * 8);
    pack.low |= at < 8 ? unit : 0;
    pack.high |= at < 8 ? 0 : unit;
  }
  return pack;
}

template <class Unit> INLINE void write_units(u8 *to, u32 bytes, Pack pack) {
#pragma unroll 1
  for (u32 at = 0; at < bytes; at += sizeof(Unit))
    *(Unit *)(to + at) = (at < 8 ? pack.low : pack.high) >> (at % 8 * 8);
}

// The values of one pack.
template <class Format, class Op> struct Lanes {
  enum { COUNT = sizeof(Pack) / sizeof(typename Format::Stored) };
  typename Format::Value lane[COUNT];

  INLINE Lanes load(Pack pack, Constants constants) {
    typename Format::Stored stored[COUNT];
    memcpy(stored, &pack, sizeof(pack));
    Lanes lanes;
#pragma unroll
    for (int i = 0; i < COUNT; i++) lanes.lane[i] = Format::load(stored[i], constants);
    return lanes;
  }

  INLINE Pack store(Lanes lanes, Constants constants) {
    typename Format::Stored stored[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; i++) stored[i] = Format::store(lanes.lane[i], constants);
    Pack pack;
    memcpy(&pack, stored, sizeof(pack));
    return pack;
  }

  INLINE Lanes combine(Lanes left, Lanes right) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) left.lane[i] = Op::combine(left.lane[i], right.lane[i]);
    return left;
  }
};

// Row `r` is at `rows + r * stride`, but for row 1, which is at `second_row`. `out` may be a row.
template <class Format, class Op>
INLINE void fold(u8 *out, const u8 *rows, u64 stride, const u8 *second_row, u32 row_count,
                 u64 row_bytes, Constants constants) {
  typedef Lanes<Format, Op> L;
  typedef typename Format::Unit Unit;
  u64 at = ((u64)blockIdx.x * blockDim.x + threadIdx.x) * sizeof(Pack);
  if (at >= row_bytes) return;
  u32 bytes = row_bytes - at < sizeof(Pack) ? row_bytes - at : sizeof(Pack);
  bool is_whole = bytes == sizeof(Pack) && ((u64)out | (u64)rows | stride | (u64)second_row) % sizeof(Pack) == 0;

  // Four rows make a subtree in registers. Finished subtrees wait here like the digits of a binary
  // counter, which is deep enough for 2^20 rows.
  L waiting[18];
  u32 depth = 0;
  L result;
#pragma unroll 1
  for (u32 first = 0;; first += 4) {
    u32 left = row_count - first;
    const u8 *from[4];
    Pack pack[4] = {};
#pragma unroll
    for (u32 i = 0; i < 4; i++) from[i] = (first + i == 1 ? second_row : rows + (first + i) * stride) + at;
    // All loads are under way before the first is used.
    if (is_whole) {
#pragma unroll
      for (u32 i = 0; i < 4; i++)
        if (i < left) pack[i] = *(const Pack *)from[i];
    } else {
#pragma unroll
      for (u32 i = 0; i < 4; i++)
        if (i < left) pack[i] = read_units<Unit>(from[i], bytes);
    }

    result = L::load(pack[0], constants);
    if (left > 1) result = L::combine(result, L::load(pack[1], constants));
    if (left > 2) {
      L right = L::load(pack[2], constants);
      if (left > 3) right = L::combine(right, L::load(pack[3], constants));
      result = L::combine(result, right);
    }

    bool is_last = left <= 4;
#pragma unroll 1
    for (u32 carry = first / 4; is_last ? depth > 0 : carry & 1; carry >>= 1)
      result = L::combine(waiting[--depth], result);
    if (is_last) break;
    waiting[depth++] = result;
  }

  Pack pack = L::store(result, constants);
  if (is_whole) *(Pack *)(out + at) = pack;
  else write_units<Unit>(out + at, bytes, pack);
}

// Four elements of a row whose half types are `wide`, which is as f32, or are not.
template <class Half> struct Quad {
  INLINE Pack read(const u8 *row, u64 at, u32 bytes, bool wide) {
    const u8 *from = row + (at << wide);
    bytes <<= wide;
    if (bytes == 16 && (u64)from % 16 == 0) return *(const Pack *)from;
    if (bytes == 8 && (u64)from % 8 == 0) return {*(const u64 *)from, 0};
    return read_units<u16>(from, bytes);
  }

  INLINE void write(u8 *row, u64 at, u32 bytes, bool wide, Pack pack) {
    u8 *to = row + (at << wide);
    bytes <<= wide;
    if (bytes == 16 && (u64)to % 16 == 0) *(Pack *)to = pack;
    else if (bytes == 8 && (u64)to % 8 == 0) *(u64 *)to = pack.low;
    else write_units<u16>(to, bytes, pack);
  }

  INLINE float get(Pack pack, int i, bool wide, Constants c) {
    u32 single = (i < 2 ? pack.low : pack.high) >> (i % 2 * 32);
    return wide ? __uint_as_float(single) : Half::load(pack.low >> (i * 16), c);
  }
};

// One node of the tree for half types, whose partial results are f32. Bits 0, 1 and 2 of `second`
// are set if `left`, `right` and `out` hold partial results. `row_bytes` counts half types.
template <class Half, class Op>
INLINE void fold_pair(u8 *out, const u8 *left, const u8 *right, u64 row_bytes, Constants c) {
  typedef Quad<Half> Q;
  u64 at = ((u64)blockIdx.x * blockDim.x + threadIdx.x) * 8;
  if (at >= row_bytes) return;
  u32 bytes = row_bytes - at < 8 ? row_bytes - at : 8;
  bool wide_left = c.second & 1, wide_right = c.second & 2, wide_out = c.second & 4;
  Pack a = Q::read(left, at, bytes, wide_left), b = Q::read(right, at, bytes, wide_right);
  Pack singles = {0, 0}, halves = {0, 0};
#pragma unroll
  for (int i = 0; i < 4; i++) {
    float value = Op::combine(Q::get(a, i, wide_left, c), Q::get(b, i, wide_right, c));
    (i < 2 ? singles.low : singles.high) |= (u64)__float_as_uint(value) << (i % 2 * 32);
    halves.low |= (u64)Half::store(value, c) << (i * 16);
  }
  Q::write(out, at, bytes, wide_out, wide_out ? singles : halves);
}

#define ENTRY(name)                                                                         \
  extern "C" __global__ void name(u8 *out, const u8 *rows, u64 stride, const u8 *second_row, \
                                  u32 row_count, u64 row_bytes, u64 first, u64 second)
#define KERNEL(name, op, ...) \
  ENTRY(name) { fold<__VA_ARGS__, op>(out, rows, stride, second_row, row_count, row_bytes, {first, second}); }
#define PAIR(name, op, format) \
  ENTRY(name) { fold_pair<format, op>(out, rows, second_row, row_bytes, {first, second}); }

#define ARITHMETIC(type, ...) KERNEL(sum_##type, Add, __VA_ARGS__) KERNEL(product_##type, Multiply, __VA_ARGS__)
#define INTEGER(type) ARITHMETIC(type, Plain<type>) KERNEL(extreme_##type, Least, IntegerKey<type>)

ARITHMETIC(f16, F16)
ARITHMETIC(bf16, Bf16)
PAIR(sum_pair_f16, Add, F16)
PAIR(sum_pair_bf16, Add, Bf16)
PAIR(product_pair_f16, Multiply, F16)
PAIR(product_pair_bf16, Multiply, Bf16)
ARITHMETIC(f32, F32)
ARITHMETIC(f64, F64)
KERNEL(product_complex_f32, Multiply, Plain<Complex<float>, u32>)
KERNEL(product_complex_f64, Multiply, Plain<Complex<double>, u64>)
KERNEL(extreme_half, Least, FloatKey<u16>)
KERNEL(extreme_f32, Least, FloatKey<u32>)
KERNEL(extreme_f64, Least, FloatKey<u64>)
INTEGER(u8)
INTEGER(u16)
INTEGER(u32)
INTEGER(u64)
KERNEL(bit_and, And, Bytes)
KERNEL(bit_or, Or, Bytes)
KERNEL(bit_xor, Xor, Bytes)
