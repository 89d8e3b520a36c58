#include "checkpoint/save/part_grouping.h"

#include <algorithm>
#include <span>
#include <tuple>
#include <utility>

namespace headrace {
namespace {

// More parts make a rare change cheaper, but each costs every save a link, and every reader a file.
constexpr std::size_t parts_for_a_job = 16;
constexpr std::size_t fewest_parts_for_a_rank = 4;
// The kinds of tensors leave parts that are not full.
constexpr std::size_t spare_parts = 8;
constexpr std::size_t smallest_target_bytes = 1 << 20;
// A part stays below twice this, and so within the 5 GiB that S3 copies in one request.
constexpr std::size_t largest_target_bytes = std::size_t{2} << 30;

// Before anything has changed, size tells counters and biases, adapters, and matrices apart.
auto kind_of(const LooseTensor& tensor) {
  const int size = (tensor.bytes >= (64 << 10) ? 1 : 0) + (tensor.bytes >= (2 << 20) ? 1 : 0);
  return std::tuple(tensor.file, tensor.history->whole.changes > 0,
                    tensor.history->has_ever_changed, size);
}

// Joins the two parts of one file that are smallest together. Returns false if no file has two.
bool join_smallest(std::vector<PlannedPart>& parts) {
  std::pair<PlannedPart*, PlannedPart*> best;
  std::size_t least = SIZE_MAX;
  for (PlannedPart& a : parts) {
    for (PlannedPart& b : std::span(parts.data(), &a)) {
      if (a.file != b.file || a.bytes + b.bytes >= least) continue;
      least = a.bytes + b.bytes;
      best = {&b, &a};
    }
  }
  const auto [into, from] = best;
  if (into == nullptr) return false;
  into->positions.insert(into->positions.end(), from->positions.begin(), from->positions.end());
  *into = {{}, into->file, std::move(into->positions), least};
  parts.erase(parts.begin() + (from - parts.data()));
  return true;
}

}  // namespace

PartLimits::PartLimits(std::size_t bytes, int ranks) {
  const std::size_t wanted =
      std::max({parts_for_a_job / static_cast<std::size_t>(ranks), fewest_parts_for_a_rank,
                (bytes / largest_target_bytes) + 1});
  target_bytes = std::max(bytes / wanted, smallest_target_bytes);
  most_parts = (2 * wanted) + spare_parts;
}

void group_into_parts(std::vector<LooseTensor> loose, std::size_t target_bytes, std::size_t most,
                      std::vector<PlannedPart>& parts) {
  std::ranges::sort(loose, {},
                    [](const auto& each) { return std::pair(kind_of(each), each.position); });
  for (const LooseTensor* previous = nullptr; const LooseTensor& tensor : loose) {
    if (previous == nullptr || kind_of(tensor) != kind_of(*previous) ||
        parts.back().bytes >= target_bytes || tensor.bytes >= target_bytes) {
      parts.push_back({{}, tensor.file});
    }
    parts.back().positions.push_back(tensor.position);
    parts.back().bytes += tensor.bytes;
    previous = &tensor;
  }
  while (parts.size() > most && join_smallest(parts)) {
  }
}

}  // namespace headrace
