// Transposition. A vector is gathered from several rows as it is loaded, so that no shuffle has to
// leave its 16-byte lane.
#include <algorithm>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "lowbit/kernels/isa/isa.h"

namespace lowbit::LOWBIT_ISA {
namespace {

constexpr int64_t kLaneBytes = 16;
constexpr int64_t kMostLanes = kVectorBytes / kLaneBytes;

// Strides are in bytes.
struct Planes {
  const char* in;
  int64_t in_stride;
  int64_t rows;
  int64_t columns;
  char* out;
  int64_t out_stride;
};

// If it streams, it writes whole lines past the caches.
template <typename T, int64_t kLanes, bool kStreams = false>
struct Tile {
  static constexpr int64_t kWidth = sizeof(T);
  static constexpr int64_t kColumns = kLaneBytes / kWidth;
  static constexpr int64_t kRows = kLanes * kColumns;
  // NOLINTNEXTLINE(modernize-use-using): GCC ignores the attribute in an alias of a dependent type.
  typedef T Vector __attribute__((vector_size(kLanes * kLaneBytes)));

  static Vector Gather(const char* in, [[maybe_unused]] int64_t stride) {
#ifdef __AVX2__
    const auto lane = [=](int i) { return LoadAt<__m128i>(in + i * stride, 0); };
    if constexpr (kLanes == 2) return Vector(_mm256_set_m128i(lane(1), lane(0)));
#endif
#ifdef __AVX512F__
    if constexpr (kLanes == 4) {
      const __m512i half = _mm512_inserti32x4(_mm512_castsi128_si512(lane(0)), lane(1), 1);
      return Vector(_mm512_inserti32x4(_mm512_inserti32x4(half, lane(2), 2), lane(3), 3));
    }
#endif
    return LoadAt<Vector>(in, 0);
  }

  static void Store(char* out, Vector vector) {
#ifdef __AVX512F__
    if constexpr (kStreams)
      return _mm512_stream_si512(reinterpret_cast<__m512i*>(out), __m512i(vector));
#endif
    StoreAt(out, 0, vector);
  }

  // Alternates the elements of `a` and `b`, from one half of each lane.
  template <size_t kHalf, size_t... kAt>
  static Vector Zip(Vector a, Vector b, std::index_sequence<kAt...>) {
    return Vector{
        (kAt % 2 == 0 ? a : b)[kAt - kAt % kColumns + (kHalf * kColumns + kAt % kColumns) / 2]...};
  }

  static void Transpose(const char* in, int64_t in_stride, char* out, int64_t out_stride) {
    constexpr std::make_index_sequence<kRows> kAll;
    Vector vectors[kColumns];
#pragma GCC unroll 16
    for (int64_t i = 0; i < kColumns; ++i) {
      vectors[i] = Gather(in + i * in_stride, kColumns * in_stride);
    }
#pragma GCC unroll 4
    for (int64_t done = 1; done < kColumns; done *= 2) {
      Vector zipped[kColumns];
#pragma GCC unroll 8
      for (int64_t i = 0; i < kColumns / 2; ++i) {
        zipped[2 * i] = Zip<0>(vectors[i], vectors[kColumns / 2 + i], kAll);
        zipped[2 * i + 1] = Zip<1>(vectors[i], vectors[kColumns / 2 + i], kAll);
      }
#pragma GCC unroll 16
      for (int64_t i = 0; i < kColumns; ++i) vectors[i] = zipped[i];
    }
#pragma GCC unroll 16
    for (int64_t i = 0; i < kColumns; ++i) Store(out + i * out_stride, vectors[i]);
  }

  static bool Fits(const Planes& planes) {
    return planes.rows >= kRows && planes.columns >= kColumns;
  }

