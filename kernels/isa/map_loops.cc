// Elementwise arithmetic on Eigen's packets. Each step is one correctly rounded operation.
#include <Eigen/Core>
#include <utility>

#include "lowbit/kernels/isa/isa.h"
#include "lowbit/kernels/isa/narrow_float.h"

namespace lowbit::LOWBIT_ISA {
namespace {

namespace ei = Eigen::internal;
using Rounding = MapOptions::Rounding;

// The processor's own prefetching falls behind when a loop also reads rows of scales.
template <typename T>
[[gnu::always_inline]] inline void PrefetchElements(const void* data, int64_t first,
                                                    int64_t count) {
  constexpr int64_t kWidth = sizeof(T);
  for (int64_t i = 0; i < count * kWidth; i += kCacheLine) Prefetch(data, first * kWidth + i);
}

template <typename Byte>
ei::packet_traits<float>::type WidenBytes(const void* data, int64_t first) {
  const void* bytes = static_cast<const char*>(data) + first;
#ifdef __AVX512F__
  const auto codes = LoadAt<__m128i>(bytes, 0);
  return _mm512_cvtepi32_ps(std::is_signed_v<Byte> ? _mm512_cvtepi8_epi32(codes)
                                                   : _mm512_cvtepu8_epi32(codes));
#elif defined(__AVX2__)
  const __m128i codes = _mm_loadu_si64(bytes);
  return _mm256_cvtepi32_ps(std::is_signed_v<Byte> ? _mm256_cvtepi8_epi32(codes)
                                                   : _mm256_cvtepu8_epi32(codes));
#else
  float values[ei::packet_traits<float>::size];
  for (size_t i = 0; i < std::size(values); ++i) values[i] = LoadAt<Byte>(bytes, i);
  return ei::ploadu<ei::packet_traits<float>::type>(values);
#endif
}

template <typename T>
struct FloatLoops {
  using P = typename ei::packet_traits<T>::type;
  static constexpr int64_t kLanes = ei::packet_traits<T>::size;

  static P Splat(double value) { return ei::pset1<P>(static_cast<T>(value)); }
  static P Load(const void* data, int64_t index) {
    return ei::ploadu<P>(static_cast<const T*>(data) + index);
  }
  static P OneIf(P mask) { return ei::pand(mask, Splat(1)); }
  // Eigen's rounding without SSE4 loses the sign of a zero.
  static P SignedAs(P value, P x) { return ei::por(ei::pabs(value), ei::pand(x, Splat(-0.0))); }

  static P Abs(P x) { return ei::pabs(x); }
  static P Negate(P x) { return ei::pxor(x, Splat(-0.0)); }
  static P Relu(P x) { return Maximum(x, Splat(0)); }
  static P Floor(P x) { return SignedAs(ei::pfloor(x), x); }
  static P Ceil(P x) { return SignedAs(ei::pceil(x), x); }
  static P Round(P x) { return SignedAs(ei::print(x), x); }
  static P Sqrt(P x) { return ei::psqrt(x); }
  static P Add(P a, P b) { return ei::padd(a, b); }
  static P Subtract(P a, P b) { return ei::psub(a, b); }
  static P Multiply(P a, P b) { return ei::pmul(a, b); }
  static P Divide(P a, P b) { return ei::pdiv(a, b); }
  // Both keep a NaN on either side.
  static P Minimum(P a, P b) { return ei::pselect(ei::pcmp_eq(b, b), ei::pmin(a, b), b); }
  static P Maximum(P a, P b) { return ei::pselect(ei::pcmp_eq(b, b), ei::pmax(a, b), b); }
  static P PRelu(P a, P b) { return ei::pselect(ei::pcmp_lt(a, Splat(0)), Multiply(a, b), a); }
  static P Equal(P a, P b) { return OneIf(ei::pcmp_eq(a, b)); }
  static P Less(P a, P b) { return OneIf(ei::pcmp_lt(a, b)); }
  static P LessEqual(P a, P b) { return OneIf(ei::pcmp_le(a, b)); }
  static P Where(P test, P a, P b) { return ei::pselect(ei::pcmp_eq(test, Splat(0)), b, a); }
  static P ScaleShift(P x, P scale, P shift) { return Add(Multiply(x, scale), shift); }
  static P Dequantize(P x, P scale, P zero) { return Multiply(Subtract(x, zero), scale); }

