// Checks the CUDA back end's batched copies and fingerprints against the host, and times each
// beside a bare copy of as many bytes. It calls the back-end table directly, and fails on a wrong
// result.
//
//   cuda_kernels [--tiny] [--once] [WORD]
//
// WORD keeps the rows whose names contain it. --once checks without timing, for compute-sanitizer.
// --tiny shrinks every row, for the simulated driver.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <exception>
#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "headrace/memory.h"
#include "headrace/stream.h"

namespace {

namespace hr = headrace;
using Clock = std::chrono::steady_clock;
using Size = std::uint64_t;

constexpr Size KiB = 1 << 10;
constexpr Size MiB = 1 << 20;

// A batch whose addresses are offsets into two buffers of `bytes`.
struct Batch {
  std::vector<hr_box> boxes;
  Size bytes = 0;

  hr_box& add(Size dst, Size src, Size run) {
    boxes.push_back(
        {reinterpret_cast<void*>(dst), reinterpret_cast<void*>(src), run, 0, {}, {}, {}});
    return boxes.back();
  }

  [[nodiscard]] std::vector<hr_box> over(void* dst, const void* src) const {
    std::vector<hr_box> placed = boxes;
    for (hr_box& box : placed) {
      box.dst = static_cast<std::byte*>(dst) + reinterpret_cast<Size>(box.dst);
      box.src = static_cast<const std::byte*>(src) + reinterpret_cast<Size>(box.src);
    }
    return placed;
  }

  [[nodiscard]] Size moved() const {
    Size total = 0;
    for (const hr_box& box : boxes) {
      Size own = box.run;
      for (Size axis = 0; axis < box.rank; ++axis) own *= box.extent[axis];
      total += own;
    }
    return total;
  }
};

void add_axis(hr_box& box, Size extent, Size dst_stride, Size src_stride) {
  box.extent[box.rank] = extent;
  box.dst_stride[box.rank] = static_cast<std::int64_t>(dst_stride);
  box.src_stride[box.rank++] = static_cast<std::int64_t>(src_stride);
}

// Joins pieces of `rows` by `width` bytes side by side. Each starts where an allocator would put
// it.
Batch concat(Size pieces, Size rows, Size width) {
  Batch batch;
  for (Size i = 0; i < pieces; ++i) {
    hr_box& box = batch.add(i * width, batch.bytes, width);
    if (rows > 1) add_axis(box, rows, pieces * width, width);
    batch.bytes += ((rows * width) + 511) / 512 * 512;
  }
  return batch;
}

Batch split(Size pieces, Size rows, Size width) {
  Batch batch = concat(pieces, rows, width);
  for (hr_box& box : batch.boxes) {
    box.src = std::exchange(box.dst, const_cast<void*>(box.src));
    std::swap(box.dst_stride, box.src_stride);
  }
  return batch;
}

Batch transpose(Size rows, Size columns, Size word) {
  Batch batch{{}, rows * columns * word};
  hr_box& box = batch.add(0, 0, word);
  add_axis(box, rows, columns * word, word);
  add_axis(box, columns, word, rows * word);
  return batch;
}

// Sizes from 1 KiB to `largest`, as in a model's parameters.
Batch mixed(Size pieces, Size largest) {
  Batch batch;
  for (Size i = 0, size = KiB; i < pieces; ++i, size = size >= largest ? KiB : size * 4) {
    batch.add(batch.bytes, batch.bytes, size);
    batch.bytes += size;
  }
  return batch;
}

void copy_on_host(const hr_box& box, Size axis, std::byte* dst, const std::byte* src) {
  if (axis == box.rank || axis == HR_BOX_AXES) {
    std::memcpy(dst, src, box.run);
    return;
  }
  for (std::int64_t i = 0; std::cmp_less(i, box.extent[axis]); ++i) {
    copy_on_host(box, axis + 1, dst + (i * box.dst_stride[axis]), src + (i * box.src_stride[axis]));
  }
}

class Bench {
 public:
  Bench(Size capacity, bool timed, std::string filter)
      : timed_(timed),
        filter_(std::move(filter)),
        shape_{static_cast<std::int64_t>(capacity)},
        expected_(capacity) {
    auto* words = static_cast<Size*>(host_src_.data);
    for (Size i = 0; i < capacity / sizeof *words; ++i) words[i] = hr_fingerprint_term(i, i * i);
    bare(HR_FROM_HOST, device_src_.data, host_src_.data, capacity);
    finish();
    std::printf("%-44s %9s %9s %8s %8s %8s\n", "", "MB", "us", "GB/s", "of bare", "call us");
  }

  [[nodiscard]] bool passed() const { return passed_; }

