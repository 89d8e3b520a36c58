#include "checkpoint/tier/tier_reader.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/errors.h"
#include "checkpoint/coordinator/serialization.h"
#include "checkpoint/format/metadata_file.h"
#include "checkpoint/restore/candidate.h"
#include "checkpoint/tier/tiered_folder.h"
#include "trace/timeline.h"

namespace headrace {
namespace {

constexpr const char* survey_call = "restore with a local tier";

// What rank 0 tells the ranks about the step that they are to read.
struct StepLocation {
  bool is_on_nodes = false;
  std::string stored_folder{};  // The name of the directory's copy, if it has one.
  std::vector<std::uint8_t> has_file{};
  // The rank that gives the manifest to those whose nodes lack it, or -1 if there is no need.
  int sender = -1;

  static auto fields(auto& self) {
    return std::tie(self.is_on_nodes, self.stored_folder, self.has_file, self.sender);
  }
};

// Returns what a reader needs of a step besides its tensors.
std::vector<FileInMemory> describing_files(const Path& path) {
  const auto folder = open_step(path);
  const Manifest manifest = manifest_in(*folder);
  std::vector<FileInMemory> files{{manifest_name, read_manifest(*folder)}};
  if (!manifest.metadata_file) return files;
  const FileRecord& record = manifest.files[*manifest.metadata_file];
  try {
    files.push_back({record.name, folder->open(record.name, Io::buffered)
                                      ->read_start(record.header_bytes + record.data_bytes)});
  } catch (const Error& error) {
    rethrow_with_path(path / record.name, error);
  }
  return files;
}

}  // namespace

void TierReader::survey(Coordinator& coordinator) {
  const timeline::Span span("list local steps");
  const auto name_directory = [&](const std::vector<std::string>& requests) {
    return std::vector(requests.size(), wire::encode(DirectoryKey::of(directory_.root())));
  };
  key_ = wire::decode<DirectoryKey>(
      coordinator.gather_scatter(survey_call, [] { return ""; }, name_directory));
  const auto report = [&] {
    storage_for(options_.local).refuse_dangling_link(options_.local);
    on_node_ = steps_on_node(key_.folders_in(options_.local));
    return wire::encode(on_node_);
  };
  findings_ = wire::decode<Findings>(
      coordinator.gather_scatter(survey_call, report, [&](const std::vector<std::string>& reports) {
        return std::vector(reports.size(), wire::encode(join(reports)));
      }));
}

TierReader::Findings TierReader::join(const std::vector<std::string>& reports) {
  std::vector<NodeStep> parts;
  // The ranks of a node send the same report.
  for (const std::string_view each : std::set<std::string_view>(reports.begin(), reports.end()))
    std::ranges::move(wire::decode<std::vector<NodeStep>>(each), std::back_inserter(parts));
  const CachedLookups scope;
  // The directory is listed after the nodes, so a step that moves there meanwhile is not missed.
  both_ = TierListing::of(directory_.list(), parts, !key_.identity.empty());

  Findings found;
  for (LocalStep& each : both_.local) {
    each.damaged = each.damaged || rejected_.contains(each.sequence());
    if (!each.is_whole() || each.damaged) {
      found.lost.push_back(each.sequence());
    } else if (!each.orphaned && each.sequence() > newest_sequence(both_.stored)) {
      found.uncopied.push_back({each.folder, each.step(), to_text({*each.summary, {}, {}})});
    }
  }
  const Path private_folder =
      options_.local / key_.name / key_.identity / NameFormat().private_folder();
  found.has_backlog = !both_.awaiting({options_.keep, options_.overwrite}).empty() &&
                      !storage_for(private_folder).is_locked(private_folder);
  list_whole_steps();

  const std::vector<std::string> skipped = explain_skipped(parts);
  const std::vector<StepInfo>& steps = listing_.steps;
  const bool has_choice = restore_.step
                              ? std::ranges::count(steps, *restore_.step, &StepInfo::step) > 0
                              : !steps.empty();
  if (skipped.empty()) return found;
  const bool may_start_afresh = !restore_.step && rejected_.empty();
  if (has_choice || (options_.overwrite && may_start_afresh)) {
    listing_.warnings.push_back("skipped in the local tier:" + first_bullets(skipped));
    return found;
  }
  const bool is_orphaned = std::ranges::any_of(both_.local, &LocalStep::orphaned);
  fail(is_orphaned ? Kind::invalid : Kind::damaged, directory_.root().native(),
       restore_.step ? " does not have that step, and the local tier cannot give it:"
                     : " has no checkpoint to resume, but this is not a first run:",
       first_bullets(skipped),
       may_start_afresh ? "\nTo start afresh, use another directory, or pass overwrite=True." : "");
}

void TierReader::list_whole_steps() {
  TierListing offered = both_;
  for (LocalStep& each : offered.local) {
    // The copy has found damage somewhere, but a caller who names the step may not need that part.
    if (each.step() != restore_.step) continue;
    each.orphaned = each.orphaned && offered.stored_as(each.step()) != nullptr;
    each.damaged = rejected_.contains(each.sequence());
  }
  std::vector<StepInfo> steps = offered.merged();
  // A rollback holds even if its own steps have been lost.
  const std::size_t whole = steps.size();
  for (const LocalStep& each : both_.local) {
    if (each.committed && !each.orphaned) steps.push_back(each.info());
  }
  mark_abandoned(directory_.root(), steps);
  steps.resize(whole);
  const std::int64_t newest =
      std::max(newest_sequence(steps), both_.local.empty() ? 0 : both_.local.back().sequence());
  listing_ = {std::move(steps), newest};
}

std::string TierReader::why_unusable(const LocalStep& step) const {
  const std::string& root = directory_.root().native();
  if (const auto found = rejected_.find(step.sequence()); found != rejected_.end())
    return found->second;
  if (step.orphaned) {
    return text(
        step.folder.native(), " was saved for ", root,
        ", which has since been deleted or has lost steps; if a mount is absent, mount it",
        step.is_whole() ? text(", and to take the local step, pass step=", step.step()) : "");
  }
  if (step.damaged) return text(step.folder.native(), " is damaged on some node");
  return text(step.folder.native(), " had not been copied to ", root, ", and ",
              std::ranges::count(step.has_file, 0), " of its ", step.has_file.size(),
              " files are not on the nodes that take part in this call");
}

// Describes the local steps that the caller may have expected, and that cannot be used.
std::vector<std::string> TierReader::explain_skipped(const std::vector<NodeStep>& parts) const {
  const std::vector<StepInfo>& whole = listing_.steps;
  std::vector<std::string> lines;
  for (const LocalStep& each : both_.local) {
    const bool is_rejected = rejected_.contains(each.sequence());
    const bool is_listed = std::ranges::any_of(whole, [&](const StepInfo& other) {
      return other.summary && other.summary->sequence == each.sequence();
    });
    const bool is_expected = restore_.step ? each.step() == *restore_.step && !is_listed
                                           : each.sequence() > newest_sequence(whole);
    // A step that some node never committed was never acknowledged.
    if (is_rejected || (is_expected && (each.committed || each.is_whole())))
      lines.push_back(text("step ", each.step(), ": ", why_unusable(each)));
  }
  for (const NodeStep& part : parts) {
    if (!part.damage.empty() && restore_.step.value_or(part.step) == part.step)
      lines.push_back(text("step ", part.step, ": ", part.damage));
  }
  return lines;
}

RestoreTier::Opener TierReader::locate(std::int64_t sequence, Coordinator& coordinator) {
  const auto own = std::ranges::find_if(on_node_, [&](const NodeStep& part) {
    return !part.summary.empty() && parse_summary(part.summary).sequence == sequence;
  });
  const Path on_node = own != on_node_.end() ? own->folder : "";
  const auto decide = [&](const std::vector<std::string>& folders) {
    StepLocation location;
    const LocalStep* step = both_.find(sequence);
    const bool is_stored = step != nullptr && both_.is_stored(*step);
    if (step != nullptr && !rejected_.contains(sequence) && !(is_stored && step->damaged)) {
      location = {true, is_stored ? both_.stored_as(step->step())->folder.filename() : "",
                  step->has_file};
      const auto holder = std::ranges::find_if_not(folders, &std::string::empty);
      if (!is_stored && std::ranges::any_of(folders, &std::string::empty))
        location.sender = static_cast<int>(holder - folders.begin());
    }
    return std::vector(folders.size(), wire::encode(location));
  };
  auto location = wire::decode<StepLocation>(
      coordinator.gather_scatter(survey_call, [&] { return on_node.native(); }, decide));
  if (!location.is_on_nodes) return nullptr;

  std::vector<FileInMemory> received;
  std::exception_ptr failure;
  if (location.sender >= 0) {
    const auto sender = static_cast<std::size_t>(location.sender);
    const auto send = [&] {
      if (coordinator.rank() == location.sender) return wire::encode(describing_files(on_node));
      return std::string(on_node.empty() ? "wanted" : "");
    };
    const auto forward = [&](std::vector<std::string> messages) {
      const std::string files = std::exchange(messages[sender], {});
      for (std::string& each : messages) each = each.empty() ? "" : files;
      return messages;
    };
    // The opener throws the failure, where the restore expects damage.
    failure = attempt([&] {
      const std::string files = coordinator.gather_scatter(survey_call, send, forward);
      if (!files.empty()) received = wire::decode<std::vector<FileInMemory>>(files);
    });
  }
  const Path stored =
      location.stored_folder.empty() ? Path() : directory_.root() / location.stored_folder;
  return [=, has_file = std::move(location.has_file), root = directory_.root()] {
    if (failure) std::rethrow_exception(failure);
    return open_tiered(root, on_node, stored, received, has_file);
  };
}

void TierReader::reject(std::int64_t sequence, const Error& damage) {
  rejected_.emplace(sequence, damage.what());
}

std::vector<StepInfo> list_with_node(const Repository& directory, const Path& local,
                                     const TierReader::Findings& found) {
  const DirectoryKey key = DirectoryKey::of(directory.root());
  std::vector<NodeStep> parts = steps_on_node(key.folders_in(local));
  parts.insert(parts.end(), found.uncopied.begin(), found.uncopied.end());
  TierListing both = TierListing::of(directory.list(), parts, !key.identity.empty());
  std::erase_if(both.local, [&](const LocalStep& each) {
    return each.sequence() <= newest_sequence(both.stored) ||
           std::ranges::count(found.lost, each.sequence()) > 0 ||
           !(each.committed || each.is_whole());
  });
  // The other nodes are taken to have the other files.
  for (LocalStep& each : both.local) each.has_file.clear();
  return both.merged();
}

}  // namespace headrace
