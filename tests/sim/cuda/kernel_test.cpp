// The kernels' index arithmetic, and the ways in which a batch reaches them.
#include <sys/mman.h>

#include <set>
#include <tuple>

#include "cuda/abi.h"
#include "gpu/launch_config.h"
#include "gpu/scratch.h"
#include "sim/fresh.h"
#include "sim/gpu/blocks.h"
#include "support/boxes.h"

namespace headrace::test {
namespace {

using gpu::ContiguousCopy;
using gpu::FingerprintSpan;
using gpu::Grid;
using gpu::StridedCopy;
using Method = StridedCopy::Method;

constexpr std::uint64_t two_to_31 = std::uint64_t{1} << 31;

template <typename Piece>
void run_grid(const Grid& grid, const std::vector<Piece>& pieces) {
  for (std::uint32_t round = 0; round < 1U << grid.rounds_log2; ++round) {
    for (std::uint32_t tile = 0; tile < grid.tiles; ++tile) {
      sim::run_block(grid, pieces.data(), round, tile);
    }
  }
}

std::vector<StridedCopy> strided_copies_of(std::span<const hr_box> boxes) {
  std::vector<StridedCopy> strided_copies;
  for (const hr_box& box : boxes) gpu::add_strided_copies(box, strided_copies);
  return strided_copies;
}

// Checks the boxes that `make` lays over two buffers, and the bytes between them. Gives the plan.
std::pair<Grid, std::vector<StridedCopy>> check_strided_copies(std::size_t dst_bytes,
                                                               std::size_t src_bytes,
                                                               const auto& make) {
  const Bytes src = noise(src_bytes, 1);
  Bytes dst(dst_bytes);
  Bytes expected = dst;
  copy_naively(make(expected.data(), src.data()));
  std::vector<StridedCopy> strided_copies = strided_copies_of(make(dst.data(), src.data()));
  const Grid grid = arrange(strided_copies, true);
  run_grid(grid, strided_copies);
  EXPECT_TRUE(same(dst, expected));
  return {grid, strided_copies};
}

TEST(Arithmetic, DivisionIsExactBelowTwoToThe31) {
  Random random(1);
  for (int i = 0; i < 20'000; ++i) {
    const auto extent = static_cast<std::uint32_t>(1 + random.below(two_to_31 >> (1 + (i % 31))));
    const StridedCopy::Axis axis{extent, gpu::reciprocal_of(extent), 0, 0};
    const std::uint32_t top = two_to_31 - 1;
    for (const std::uint32_t index : {0U, extent - 1, extent, (top / extent * extent) - 1, top}) {
      ASSERT_EQ(divide(index, axis), index / extent) << index << " / " << extent;
    }
  }
}

TEST(Arithmetic, AContiguousCopyMovesExactlyItsBytesAtEveryAlignment) {
  for (const std::size_t bytes : {1U, 17U, 47U, gpu::tile_bytes, (2 * gpu::tile_bytes) + 33}) {
    for (std::size_t from = 0; from < 16; ++from) {
      const Bytes src = noise(from + bytes, from);  // ends with the copy, for the sanitizer
      for (const std::size_t to : {0U, 1U, 2U, 7U, 8U, 15U, 16U, 64U, 127U}) {
        Bytes dst(bytes + 300);
        Bytes expected = dst;
        const std::size_t at = (-gpu::address_of(dst.data()) % gpu::line_bytes) + to;
        std::memcpy(&expected[at], &src[from], bytes);
        std::vector pieces{gpu::contiguous_copy_of({&dst[at], &src[from], bytes, 0, {}, {}, {}})};
        run_grid(arrange(pieces), pieces);
        ASSERT_TRUE(same(dst, expected)) << bytes << " bytes from " << from << " to " << to;
      }
    }
  }
}

TEST(Arithmetic, RandomBoxesMatchThePlainCopy) {
  std::set<Method> methods;
  for (std::uint64_t seed = 0; seed < 40; ++seed) {
    Random random(seed);
    const Batch batch(random, 30);
    const auto make = [&](std::byte* dst, const std::byte* src) { return batch.over(dst, src); };
    for (const StridedCopy& each :
         check_strided_copies(batch.dst_bytes(), batch.src_bytes(), make).second) {
      methods.insert(each.method);
    }
  }
  EXPECT_EQ(methods, (std::set{Method::words, Method::windows, Method::transpose}));
}

TEST(Arithmetic, TransposesOfEveryWordHaveRaggedEdgesAndPlanes) {
  for (const std::int64_t word : {1, 2, 4, 8, 16}) {
    for (const auto& [rows, columns] : {std::pair{16L, 16L}, {64L, 128L}, {131L, 65L}}) {
      const std::int64_t plane = rows * columns * word;
      const auto make = [&](std::byte* dst, const std::byte* src) {
        const auto size = [](std::int64_t value) { return static_cast<std::uint64_t>(value); };
        return std::vector<hr_box>{{dst,
                                    src + (5 * plane),
                                    size(word),
                                    4,
                                    {2, size(rows), 3, size(columns)},
                                    {3 * plane, 3 * columns * word, columns * word, word},
                                    {-plane, word, -2 * plane, rows * word}}};
      };
      const auto bytes = static_cast<std::size_t>(6 * plane);
      EXPECT_EQ(check_strided_copies(bytes + 16, bytes, make).second[0].method, Method::transpose);
    }
  }
}

TEST(Arithmetic, RoundsCoverPiecesOfUnevenSizesOnce) {
  constexpr std::int64_t rows = 4100;
  constexpr std::int64_t pitch = 4200;
  const auto make = [](std::byte* dst, const std::byte* src) {
    std::vector<hr_box> boxes;
    std::int64_t column = 0;
    for (const std::int64_t width : {2048, 16, 2001, 4}) {
      boxes.push_back({dst + column,
                       src + (column * rows),
                       static_cast<std::uint64_t>(width),
                       1,
                       {rows},
                       {pitch},
                       {width}});
      column += width;
    }
    return boxes;
  };
  EXPECT_GE(check_strided_copies(rows * pitch, rows * pitch, make).first.rounds_log2, 2U);
}

// Addresses for far more than is ever touched.
class Sparse {
 public:
  static constexpr std::size_t bytes = 5 * two_to_31;