  static P RoundAs(Rounding rounding, P x) {
    const P magnitude = Abs(x);
    const P down = ei::pfloor(magnitude);
    const P fraction = Subtract(magnitude, down);
    switch (rounding) {
      case Rounding::kHalfEven:
        return Round(x);
      case Rounding::kHalfUp:
        return SignedAs(Add(down, LessEqual(Splat(0.5), fraction)), x);
      case Rounding::kHalfDown:
        return SignedAs(Add(down, Less(Splat(0.5), fraction)), x);
      case Rounding::kFloor:
        return Floor(x);
      case Rounding::kCeil:
        return Ceil(x);
      case Rounding::kDown:
        return SignedAs(down, x);
      case Rounding::kUp:
        return SignedAs(ei::pceil(magnitude), x);
    }
    return x;
  }

  struct WholeToByte {
    int32_t operator()(T code) const { return static_cast<int32_t>(code); }
  };
  struct WholeToNibble : WholeToByte {};

  template <int64_t kLength>
  struct Packets {
    P at[kLength / kLanes];
  };

  template <int64_t kLength, bool kWidens>
  static Packets<kLength> Read(const Stream& stream, int64_t first) {
    const auto each = [](auto load) {
      Packets<kLength> packets;
#pragma GCC unroll 32
      for (int64_t i = 0; i < kLength; i += kLanes) packets.at[i / kLanes] = load(i);
      return packets;
    };
    if constexpr (kWidens) {
      if (stream.storage == Stream::Storage::kU8) {
        return each([&](int64_t i) { return WidenBytes<uint8_t>(stream.data, first + i); });
      }
      if (stream.storage == Stream::Storage::kI8) {
        return each([&](int64_t i) { return WidenBytes<int8_t>(stream.data, first + i); });
      }
    }
    if (stream.repeats) return each([&](int64_t) { return Load(stream.data, 0); });
    return each([&](int64_t i) { return Load(stream.data, first + i); });
  }

  // The results are stored as they are, or else as the bytes that `to_byte` makes of them.
  template <size_t... kPorts, typename ToByte>
  [[gnu::flatten]] static void Apply(std::index_sequence<kPorts...>, const Stream* in, void* out,
                                     int64_t count, auto compute, ToByte to_byte) {
    using Out = std::conditional_t<std::is_null_pointer_v<ToByte>, T, uint8_t>;
    constexpr bool kWidens = sizeof...(kPorts) >= 3 && std::is_same_v<T, float>;
    // A copy, since the bytes written might alias the original.
    const Stream streams[] = {in[kPorts]...};
    const auto run = [&]<int64_t kLength>(int64_t first) {
      const Packets<kLength> operands[] = {Read<kLength, kWidens>(streams[kPorts], first)...};
      alignas(64) T codes[kLength];
      T* results = std::is_same_v<Out, T> ? static_cast<T*>(out) + first : codes;
#pragma GCC unroll 32
      for (int64_t i = 0; i < kLength; i += kLanes) {
        ei::pstoreu(results + i, compute(operands[kPorts].at[i / kLanes]...));
      }
      if constexpr (std::is_same_v<ToByte, WholeToNibble>) {
        uint8_t bytes[kLength];
        for (int64_t i = 0; i < kLength; ++i) bytes[i] = to_byte(codes[i]);
        for (int64_t i = 0; i < kLength / 2; ++i) {
          const auto pair = LoadAt<uint16_t>(bytes, i);
          StoreAt<uint8_t>(out, first / 2 + i, (pair & 0x0F) | (pair >> 4 & 0xF0));
        }
      } else if constexpr (!std::is_same_v<Out, T>) {
        for (int64_t i = 0; i < kLength; ++i) StoreAt<uint8_t>(out, first + i, to_byte(codes[i]));
      }
    };
    // Short chunks keep memory busy at an even pace, but narrowing needs several packets at once.
    constexpr int64_t kChunk = std::is_same_v<Out, T>                ? kLoopBlock
                               : std::is_same_v<ToByte, WholeToByte> ? 32
                                                                     : 64;
    // The more operands, the sooner a prefetched line is pushed out again.
    constexpr int64_t kAhead = sizeof...(kPorts) > 3 ? 1536 : 2048;
    int64_t first = 0;
    for (; first + kChunk <= count; first += kChunk) {
      if (kWidens && streams[0].storage != Stream::Storage::kWorkingType) {
        PrefetchElements<uint8_t>(streams[0].data, first + kAhead, kChunk);
        PrefetchElements<Out>(out, first + kAhead, kChunk);
      } else {
        PrefetchElements<T>(streams[0].data, first + kAhead, kChunk);
        if (sizeof...(kPorts) > 3) PrefetchElements<Out>(out, first + kAhead / 2, kChunk);
      }
      run.template operator()<kChunk>(first);
    }
    for (; first < count; first += kLoopBlock) run.template operator()<kLoopBlock>(first);
  }

