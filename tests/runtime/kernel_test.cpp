// The inner loops, and the cutting of copies into their batches, against plain references.
#define XXH_INLINE_ALL
#include <xxhash.h>

#include <set>

#include "simd/kernels.h"
#include "support/boxes.h"
#include "support/layouts.h"
#include "transfer/box.h"
#include "transfer/host_copy.h"

namespace headrace::test {
namespace {

class EachBuild : public testing::TestWithParam<const simd::Kernels*> {
 protected:
  const simd::Kernels& kernels = *GetParam();
};

TEST_P(EachBuild, CopiesBatchesWithAndWithoutTheCache) {
  for (std::uint64_t seed = 0; seed < 20; ++seed) {
    Random random(seed);
    const Batch batch(random, 30);
    const Bytes source = noise(batch.src_bytes(), 1);
    Bytes actual = noise(batch.dst_bytes(), 2);
    Bytes expected = actual;
    const std::vector<hr_box> boxes = batch.over(actual.data(), source.data());
    kernels.copy_boxes(boxes.data(), boxes.size(), seed % 2 == 0);
    copy_naively(batch.over(expected.data(), source.data()));
    ASSERT_TRUE(same(actual, expected)) << "seed " << seed;
  }
}

TEST_P(EachBuild, TransposesEveryElementSizeAndShape) {
  // The sides are around those of a lane, a vector and a tile.
  constexpr auto sides = std::to_array<std::uint64_t>({2, 3, 4, 5, 16, 17, 65, 130, 1030});
  const Bytes source = noise(1 << 20, 1);
  Random random(1);
  for (const std::int64_t size : {1, 2, 4, 8, 16}) {
    for (const std::uint64_t rows : sides) {
      for (const std::uint64_t columns : sides) {
        const auto pitch = [&](std::uint64_t count) {
          return (static_cast<std::int64_t>(count) * size) + random.between(0, 1);
        };
        if (rows * columns > 20'000) continue;
        hr_box box{nullptr,
                   &source[1],
                   static_cast<std::uint64_t>(size),
                   2,
                   {rows, columns},
                   {pitch(columns), size},
                   {size, pitch(rows)}};
        Bytes actual = noise((rows * static_cast<std::size_t>(box.dst_stride[0])) + 64, 2);
        Bytes expected = actual;
        box.dst = &actual[3];
        kernels.copy_boxes(&box, 1, random.one_in(2));
        box.dst = &expected[3];
        copy_naively({&box, 1});
        ASSERT_TRUE(same(actual, expected)) << rows << " x " << columns << " of " << size;
      }
    }
  }
}

TEST(HostCopy, ABatchIsTheSameOnSeveralThreads) {
  for (std::uint64_t seed = 0; seed < 4; ++seed) {
    Random random(seed);
    const Batch batch(random, 150);
    const Bytes source = noise(batch.src_bytes(), 1);
    Bytes actual = noise(batch.dst_bytes(), 2);
    Bytes expected = actual;
    copy_on_host(batch.over(actual.data(), source.data()));
    copy_naively(batch.over(expected.data(), source.data()));
    ASSERT_TRUE(same(actual, expected)) << "seed " << seed;
  }
}

TEST_P(EachBuild, ChecksumIsXxh3) {
  EXPECT_EQ(kernels.checksum(nullptr, 0), 0x2D06800538D394C2U);
  const Bytes data = noise(70'000, 1);
  for (std::size_t bytes = 1; bytes < data.size() - 64; bytes += 1 + (bytes / 64)) {
    const std::byte* start = &data[bytes % 64];
    ASSERT_EQ(kernels.checksum(start, bytes), XXH3_64bits(start, bytes)) << bytes;
  }
}

TEST_P(EachBuild, GatherLaysRunsEndToEndAndHashesThemAtEveryAlignment) {
  const Bytes source = noise(10'000, 1);
  Random random(1);
  for (std::size_t round = 0; round < (sanitized ? 64 : 640); ++round) {
    const std::size_t offset = round % 64;
    Bytes actual = noise(30'000, 2);
    Bytes expected = actual;
    std::vector<simd::Run> runs(random.below(6));
    std::size_t end = offset;
    for (simd::Run& run : runs) {
      const bool in_place = random.one_in(5);
      run = {in_place ? &actual[end] : &source[random.below(64)],
             random.below(random.one_in(2) ? 130 : 5000)};
      std::memcpy(&expected[end], run.data, run.bytes);
      end += run.bytes;
    }
    ASSERT_EQ(kernels.gather(&actual[offset], runs.data(), runs.size()),
              XXH3_64bits(&expected[offset], end - offset))
        << "round " << round;
    ASSERT_TRUE(same(actual, expected)) << "round " << round;
  }
}

TEST_P(EachBuild, ScatterDealsOutBytesAndHashesThoseThatItSkipsToo) {
  const Bytes source = noise(30'000, 1);
  Random random(1);
  for (std::size_t round = 0; round < 64; ++round) {
    Bytes actual = noise(31'000, 2);
    Bytes expected = actual;
    std::vector<simd::Destination> destinations(random.below(6));
    std::size_t taken = 0;
    for (std::size_t at = round; simd::Destination& each : destinations) {
      each = {random.one_in(4) ? nullptr : &actual[at],
              random.below(random.one_in(2) ? 130 : 5000)};
      if (each.data != nullptr) std::memcpy(&expected[at], &source[taken], each.bytes);
      taken += each.bytes;
      at += each.bytes + random.below(64);
    }
    ASSERT_EQ(kernels.scatter(source.data(), destinations.data(), destinations.size()),
              XXH3_64bits(source.data(), taken));
    ASSERT_TRUE(same(actual, expected)) << "round " << round;
  }
}

TEST_P(EachBuild, NanIsFoundInAnyElementAndInfinityIsNot) {
  struct Format {
    DType dtype;
    std::uint64_t largest;  // the highest bits below the sign that are not NaN
  };
  for (const auto [dtype, largest] :
       {Format{DType::f64, 0x7ff0'0000'0000'0000}, Format{DType::f32, 0x7f80'0000},
        Format{DType::bf16, 0x7f80}, Format{DType::f16, 0x7c00}, Format{DType::f8_e5m2, 0x7c},
        Format{DType::f8_e4m3, 0x7e}}) {
    const std::size_t width = size_of(dtype);
    const std::uint64_t sign = std::uint64_t{1} << ((8 * width) - 1);
    Bytes source(2203 * width);
    Bytes staged(source.size() + 64);
    const auto put = [&](std::size_t index, std::uint64_t bits) {
      std::memcpy(&source[index * width], &bits, width);
    };
    const auto finds = [&](DType as, std::size_t offset) {
      simd::Run run{source.data(), source.size(), as};
      kernels.gather(&staged[offset * width % 64], &run, 1);
      EXPECT_EQ(run.has_nan, kernels.has_nan(source.data(), source.size(), as));
      return run.has_nan;
    };
    for (std::size_t i = 0; i < 2203; ++i) put(i, largest | (i % 2 * sign));
    for (std::size_t i = 0; i < 2203; i += i < 70 || i > 2130 ? 1 : 97) {
      ASSERT_FALSE(finds(dtype, i));
      put(i, i % 3 == 0 ? ~std::uint64_t{0} : largest + 1);
      ASSERT_TRUE(finds(dtype, i)) << name_of(dtype) << " at " << i;
      ASSERT_FALSE(finds(DType::u8, i));
      put(i, largest);
    }
  }
}

TEST_P(EachBuild, FingerprintsOfPartsAddUpToThatOfTheWhole) {
  const Bytes data = noise(4096, 1);
  for (std::size_t cut = 0; cut < data.size(); cut += 104) {
    ASSERT_EQ(kernels.fingerprint(data.data(), cut, 0) +
                  kernels.fingerprint(&data[cut], data.size() - cut, cut / 8),
              fingerprint_naively(data));
  }
}

TEST_P(EachBuild, HashesOfBlocksAddUpToThatOfTheWhole) {
  const Bytes data = noise(5UL * HR_HASH_BLOCK_BYTES, 1);
  for (std::size_t bytes = 0; bytes < data.size(); bytes += 1001) {
    const std::size_t blocks = bytes / 2 / HR_HASH_BLOCK_BYTES;
    const std::size_t cut = blocks * HR_HASH_BLOCK_BYTES;
    const hr_hash head = kernels.hash(&data[1], cut, 0);
    const hr_hash tail = kernels.hash(&data[1 + cut], bytes - cut, blocks);
    ASSERT_EQ(std::pair(head.low + tail.low, head.high + tail.high),
              hash_naively(std::span(data).subspan(1, bytes)));
  }
}

INSTANTIATE_TEST_SUITE_P(Kernels, EachBuild,
                         testing::ValuesIn(simd::supported().begin(), simd::supported().end()),
                         [](const auto& build) { return std::string(build.param->name); });

// Each half alone must tell these apart, or the hash would have fewer bits than it seems to.
TEST(Hash, ChangesWithAnyBitAnyTwoSignsAndTheOrderOfRows) {
  for (Bytes data : {noise(2UL * HR_HASH_BLOCK_BYTES, 1), Bytes(2UL * HR_HASH_BLOCK_BYTES)}) {
    std::set<std::uint64_t> halves;
    const auto is_new = [&] {
      const hr_hash hash = simd::kernels().hash(data.data(), data.size(), 0);
      return halves.insert(hash.low).second && halves.insert(hash.high).second;
    };
    const auto flip = [&](std::size_t bit) { data[bit / 8] ^= std::byte{1} << (bit % 8); };
    ASSERT_TRUE(is_new());
    for (std::size_t bit = 0; bit < 8 * data.size(); bit += bit < 1024 ? 1 : 61) {
      flip(bit);
      ASSERT_TRUE(is_new()) << bit;
      for (std::size_t sign = bit + 32; bit % 32 == 31 && sign < 8 * data.size(); sign += 96) {
        flip(sign);
        ASSERT_TRUE(is_new()) << bit << " " << sign;
        flip(sign);
      }
      flip(bit);
    }
    data = noise(data.size(), 2);
    for (const std::ptrdiff_t run : {4, 8, 16, 64, HR_HASH_BLOCK_BYTES}) {
      ASSERT_TRUE(is_new());
      std::swap_ranges(data.begin(), data.begin() + run, data.begin() + run);
    }
    ASSERT_TRUE(is_new());
  }
}

TEST(Fingerprint, ChangesWithAnyBitAndWithTheOrderOfWords) {
  for (Bytes data : {noise(64, 1), Bytes(64)}) {
    const std::uint64_t before = fingerprint_naively(data);
    for (std::size_t bit = 0; bit < 8 * data.size(); ++bit) {
      data[bit / 8] ^= std::byte{1} << (bit % 8);
      ASSERT_NE(fingerprint_naively(data), before) << bit;
      data[bit / 8] ^= std::byte{1} << (bit % 8);
    }
  }
  Bytes data = noise(64, 1);
  std::swap_ranges(data.begin(), data.begin() + 8, data.begin() + 8);
  EXPECT_NE(fingerprint_naively(data), fingerprint_naively(noise(64, 1)));
}

// Calls cut(begin, end, boxes) on random stretches that tile the bytes, and makes the copies.
template <typename Cut>
void in_stretches(Random& random, std::size_t bytes, const Cut& cut) {
  for (std::size_t begin = 0; begin < bytes;) {
    const std::size_t end = std::min(bytes, begin + random.below((bytes / 2) + 2));
    std::vector<hr_box> boxes;
    cut(begin, end, boxes);
    std::size_t moved = 0;
    for (const hr_box& box : boxes) {
      ASSERT_LE(box.rank, std::uint64_t{HR_BOX_AXES});
      const std::size_t size =
          std::accumulate(box.extent, box.extent + box.rank, box.run, std::multiplies());
      ASSERT_GT(size, 0U);
      moved += size;
    }
    ASSERT_EQ(moved, end - begin);
    copy_naively(boxes);
    begin = end;
  }
}

TEST(Box, StretchesCutAtAnyByteAddUpToTheCopy) {
  for (std::uint64_t seed = 0; seed < 500; ++seed) {
    Random random(seed);
    const DType dtype = random_dtype(random);
    const Dims shape = random_shape(random);
    Modelled dst(Layout::random(random, dtype, shape), Place::pageable, 1);
    Modelled src(Layout::random(random, dtype, shape, true), Place::pageable, 2);
    const Box box = Box::between(dst.view(), src.view());
    in_stretches(random, box.bytes(),
                 [&](auto begin, auto end, auto& boxes) { box.lower(begin, end, boxes); });
    assign(dst.model(), src.model());
    ASSERT_TRUE(dst.matches()) << "seed " << seed;
  }
}

TEST(Box, PackingGivesRowMajorBytesAndUnpackingUndoesIt) {
  for (std::uint64_t seed = 0; seed < 500; ++seed) {
    Random random(seed);
    const DType dtype = random_dtype(random);
    const Dims shape = random_shape(random);
    Modelled dst(Layout::random(random, dtype, shape), Place::pageable, 1);
    Modelled src(Layout::random(random, dtype, shape, true), Place::pageable, 2);
    const Tensor expected = empty(dtype, shape);
    assign(expected, src.model());
    assign(dst.model(), src.model());

    Bytes packed(expected.bytes());
    in_stretches(random, packed.size(), [&](auto begin, auto end, auto& boxes) {
      Box::row_major(src.view()).pack(begin, end, &packed[begin], boxes);
    });
    ASSERT_TRUE(same(packed, contents(expected))) << "seed " << seed;
    in_stretches(random, packed.size(), [&](auto begin, auto end, auto& boxes) {
      Box::row_major(dst.view()).unpack(begin, end, &packed[begin], boxes);
    });
    ASSERT_TRUE(dst.matches()) << "seed " << seed;
  }
}

TEST(Box, EndsThatAreDenseInTheSameOrderBecomeOneRun) {
  Tensor dst = empty(DType::f32, {3, 4, 5});
  Tensor src = empty(DType::f32, {3, 4, 5});
  dst.strides = src.strides = {4, 60, 12};
  std::vector<hr_box> boxes;
  Box::between(dst, src).lower(0, dst.bytes(), boxes);
  ASSERT_EQ(boxes.size(), 1U);
  EXPECT_EQ(boxes[0].run, dst.bytes());
}

}  // namespace
}  // namespace headrace::test