  void copy(const std::string& name, const Batch& batch,
            hr_direction direction = HR_WITHIN_DEVICE) {
    if (name.find(filter_) == std::string::npos) return;
    void* dst = direction == HR_TO_HOST ? host_dst_.data : device_dst_.data;
    const void* src = direction == HR_FROM_HOST ? host_src_.data : device_src_.data;
    const std::vector<hr_box> boxes = batch.over(dst, src);
    const auto run = [&] {
      device_.check(table_.copy_boxes(0, stream_.handle(), direction, boxes.data(), boxes.size()));
    };

    const Size checked = batch.bytes + KiB;
    std::memset(expected_.data(), 0xEE, checked);
    std::memset(host_dst_.data, 0xEE, checked);
    bare(HR_FROM_HOST, device_dst_.data, host_dst_.data, checked);
    run();
    if (direction != HR_TO_HOST) bare(HR_TO_HOST, host_dst_.data, dst, checked);
    for (const hr_box& box : batch.over(expected_.data(), host_src_.data)) {
      copy_on_host(box, 0, static_cast<std::byte*>(box.dst),
                   static_cast<const std::byte*>(box.src));
    }
    finish();
    const bool right = std::memcmp(host_dst_.data, expected_.data(), checked) == 0;

    const Size bytes = batch.moved();
    const auto whole = [&] { bare(direction, dst, src, bytes); };
    report(name, right, bytes, run, whole);
    if (direction != HR_WITHIN_DEVICE && boxes.size() > 1 && boxes[0].rank == 0 && timed_) {
      const auto one_by_one = [&] {
        for (const hr_box& box : boxes) bare(direction, box.dst, box.src, box.run);
      };
      report("  the same, one copy each", true, bytes, one_by_one, whole);
    }
  }

  // A fingerprint only reads, so at memory speed it takes half the time of a copy.
  void fingerprint(const std::string& name, const Batch& batch) {
    if (name.find(filter_) == std::string::npos) return;
    std::vector<hr_span> spans;
    for (const hr_box& box : batch.over(device_dst_.data, device_src_.data)) {
      spans.push_back({box.src, box.run});
    }
    auto* sums = static_cast<Size*>(host_dst_.data);
    const auto run = [&] {
      device_.check(table_.fingerprint(0, stream_.handle(), spans.data(), spans.size(), sums));
    };
    run();
    finish();
    bool right = true;
    const Size* sum = sums;
    for (const hr_box& box : batch.over(host_dst_.data, host_src_.data)) {
      Size expected = 0;
      for (Size i = 0; i < box.run / sizeof expected; ++i) {
        expected += hr_fingerprint_term(static_cast<const Size*>(box.src)[i], i);
      }
      right = right && *sum++ == expected;
    }
    const Size bytes = batch.moved();
    report(name, right, bytes, run,
           [&] { bare(HR_WITHIN_DEVICE, device_dst_.data, device_src_.data, bytes); });
  }

 private:
  struct Timing {
    double whole;  // microseconds for each of many calls, until the device has finished
    double call;   // of which on the calling thread
  };

  void bare(hr_direction direction, void* dst, const void* src, Size bytes) {
    device_.check(table_.copy(0, stream_.handle(), direction, dst, src, bytes));
  }

  void finish() { device_.check(table_.stream_synchronize(0, stream_.handle())); }

  Timing time(const std::function<void()>& work) {
    constexpr int calls = 20;
    std::vector<Timing> rounds(5);
    for (Timing& round : rounds) {
      const auto each_since = [start = Clock::now()] {
        return std::chrono::duration<double, std::micro>(Clock::now() - start).count() / calls;
      };
      for (int i = 0; i < calls; ++i) work();
      round.call = each_since();
      finish();
      round.whole = each_since();
    }
    std::ranges::sort(rounds, {}, &Timing::whole);
    return rounds[rounds.size() / 2];
  }

  void report(const std::string& name, bool right, Size bytes, const std::function<void()>& ours,
              const std::function<void()>& reference) {
    passed_ = passed_ && right;
    std::printf("%-44s %9.2f", name.c_str(), static_cast<double>(bytes) / 1e6);
    if (timed_) {
      const double bare_time = time(reference).whole;
      const auto [whole, call] = time(ours);
      std::printf(" %9.1f %8.1f %7.0f%% %8.1f", whole, static_cast<double>(bytes) / whole / 1e3,
                  100 * bare_time / whole, call);
    }
    std::puts(right ? "" : "  WRONG");
    std::fflush(stdout);
  }