  template <size_t kInputs, typename ToByte = std::nullptr_t>
  static void Apply(const Stream* in, void* out, int64_t count, auto compute, ToByte to_byte = {}) {
    Apply(std::make_index_sequence<kInputs>(), in, out, count, compute, to_byte);
  }

  template <size_t kInputs, auto kCompute>
  static void Map(const Stream* in, const MapOptions&, void* out, int64_t count) {
    Apply<kInputs>(in, out, count, [](auto... operands) { return kCompute(operands...); });
  }

  // NaN gives `low`.
  static P Clamp(P x, P low, P high) {
    x = x > low ? x : low;
    return x < high ? x : high;
  }

  static void Quantize(const Stream* in, const MapOptions& options, void* out, int64_t count) {
    const P low = Splat(options.low);
    const P high = Splat(options.high);
    const Rounding rounding = options.rounding;
    const bool zero_first = options.zero_first;
    if (options.bytes && rounding == Rounding::kHalfEven && !zero_first) {
      const auto plain = [=](P x, P scale, P zero) {
        return Clamp(Add(ei::print(Divide(x, scale)), zero), low, high);
      };
      return options.nibbles ? Apply<3>(in, out, count, plain, WholeToNibble())
                             : Apply<3>(in, out, count, plain, WholeToByte());
    }
    const auto code = [=](P x, P scale, P zero) {
      const P quotient = Divide(x, scale);
      const P rounded = RoundAs(rounding, zero_first ? Add(quotient, zero) : quotient);
      return Clamp(zero_first ? rounded : Add(rounded, zero), low, high);
    };
    if (options.bytes) return Apply<3>(in, out, count, code, WholeToByte());
    Apply<3>(in, out, count, code);
  }

  static void QuantizeToFloat(const Stream* in, const MapOptions& options, void* out,
                              int64_t count) {
    const auto value = [](P x, P scale, P shift) { return Add(Divide(x, scale), shift); };
    if constexpr (std::is_same_v<T, float>) {
      if (options.bytes) return Apply<3>(in, out, count, value, NarrowFloat(*options.small_float));
    }
    Apply<3>(in, out, count, value);
  }

