#include "gpu/launcher.h"

#include <algorithm>
#include <cstring>
#include <string>
#include <type_traits>
#include <vector>

#include "gpu/context.h"
#include "gpu/graphs.h"
#include "gpu/launch_config.h"

namespace headrace::gpu {
namespace {

// This many blocks keep enough loads in flight to fill the link to the host. More blocks would only
// take multiprocessors from the job while they wait.
constexpr std::uint32_t crossing_blocks = 32;

}  // namespace

Launcher::Launcher(Context& context, const void* image)
    : context_(context), kernels_(context.platform().kernels), scratch_(context) {
  const Calls& calls = context.calls();
  Handle module = nullptr;
  calls.load_module(&module, image);
  const auto load = [&](Tiers& tiers, const std::string& kernel) {
    for (std::size_t tier = 0; tier < tiers.size(); ++tier) {
      if (tier >= kernels_.tiers && tier < value_tiers) continue;
      calls.find_kernel(&tiers[tier], module, (kernel + std::to_string(tier)).c_str());
      if (calls.load_kernel.unchecked != nullptr) calls.load_kernel(tiers[tier]);
    }
  };
  load(contiguous_, ContiguousCopy::kernel);
  load(strided_, StridedCopy::kernel);
  load(fingerprint_, FingerprintSpan::kernel);
  load(hash_, HashSpan::kernel);
}

void Launcher::copy(Handle stream, std::span<ContiguousCopy> pieces, hr_direction direction) {
  launch(contiguous_, stream, pieces, direction);
}

void Launcher::copy(Handle stream, std::span<StridedCopy> pieces, hr_direction direction) {
  launch(strided_, stream, pieces, direction);
}

void Launcher::fingerprint(Handle stream, std::span<const hr_span> spans,
                           const Scratch::Lease& lease) {
  sum_spans<FingerprintSpan>(fingerprint_, stream, spans, sizeof(std::uint64_t), lease);
}

void Launcher::hash(Handle stream, std::span<const hr_span> spans, const Scratch::Lease& lease) {
  sum_spans<HashSpan>(hash_, stream, spans, sizeof(hr_hash), lease);
}

template <typename Piece>
void Launcher::sum_spans(const Tiers& tiers, Handle stream, std::span<const hr_span> spans,
                         std::size_t sum_bytes, const Scratch::Lease& lease) {
  std::vector<Piece> pieces;
  pieces.reserve(spans.size());
  Address sum = lease.device();
  for (const hr_span& span : spans) {
    if (span.bytes > 0) pieces.push_back({0, sum, address_of(span.data), span.bytes});
    sum += sum_bytes;
  }
  std::memset(lease.host(), 0, sum - lease.device());
  upload(stream, lease, sum - lease.device());
  launch(tiers, stream, std::span(pieces), HR_WITHIN_DEVICE);
}

template <typename Piece>
void Launcher::launch(const Tiers& tiers, Handle stream, std::span<Piece> pieces,
                      hr_direction direction) {
  const std::size_t largest_value_bytes = tier_bytes[kernels_.tiers - 1];
  while (!pieces.empty()) {
    auto batch = pieces.first(std::min(pieces.size(), Scratch::arena_bytes / sizeof(Piece)));
    // A capture cannot use an arena, since the graph would read it at every replay, long after the
    // lease had ended.
    auto lease = batch.size_bytes() > largest_value_bytes && !is_capturing(context_, stream)
                     ? scratch_.try_take(batch.size_bytes(), stream)
                     : std::nullopt;
    if (lease) {
      Address table = lease->device();
      run(tiers.back(), stream, batch, direction, [&] {
        std::memcpy(lease->host(), batch.data(), batch.size_bytes());
        upload(stream, *lease, batch.size_bytes());
        return &table;
      });
      lease->finish();
    } else {
      batch = batch.first(std::min(batch.size(), largest_value_bytes / sizeof(Piece)));
      std::size_t tier = 0;
      while (tier_bytes[tier] < batch.size_bytes()) ++tier;
      // The buffer has the largest tier's size, since the driver reads a whole tier however few
      // pieces it holds.
      std::byte table[tier_bytes[value_tiers - 1]];
      run(tiers[tier], stream, batch, direction,
          [&] { return std::memcpy(table, batch.data(), batch.size_bytes()); });
    }
    pieces = pieces.subspan(batch.size());
  }
}

template <typename Piece>
void Launcher::run(Handle kernel, Handle stream, std::span<Piece> pieces, hr_direction direction,
                   const auto& table_argument) {
  const bool within = direction == HR_WITHIN_DEVICE;
  Grid grid{};
  if constexpr (std::is_same_v<Piece, StridedCopy>) {
    grid = arrange(pieces, within);
  } else {
    grid = arrange(pieces);
  }
  void* arguments[] = {&grid, table_argument()};
  const std::uint32_t blocks = std::min(grid.tiles, within ? kernels_.max_blocks : crossing_blocks);
  context_.calls().launch_kernel(kernel, blocks, 1U << grid.rounds_log2, 1, block_threads, 1, 1, 0,
                                 stream, arguments, nullptr);
}

// Copies a lease to the device with a kernel, since a copy engine may have a long queue of other
// streams' work.
void Launcher::upload(Handle stream, const Scratch::Lease& lease, std::size_t bytes) {
  ContiguousCopy whole{0, lease.device(), context_.mapped(address_of(lease.host())), bytes};
  copy(stream, {&whole, 1}, HR_FROM_HOST);
}

}  // namespace headrace::gpu