  Sparse() = default;
  Sparse(const Sparse&) = delete;
  Sparse& operator=(const Sparse&) = delete;
  ~Sparse() { EXPECT_EQ(munmap(data, bytes), 0); }

  std::byte* const data = static_cast<std::byte*>(mmap(
      nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
};

// Of a copy of many gigabytes, these run only the tiles in which an index or offset could wrap.
class AroundTwoToThe31 : public testing::TestWithParam<std::uint64_t> {
 protected:
  const std::uint64_t elements = GetParam();
  const Sparse dst;
  const Sparse src;
};

TEST_P(AroundTwoToThe31, ATallNarrowBoxIsCutIntoStridedCopiesThatTileIt) {
  const hr_box box{dst.data + 1, src.data, 1, 1, {elements}, {2}, {1}};
  std::vector<StridedCopy> strided_copies = strided_copies_of({&box, 1});
  const Grid grid = arrange(strided_copies, true);
  ASSERT_GT(grid.rounds_log2, 0U);

  std::uint64_t row = 0;
  for (const StridedCopy& piece : strided_copies) {
    ASSERT_EQ(piece.src, gpu::address_of(src.data + row));
    row += piece.slots;
    src.data[row - 1] = std::byte{7};
    const std::uint32_t last_round = (1U << grid.rounds_log2) - 1;
    const std::uint32_t places = (piece.tiles + last_round) >> grid.rounds_log2;
    sim::run_block(grid, strided_copies.data(), last_round, piece.first_tile + places - 1);
    EXPECT_EQ(dst.data[(2 * row) - 1], std::byte{7}) << row;
  }
  EXPECT_EQ(row, elements);

  src.data[elements] = std::byte{9};
  sim::run_block(grid, strided_copies.data(), (1U << grid.rounds_log2) - 1, grid.tiles - 1);
  EXPECT_EQ(dst.data[(2 * elements) + 1], std::byte{0});
}

TEST_P(AroundTwoToThe31, StridesOfThatSizeWorkInBothDirections) {
  const auto stride = static_cast<std::int64_t>(elements);
  const Bytes rows[] = {noise(300, 1), noise(300, 2), noise(300, 3)};
  for (std::size_t i = 0; i < 3; ++i) std::ranges::copy(rows[i], src.data + (i * elements));
  const hr_box box{dst.data, src.data + (2 * stride), 300, 1, {3}, {stride}, {-stride}};
  std::vector<StridedCopy> strided_copies = strided_copies_of({&box, 1});
  run_grid(arrange(strided_copies, true), strided_copies);
  for (std::size_t i = 0; i < 3; ++i)
    EXPECT_TRUE(same({dst.data + (i * elements), 300}, rows[2 - i]));
}

TEST_P(AroundTwoToThe31, AContiguousCopyEndsWhereItShould) {
  const Bytes tail = noise(1000, 1);
  std::ranges::copy(tail, src.data + elements - 900);
  std::vector pieces{gpu::contiguous_copy_of({dst.data + 3, src.data, elements, 0, {}, {}, {}})};
  const Grid grid = arrange(pieces);
  for (const std::uint32_t back : {1U, 2U})
    sim::run_block(grid, pieces.data(), 0, grid.tiles - back);
  Bytes expected(tail.begin(), tail.begin() + 900);
  expected.resize(1000);
  EXPECT_TRUE(same({dst.data + 3 + elements - 900, 1000}, expected));
}

TEST_P(AroundTwoToThe31, AFingerprintKnowsEachWordsPlace) {
  const std::uint64_t bytes = elements / 16 * 16;
  const std::uint64_t start =
      (bytes - 1) / gpu::fingerprint_tile_bytes * gpu::fingerprint_tile_bytes;
  const Bytes tail = noise(bytes - start, 1);
  std::ranges::copy(tail, src.data + start);
  std::uint64_t total = 0;
  std::vector<FingerprintSpan> pieces{
      {0, gpu::address_of(&total), gpu::address_of(src.data), bytes}};
  const Grid grid = arrange(pieces);
  sim::run_block(grid, pieces.data(), 0, grid.tiles - 1);
  EXPECT_EQ(total, fingerprint_naively(tail, start / sizeof total));
}

INSTANTIATE_TEST_SUITE_P(Arithmetic, AroundTwoToThe31,
                         testing::Values(two_to_31 - 1, two_to_31 + 17, (2 * two_to_31) + 17));

// Copies `count` boxes of 24 bytes, in reverse order; strided ones skip every other word.
class Shuffle {
 public:
  Shuffle(std::size_t count, bool strided, std::uint64_t seed = 1, Place to = Place::device)
      : source_(noise(count * 48, seed)),
        src_(noise_in(Place::device, count * 48, seed)),
        dst_(noise_in(to, count * 24, 0)),
        expected_(count * 24) {
    const auto lay = [&](void* dst, const void* src) {
      std::vector<hr_box> boxes(count);
      for (std::size_t i = 0; i < count; ++i) {
        boxes[i] = {static_cast<std::byte*>(dst) + (24 * i),
                    static_cast<const std::byte*>(src) + (48 * (count - 1 - i)),
                    strided ? 8U : 24U,
                    strided ? 1U : 0U,
                    {3},
                    {8},
                    {16}};
      }
      return boxes;
    };
    copy_naively(lay(expected_.data(), source_.data()));
    boxes_ = lay(dst_.data, src_.data);
  }

  // Gives the number of launches.
  [[nodiscard]] std::uint64_t queue(const Stream& stream) const {
    const std::uint64_t before = hr_sim_calls("cuLaunchKernel");
    const hr_direction direction = dst_.device.is_host() ? HR_TO_HOST : HR_WITHIN_DEVICE;
    gpu().check(
        gpu().backend().copy_boxes(0, stream.handle(), direction, boxes_.data(), boxes_.size()));
    return hr_sim_calls("cuLaunchKernel") - before;
  }

  [[nodiscard]] testing::AssertionResult arrived() const { return same(contents(dst_), expected_); }

 private:
  Bytes source_;
  Tensor src_;
  Tensor dst_;
  Bytes expected_;
  std::vector<hr_box> boxes_;
};

TEST(Tables, ABatchIsOneLaunchInEveryTierAndOneMoreToUploadALargerTable) {
  on_fresh_driver([] {
    const Stream stream(gpu());
    for (const bool strided : {false, true}) {
      const std::size_t piece = strided ? sizeof(StridedCopy) : sizeof(ContiguousCopy);
      const auto launches = [&](std::size_t count) {
        const Shuffle shuffle(count, strided);
        const std::uint64_t made = shuffle.queue(stream);
        stream.synchronize();
        EXPECT_TRUE(shuffle.arrived()) << count;
        return made;
      };
      for (const std::size_t bytes : gpu::tier_bytes) {
        EXPECT_EQ(launches(bytes / piece), 1U);
        EXPECT_EQ(launches((bytes / piece) + 1), bytes == std::end(gpu::tier_bytes)[-1] ? 2U : 1U);
      }
      EXPECT_EQ(launches((gpu::Scratch::arena_bytes / piece) + 1), 3U);
    }
  });
}

TEST(Tables, ALargeTableIsKeptUntilItsKernelHasRunAndNothingWaitsForThat) {
  on_fresh_driver([] {
    const Stream stream(gpu());
    std::vector<Shuffle> shuffles;
    for (std::uint64_t seed = 1; seed <= 3; ++seed) {
      shuffles.emplace_back((gpu::Scratch::arena_bytes / sizeof(StridedCopy) / 2) + seed, true,
                            seed);
    }
    const std::uint64_t allocations = hr_sim_calls("cuMemHostAlloc");
    hr_sim_close_gate(0, stream.handle());
    EXPECT_EQ(shuffles[0].queue(stream), 2U);
    EXPECT_EQ(shuffles[1].queue(stream), 2U);
    EXPECT_GT(shuffles[2].queue(stream), 2U) << "with every arena busy, it goes as arguments";
    hr_sim_open_gates();
    stream.synchronize();
    for (const Shuffle& shuffle : shuffles) EXPECT_TRUE(shuffle.arrived());

    EXPECT_EQ(shuffles[2].queue(stream), 2U);
    stream.synchronize();
    EXPECT_EQ(hr_sim_calls("cuMemHostAlloc"), allocations);
  });
}

TEST(Tables, FingerprintsTakeEveryTierAndMoreScratchThanThereIs) {
  on_fresh_driver([] {
    constexpr std::size_t most = (2 * gpu::Scratch::arena_bytes / sizeof(std::uint64_t)) + 5;
    const Bytes content = noise(most + 32, 1);
    const Tensor data = noise_in(Place::device, content.size(), 1);
    const Tensor sums = empty_pinned(DType::u64, {most}, gpu());
    const Stream stream(gpu());
    for (const std::size_t count :
         {std::size_t{1}, std::size_t{100}, std::size_t{1000}, std::size_t{2000}, most}) {
      // The long list is mostly of empty spans, which cost no block.
      std::vector<hr_span> spans(count);
      std::vector<std::uint64_t> expected(count);
      for (std::size_t i = 0; i < count; i += count == most ? 1023 : 1) {
        spans[i] = {static_cast<std::byte*>(data.data) + (i / 16 * 16), 16 + (i % 2 * 16)};
        expected[i] = fingerprint_naively({&content[i / 16 * 16], spans[i].bytes});
      }
      hr_sim_close_gate(0, stream.handle());
      auto* out = static_cast<std::uint64_t*>(sums.data);
      gpu().check(gpu().backend().fingerprint(0, stream.handle(), spans.data(), count, out));
      hr_sim_open_gates();
      stream.synchronize();
      EXPECT_TRUE(std::ranges::equal(std::span(out, count), expected)) << count;
    }
  });
}

TEST(Routes, SmallBoxesCrossInOneKernelAndLargeOnesByTheEngine) {
  on_fresh_driver([] {
    const Stream stream(gpu());
    const Shuffle scattered(1000, false, 1, Place::pinned);
    const Tensor src = noise_in(Place::device, 6 << 20, 1);
    const Tensor dst = allocate(Place::pinned, 6 << 20, gpu());
    std::vector<hr_box> large;
    for (std::size_t at = 0; at < src.bytes(); at += 1 << 20) {
      large.push_back({static_cast<std::byte*>(dst.data) + at,
                       static_cast<std::byte*>(src.data) + at,
                       1 << 20,
                       0,
                       {},
                       {},
                       {}});
    }

    const std::uint64_t copies = hr_sim_calls("cuMemcpyAsync");
    EXPECT_EQ(scattered.queue(stream), 1U);
    gpu().check(gpu().backend().copy_boxes(0, stream.handle(), HR_TO_HOST, large.data(), 6));
    stream.synchronize();
    EXPECT_EQ(hr_sim_calls("cuMemcpyAsync") - copies, 6U);
    EXPECT_EQ(hr_sim_calls("cuLaunchKernel"), 1U);
    EXPECT_TRUE(scattered.arrived());
    EXPECT_TRUE(same(contents(dst), noise(6 << 20, 1)));
  });
}

TEST(Routes, WithoutKernelsTheEngineTakesRowsAndFingerprintsSayWhy) {
  const ScopedEnv no_nvrtc("HEADRACE_NVRTC", "/dev/null");
  on_fresh_driver([] {
    hr_sim_fail("cuModuleLoadData", 1, 222);
    const Stream stream(gpu());
    const Shuffle shuffle(10, true);
    hr_sim_fail("cuMemcpy2DAsync", 4, cuda::result::invalid_value);  // a pitch that it dislikes
    EXPECT_EQ(shuffle.queue(stream), 0U);
    stream.synchronize();
    EXPECT_TRUE(shuffle.arrived());
    EXPECT_EQ(hr_sim_calls("cuMemcpy2DAsync"), 10U);
    EXPECT_TRUE(throws(Kind::device, "kernels could not be loaded: cuModuleLoadData", [] {
      gpu().check(gpu().backend().fingerprint(0, nullptr, nullptr, 0, nullptr));
    }));
  });
}

}  // namespace
}  // namespace headrace::test