  static void FakeQuantize(const Stream* in, const MapOptions& options, void* out, int64_t count) {
    const P top = Splat(options.top_level);
    const auto value = [top](P x, P in_low, P in_high, P out_low, P out_high) {
      P level = ei::print(Multiply(Divide(Subtract(x, in_low), Subtract(in_high, in_low)), top));
      level = x > ei::pmax(in_low, in_high) ? top : Abs(level);
      level = x <= ei::pmin(in_low, in_high) ? Splat(0) : level;
      return ScaleShift(level, Divide(Subtract(out_high, out_low), top), out_low);
    };
    if (options.bytes) {
      return Apply<5>(
          in, out, count,
          [value, low = Splat(options.low), high = Splat(options.high)](auto... operands) {
            const P code = ei::print(value(operands...));
            return Clamp(ei::pand(code, ei::pcmp_eq(code, code)), low, high);
          },
          WholeToByte());
    }
    Apply<5>(in, out, count, [value, whole = options.whole](auto... operands) {
      return whole ? Round(value(operands...)) : value(operands...);
    });
  }

  static MapLoop Find(Function function) {
    // In the order of Function.
    static constexpr MapLoop kTable[] = {
        Map<1, Abs>,    Map<1, Negate>,     Map<1, Relu>,    Map<1, Floor>,      Map<1, Ceil>,
        Map<1, Round>,  Map<1, Sqrt>,       Map<2, Add>,     Map<2, Subtract>,   Map<2, Multiply>,
        Map<2, Divide>, Map<2, Minimum>,    Map<2, Maximum>, Map<2, PRelu>,      Map<2, Equal>,
        Map<2, Less>,   Map<2, LessEqual>,  Map<3, Where>,   Map<3, ScaleShift>, QuantizeToFloat,
        Quantize,       Map<3, Dequantize>, FakeQuantize};
    static_assert(std::size(kTable) == static_cast<size_t>(Function::kFakeQuantize) + 1);
    return kTable[static_cast<size_t>(function)];
  }
};

// Eigen 3.4 lacks most integer packets, so the compiler vectorises these.
template <typename T>
struct IntegerLoops {
  static T Add(T a, T b) { return static_cast<T>(static_cast<uint32_t>(a) + b); }
  static T Subtract(T a, T b) { return static_cast<T>(static_cast<uint32_t>(a) - b); }
  static T Multiply(T a, T b) { return static_cast<T>(static_cast<uint32_t>(a) * b); }
  static T Minimum(T a, T b) { return b < a ? b : a; }
  static T Maximum(T a, T b) { return a < b ? b : a; }

  template <auto kCompute>
  static void Map(const Stream* in, const MapOptions&, void* __restrict out, int64_t count) {
    const auto run = [=](auto a, auto b) {
      for (int64_t i = 0; i < count; ++i) StoreAt(out, i, kCompute(a(i), b(i)));
    };
    const auto each = [](const Stream& stream) {
      return [data = stream.data](int64_t i) { return LoadAt<T>(data, i); };
    };
    const auto first = [](const Stream& stream) {
      return [value = LoadAt<T>(stream.data, 0)](int64_t) { return value; };
    };
    if (in[0].repeats && in[1].repeats) return run(first(in[0]), first(in[1]));
    if (in[0].repeats) return run(first(in[0]), each(in[1]));
    if (in[1].repeats) return run(each(in[0]), first(in[1]));
    run(each(in[0]), each(in[1]));
  }

  static MapLoop Find(Function function) {
    switch (function) {
      case Function::kAdd:
        return Map<Add>;
      case Function::kSubtract:
        return Map<Subtract>;
      case Function::kMultiply:
        return Map<Multiply>;
      case Function::kMinimum:
        return Map<Minimum>;
      case Function::kMaximum:
        return Map<Maximum>;
      default:
        return nullptr;
    }
  }
};

}  // namespace

MapLoop FindMap(Function function, Native type) {
  switch (type) {
    case Native::kF32:
      return FloatLoops<float>::Find(function);
    case Native::kF64:
      return FloatLoops<double>::Find(function);
    case Native::kU8:
      return IntegerLoops<uint8_t>::Find(function);
    case Native::kI16:
      return IntegerLoops<int16_t>::Find(function);
    case Native::kI32:
      return IntegerLoops<int32_t>::Find(function);
    default:
      return nullptr;
  }
}

}  // namespace lowbit::LOWBIT_ISA
