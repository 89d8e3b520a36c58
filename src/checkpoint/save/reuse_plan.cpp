#include "checkpoint/save/reuse_plan.h"

#include <algorithm>
#include <map>
#include <unordered_map>
#include <utility>

#include "base/errors.h"
#include "base/parallel.h"
#include "checkpoint/save/stager.h"
#include "checkpoint/save/stall.h"
#include "trace/timeline.h"

namespace headrace {
namespace {

// Less than this is written sooner than one more file is made.
constexpr std::size_t smallest_part_bytes = 64 << 10;
// The caller has to wait for the hashes of a device, which pays only if at least one in this many
// of the bytes there may be spared.
constexpr std::size_t device_share = 16;

HashTime hash_time_of(const WriteItem& item) {
  return item.deadline == CopyDeadline::at_call || !item.tensor.device.is_host()
             ? HashTime::at_call
             : HashTime::after_call;
}

void add_hash(TensorHistory& history, HashOf extent, hr_hash hash) {
  HashHistory& hashes = extent == HashOf::whole ? history.whole : history.sample;
  hashes.add(hash);
  if (hashes.changes == 0) return;
  history.has_ever_changed = true;
  history.has_nan = false;
}

}  // namespace

ReusePlan::ReusePlan(const SavePlan& plan, std::span<const DeviceUse> uses, ReuseHistory& history,
                     FileSet set, int ranks)
    : plan_(plan),
      history_(history),
      set_(history.of(set)),
      ranks_(ranks),
      tensors_(plan.items().size()) {
  const timeline::Span span("sample tensors");
  track(uses);
  leave_out_what_does_not_pay();
  match_parts();
}

void ReusePlan::track(std::span<const DeviceUse> uses) {
  std::vector<Device> devices{Device()};
  for (const DeviceUse& use : uses) {
    const Device device = use.stream.device();
    if (device.is_host() || can_hash(use.stream)) {
      devices.push_back(device);
    } else {
      history_.warnings().add_once(
          "hash", text(device.name(), " has no kernel that hashes tensors, so incremental saves ",
                       "write its tensors every time"));
    }
  }
  const std::uint64_t save = ++set_.saves;
  for (std::size_t i = 0; i < tensors_.size(); ++i) {
    const WriteItem& item = plan_.items()[i];
    if (item.tensor.bytes() == 0 || std::ranges::count(devices, item.tensor.device) == 0 ||
        !can_hash(item.tensor)) {
      continue;
    }
    const std::uint64_t identity = identity_of(plan_.files()[item.file].stem(), item);
    TensorHistory& history = set_.tensors[identity];
    if (std::exchange(history.last_save, save) == save) continue;  // Two identities are equal.
    if (item.tensor.device.is_host()) add_hash(history, HashOf::sample, hash_sample_on_host(item));
    const bool may_stay =
        !history.sample.keeps_changing() && !history.has_nan && !history.cannot_be_reused;
    if (!may_stay) history.whole = {};
    tensors_[i] = {identity, &history, may_stay, may_stay};
  }
  std::erase_if(set_.tensors, [&](const auto& each) { return each.second.last_save != save; });
}

// A tensor on a device that is left out is still hashed, which needs no wait, so that a later save
// knows when it has stopped changing.
void ReusePlan::leave_out_what_does_not_pay() {
  const std::span<const WriteItem> items = plan_.items();
  std::size_t on_devices = 0;
  std::size_t spared = 0;
  for (std::size_t i = 0; i < items.size(); ++i) {
    if (items[i].tensor.device.is_host()) continue;
    on_devices += items[i].tensor.bytes();
    if (tensors_[i].is_in_part && !tensors_[i].history->whole.keeps_changing())
      spared += items[i].tensor.bytes();
  }
  std::map<std::pair<std::size_t, HashTime>, std::size_t> bytes;
  for (std::size_t i = 0; i < items.size(); ++i) {
    if (!items[i].tensor.device.is_host() && spared < on_devices / device_share)
      tensors_[i].is_in_part = false;
    if (tensors_[i].is_in_part)
      bytes[{items[i].file, hash_time_of(items[i])}] += items[i].tensor.bytes();
  }
  for (std::size_t i = 0; i < items.size(); ++i) {
    if (tensors_[i].is_in_part &&
        bytes[{items[i].file, hash_time_of(items[i])}] < smallest_part_bytes)
      tensors_[i].is_in_part = false;
    if (tensors_[i].is_in_part) bytes_in_parts_ += items[i].tensor.bytes();
  }
}

void ReusePlan::match_parts() {
  std::unordered_map<std::uint64_t, std::size_t> unmatched;  // The positions by identity.
  for (std::size_t i = 0; i < tensors_.size(); ++i) {
    if (tensors_[i].is_in_part) unmatched[tensors_[i].identity] = i;
  }
  for (const Part& part : set_.parts) {
    const auto is_unmatched = [&](const PartMember& each) {
      return unmatched.contains(each.identity);
    };
    if (!std::ranges::all_of(part.members, is_unmatched)) continue;
    PlannedPart planned{part};
    HashTime time = HashTime::after_call;
    for (const PartMember& member : part.members) {
      const WriteItem& item =
          plan_
              .items()[planned.positions.emplace_back(unmatched.extract(member.identity).mapped())];
      planned.file = item.file;
      planned.bytes += item.tensor.bytes();
      time = std::min(time, hash_time_of(item));
    }
    names_.insert(part.name);
    candidates(time).parts.push_back(std::move(planned));
  }
  for (const auto& [identity, position] : unmatched)
    candidates(hash_time_of(plan_.items()[position])).loose.push_back(position);
}

std::vector<SavePlan::Selection> ReusePlan::other_files() const {
  std::vector<SavePlan::Selection> files;
  for (const FileLayout& file : plan_.files()) files.push_back({file.name});
  for (std::size_t i = 0; i < tensors_.size(); ++i) {
    const std::size_t file = plan_.items()[i].file;
    if (!tensors_[i].is_in_part) {
      files[file].positions.push_back(i);
    } else if (files[file].name == plan_.files()[file].name) {
      // Other tools take a file such as model.safetensors for the whole entry.
      files[file].name = PartName{std::string(plan_.files()[file].stem())}.file();
    }
  }
  std::erase_if(files, [](const auto& each) { return each.positions.empty(); });
  return files;
}

bool ReusePlan::has_parts(HashTime time) const {
  const auto& [parts, loose] = candidates_.at(static_cast<std::size_t>(time));
  return !parts.empty() || !loose.empty();
}

void ReusePlan::hash_on_devices(std::span<const DeviceUse> uses, const Owners& owners) {
  std::vector<Device> done{Device()};
  for (const DeviceUse& use : uses) {
    const Device device = use.stream.device();
    if (std::ranges::count(done, device) > 0) continue;
    done.push_back(device);
    std::vector<DeviceHashes::Request> requests;
    for (std::size_t i = 0; i < tensors_.size(); ++i) {
      if (tensors_[i].history == nullptr || plan_.items()[i].tensor.device != device) continue;
      requests.push_back({i, HashOf::sample});
      if (tensors_[i].is_hashed) requests.push_back({i, HashOf::whole});
    }
    if (!requests.empty())
      device_hashes_.emplace_back(use.stream, plan_.items(), std::move(requests), owners);
  }
}

void ReusePlan::settle() const {
  for (const DeviceHashes& device : device_hashes_) device.settle();
}

void ReusePlan::take_device_hashes() {
  for (const DeviceHashes& device : std::exchange(device_hashes_, {})) {
    const std::span<const hr_hash> hashes = device.take();
    for (std::size_t i = 0; const auto& [position, extent] : device.requests())
      add_hash(*tensors_[position].history, extent, hashes[i++]);
  }
}

void ReusePlan::hash_whole(std::span<const std::size_t> positions) {
  std::vector<const WriteItem*> on_host;
  for (const std::size_t position : positions) {
    if (plan_.items()[position].tensor.device.is_host())
      on_host.push_back(&plan_.items()[position]);
  }
  for (std::size_t i = 0; const hr_hash& hash : hash_on_host(on_host)) {
    const WriteItem& item = *on_host[i++];
    check_guard(item);
    add_hash(*history(static_cast<std::size_t>(&item - plan_.items().data())), HashOf::whole, hash);
  }
  if (on_host.size() == positions.size()) return;
  const timeline::Span span(save_stall);
  take_device_hashes();
}

std::vector<PlannedPart> ReusePlan::decide(HashTime time, unsigned threads) {
  std::vector<PlannedPart> parts = std::move(candidates(time).parts);
  std::vector<std::size_t> loose = std::move(candidates(time).loose);
  // A copy that cannot be looked at is written anew.
  run_in_parallel(parts.size(), threads, [&](std::size_t i) {
    std::ignore = attempt([&] { parts[i].source = history_.choose_copy(parts[i].part); });
  });

  std::vector<std::size_t> all = loose;
  for (const PlannedPart& each : parts)
    all.insert(all.end(), each.positions.begin(), each.positions.end());
  hash_whole(all);

  std::erase_if(parts, [&](const PlannedPart& each) {
    const auto hash_at = [this](std::size_t position) { return history(position)->whole.latest; };
    if (std::ranges::equal(each.positions, each.part.members, {}, hash_at,
                           [](const PartMember& member) { return std::optional(member.hash); })) {
      return false;
    }
    loose.insert(loose.end(), each.positions.begin(), each.positions.end());
    names_.erase(each.part.name);
    return true;
  });

  std::vector<LooseTensor> tensors;
  for (const std::size_t position : loose) {
    const WriteItem& item = plan_.items()[position];
    tensors.push_back({position, item.file, item.tensor.bytes(), history(position)});
  }
  // The parts of the other time may take up to half of the limit.
  const PartLimits limits(bytes_in_parts_, ranks_);
  const std::size_t others = std::min(names_.size() - parts.size(), limits.most_parts / 2);
  group_into_parts(std::move(tensors), limits.target_bytes, limits.most_parts - others, parts);
  for (PlannedPart& each : parts) {
    if (each.part.members.empty()) name(each);
  }
  return parts;
}

void ReusePlan::name(PlannedPart& planned) {
  Part& part = planned.part;
  part.name = {std::string(plan_.files()[planned.file].stem()), 1};
  while (!names_.insert(part.name).second) ++part.name.number;
  std::ranges::sort(planned.positions, {}, [this](std::size_t each) { return identity(each); });
  for (const std::size_t position : planned.positions)
    part.members.push_back(
        {identity(position), history(position)->whole.latest.value_or(hr_hash{})});
}

}  // namespace headrace