  // The last tile of each side overlaps the one before it.
  template <typename Meanwhile>
  static void Cover(const Planes planes, Meanwhile meanwhile) {
    for (int64_t next_column = 0; next_column < planes.columns; next_column += kColumns) {
      const int64_t column = std::min(next_column, planes.columns - kColumns);
      for (int64_t next_row = 0; next_row < planes.rows; next_row += kRows) {
        const int64_t row = std::min(next_row, planes.rows - kRows);
        meanwhile();
        Transpose(planes.in + row * planes.in_stride + column * kWidth, planes.in_stride,
                  planes.out + column * planes.out_stride + row * kWidth, planes.out_stride);
      }
    }
  }
};

template <typename T>
[[gnu::flatten, gnu::noinline]] void TransposeInCache(const Planes planes) {
  if (Tile<T, kMostLanes>::Fits(planes)) return Tile<T, kMostLanes>::Cover(planes, [] {});
  if (Tile<T, 1>::Fits(planes)) return Tile<T, 1>::Cover(planes, [] {});
  for (int64_t column = 0; column < planes.columns; ++column) {
    for (int64_t row = 0; row < planes.rows; ++row) {
      StoreAt(planes.out + column * planes.out_stride, row,
              LoadAt<T>(planes.in + row * planes.in_stride, column));
    }
  }
}

// Rows that lie far apart are not prefetched by the processor, and often share a set of the cache.
// So tiles read a copy of their block, and between them the next block is copied, line by line.
template <typename T, bool kStreams>
[[gnu::flatten]] void TransposeThroughStage(const Planes planes, char* stage) {
  using Wide = Tile<T, kMostLanes, kStreams>;
  constexpr int64_t kWidth = sizeof(T);
  constexpr int64_t kPerLine = kCacheLine / kWidth;
  constexpr int64_t kRows = kTransposeBlockRows / kWidth;
  constexpr int64_t kColumns = TransposeStrip(kWidth);
  constexpr int64_t kStageStride = kColumns * kWidth + kCacheLine;
  constexpr int64_t kRowsAhead = 2048 / (kColumns * kWidth);
  static_assert(2 * kRows * kStageStride <= kTransposeStageBytes);
  if (planes.rows < kRows || planes.columns < kColumns) return TransposeInCache<T>(planes);

  // The last block of each side overlaps the one before it.
  const int64_t down = (planes.rows + kRows - 1) / kRows;
  const int64_t blocks = down * ((planes.columns + kColumns - 1) / kColumns);
  const auto block_at = [&](int64_t i) {
    const int64_t row = std::min(i % down * kRows, planes.rows - kRows);
    const int64_t column = std::min(i / down * kColumns, planes.columns - kColumns);
    return std::pair(planes.in + row * planes.in_stride + column * kWidth,
                     planes.out + column * planes.out_stride + row * kWidth);
  };
  // Where element `at` of a block lies, if its rows have `length` elements.
  const auto offset = [](uint64_t at, uint64_t length, int64_t stride) {
    return static_cast<int64_t>(at / length * stride + at % length * kWidth);
  };
  char* copies[] = {stage, stage + kRows * kStageStride};
  for (int64_t row = 0; row < kRows; ++row) {
    std::memcpy(stage + row * kStageStride, planes.in + row * planes.in_stride, kColumns * kWidth);
  }
  for (int64_t i = 0; i < blocks; ++i) {
    char* out = block_at(i).second;
    const Planes block = {copies[i % 2], kStageStride, kRows, kColumns, out, planes.out_stride};
    if (i + 1 == blocks) return Wide::Cover(block, [] {});
    const char* next = block_at(i + 1).first;
    Wide::Cover(block, [=, copy = copies[1 - i % 2], done = int64_t{0}]() mutable {
      constexpr int64_t kSize = Wide::kRows * Wide::kColumns;
      const int64_t at = std::exchange(done, done + kSize);
      if (kSize < kPerLine && at % kPerLine != 0) return;
      const char* from = next + offset(at, kColumns, planes.in_stride);
      char* to = copy + offset(at, kColumns, kStageStride);
      const int64_t later = offset(at + Wide::kColumns * kRows, kRows, planes.out_stride);
#pragma GCC unroll 4  // Longer bursts of prefetches are slower.
      for (int64_t j = 0; j < kSize; j += kPerLine) {
        Prefetch(from, offset(j + kRowsAhead * kColumns, kColumns, planes.in_stride));
        std::memcpy(to + offset(j, kColumns, kStageStride),
                    from + offset(j, kColumns, planes.in_stride), kCacheLine);
        if (!kStreams) Prefetch(out, later + offset(j, kRows, planes.out_stride));
      }
    });
  }
}

template <typename T>
void TransposeFromMemory(const Planes& planes, char* stage) {
#ifdef __AVX512F__
  // So large a result would leave the caches before it is used, so its lines need not be fetched.
  constexpr int64_t kUncachedBytes = int64_t{16} << 20;
  const int64_t row_bytes = planes.rows * int64_t{sizeof(T)};
  const uintptr_t offsets = reinterpret_cast<uintptr_t>(planes.out) | planes.out_stride | row_bytes;
  if (planes.columns * row_bytes >= kUncachedBytes && offsets % kCacheLine == 0) {
    TransposeThroughStage<T, true>(planes, stage);
    return _mm_sfence();
  }
#endif
  TransposeThroughStage<T, false>(planes, stage);
}

}  // namespace

void Transpose(int width, const void* in, int64_t in_stride, int64_t rows, int64_t columns,
               void* out, int64_t out_stride, void* stage) {
  const Planes planes = {static_cast<const char*>(in), in_stride * width, rows, columns,
                         static_cast<char*>(out),      out_stride * width};
  WithWidth(width, [&]<typename T>(T) {
    stage ? TransposeFromMemory<T>(planes, static_cast<char*>(stage)) : TransposeInCache<T>(planes);
  });
}

}  // namespace lowbit::LOWBIT_ISA