  bool timed_;
  bool passed_ = true;
  std::string filter_;
  hr::Dims shape_;
  std::vector<std::byte> expected_;
  hr::Device device_{"cuda"};
  const hr_backend& table_ = device_.backend();
  hr::Stream stream_{device_};
  hr::Tensor host_src_ = hr::empty_pinned(hr::DType::u8, shape_, device_);
  hr::Tensor host_dst_ = hr::empty_pinned(hr::DType::u8, shape_, device_);
  hr::Tensor device_src_ = hr::empty(hr::DType::u8, shape_, device_);
  hr::Tensor device_dst_ = hr::empty(hr::DType::u8, shape_, device_);
};

bool run_rows(Size shrink, bool timed, const std::string& filter) {
  const auto n = [&](Size size) { return std::max<Size>(size / shrink, 16); };
  Bench bench(n(2064 * MiB) + (8 * MiB), timed, filter);

  bench.copy("concat 8 x 64 MiB", concat(8, 1, n(64 * MiB)));
  bench.copy("concat 200 x 512 KiB", concat(200, 1, n(512 * KiB)));
  bench.copy("concat 1,000 x 256 KiB", concat(1000, 1, n(256 * KiB)));
  bench.copy("concat 1,000 x 1 KiB", concat(1000, 1, KiB));
  bench.copy("concat 20,000 x 16 KiB", concat(20'000, 1, n(16 * KiB)));
  bench.copy("concat 200 x (1 MiB + 2)", concat(200, 1, n(MiB) + 2));
  bench.copy("split 200 x (1 MiB + 2)", split(200, 1, n(MiB) + 2));
  bench.copy("concat 600 of 1 KiB to 4 MiB", mixed(600, n(4 * MiB)));

  struct Columns {
    Size pieces;
    Size width;
  };
  for (const auto [pieces, width] : {Columns{3, 2048},
                                     {64, 256},
                                     {400, 256},
                                     {8, 32},
                                     {4, 4004},
                                     {4, 2002},
                                     {4, 100},
                                     {4, 50},
                                     {4, 12},
                                     {4, 4},
                                     {3, 1}}) {
    const std::string shape =
        " last axis, " + std::to_string(pieces) + " x " + std::to_string(width) + " B";
    const Size rows = n(256 * MiB / (pieces * width));
    bench.copy("concat" + shape, concat(pieces, rows, width));
    bench.copy("split" + shape, split(pieces, rows, width));
  }
  bench.copy("concat last axis, just under 2^31", concat(2, n(2 * MiB) - 1, 512));
  bench.copy("split last axis, just over 2^31", split(2, n(2 * MiB), 513));
  for (const Size word : {1U, 2U, 4U, 8U, 16U}) {
    bench.copy("transpose of " + std::to_string(word) + " B words",
               transpose(n(32 * KiB / word) + 1, 8 * KiB, word));
  }

  for (const hr_direction direction : {HR_TO_HOST, HR_FROM_HOST}) {
    const std::string way = direction == HR_TO_HOST ? "to host " : "from host ";
    bench.copy(way + "1,000 x 1 KiB", concat(1000, 1, KiB), direction);
    bench.copy(way + "1,000 x 16 KiB", concat(1000, 1, n(16 * KiB)), direction);
    bench.copy(way + "500 x (128 KiB + 2)", concat(500, 1, n(128 * KiB) + 2), direction);
    bench.copy(way + "256 x 256 KiB", concat(256, 1, n(256 * KiB)), direction);
    bench.copy(way + "64 x 1 MiB", concat(64, 1, n(MiB)), direction);
    bench.copy(way + "last axis, 2 x 2048 B", split(2, n(16 * KiB), 2048), direction);
    bench.copy(way + "transpose of 4 B words", transpose(n(4 * KiB), 4 * KiB, 4), direction);
  }

  bench.fingerprint("fingerprint 1 x 2 GiB", concat(1, 1, n(2048 * MiB)));
  bench.fingerprint("fingerprint 600 of 1 KiB to 4 MiB", mixed(600, n(4 * MiB)));
  bench.fingerprint("fingerprint 20,000 x 16 KiB", concat(20'000, 1, n(16 * KiB)));
  return bench.passed();
}

// The kernels are loaded, and the driver describes registered memory as the back end expects.
bool check_driver() {
  const hr::Device device("cuda");
  const hr_backend& table = device.backend();
  device.check(table.fingerprint(0, nullptr, nullptr, 0, nullptr));

  constexpr Size half = 2 * MiB;
  const hr::Tensor memory = hr::empty(hr::DType::u8, {3 * half});
  auto* data =
      reinterpret_cast<std::byte*>(((reinterpret_cast<Size>(memory.data) / half) + 1) * half);
  const auto is_pinned = [&](Size begin, Size end) {
    std::int32_t pinned = 0;
    device.check(table.is_pinned(0, data + begin, end - begin, &pinned));
    return pinned != 0;
  };
  bool right = !is_pinned(0, half);
  for (std::byte* part : {data, data + half}) device.check(table.pin(0, part, half));
  right = right && is_pinned(0, half) && is_pinned(half + 1, 2 * half) && !is_pinned(1, half + 1);
  const auto start = Clock::now();
  for (int i = 0; i < 1000; ++i) right = is_pinned(1, half) && right;
  std::printf("is_pinned takes %.2f us%s\n",
              std::chrono::duration<double, std::milli>(Clock::now() - start).count(),
              right ? "" : "  WRONG");
  for (std::byte* part : {data, data + half}) device.check(table.unpin(0, part));
  return right;
}

}  // namespace

int main(int argc, char** argv) try {
  Size shrink = 1;
  bool timed = true;
  std::string filter;
  for (const std::string_view argument : std::vector(argv + 1, argv + argc)) {
    if (argument == "--tiny") {
      shrink = 1024;
    } else if (argument == "--once") {
      timed = false;
    } else {
      filter = argument;
    }
  }
  const bool driver_right = check_driver();
  return run_rows(shrink, timed, filter) && driver_right ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "cuda_kernels: %s\n", error.what());
  return 1;
}
