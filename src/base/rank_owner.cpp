#include "base/rank_owner.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <set>
#include <sstream>
#include <string>

#include "base/descriptor.h"
#include "base/errors.h"
#include "base/launcher_env.h"
#include "base/process.h"

namespace headrace {
namespace {

// Two processes stand for the same rank of the same job if all of these are equal.
constexpr std::array rank_variables{
    "RANK",         "LOCAL_RANK",           "WORLD_SIZE",     "MASTER_ADDR",
    "MASTER_PORT",  "PADDLE_TRAINER_ID",    "PADDLE_MASTER",  "PADDLE_TRAINER_ENDPOINTS",
    "PMI_RANK",     "OMPI_COMM_WORLD_RANK", "PMIX_NAMESPACE", "SLURM_PROCID",
    "SLURM_STEP_ID"};
constexpr const char* possible_rank_marker = "headrace-loaded";
constexpr int max_ancestors = 64;

std::string own_variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

template <typename Lookup>
std::size_t rank_identity(const Lookup& value_of) {
  std::string values;
  for (const char* name : rank_variables) values += value_of(name) + '\n';
  return std::hash<std::string>()(values);
}

// A forked child inherits its parent's markers, so a claim holds the id of its process.
std::string claim_prefix(int process) { return text("headrace-rank-", process, "-"); }

void add_marker(const std::string& name) {
  struct Markers {
    std::mutex mutex;
    std::set<std::string> names;
  };
  auto& markers = per_process<Markers>();
  const std::scoped_lock lock(markers.mutex);
  if (markers.names.contains(name)) return;
  // A job must not fail for want of a marker, so after an error the next call tries again.
  const Descriptor file(memfd_create(name.c_str(), MFD_CLOEXEC));
  if (file.number() < 0) return;
  if (mmap(nullptr, 1, PROT_NONE, MAP_PRIVATE, file.number(), 0) != MAP_FAILED) {
    markers.names.insert(name);
  }
}

// Returns the contents of a file in /proc, or an empty string if the process has exited or belongs
// to another user.
std::string read_proc(int process, const char* file) {
  const std::ifstream in(text("/proc/", process, "/", file));
  return in ? text(in.rdbuf()) : std::string();
}

int parent_of(int process) {
  const std::string status = read_proc(process, "status");
  constexpr std::string_view label = "\nPPid:";
  const std::size_t at = status.find(label);
  if (at == std::string::npos) return 0;
  return static_cast<int>(std::strtol(&status[at + label.size()], nullptr, 10));
}

// /proc shows the variables that a process was started with, and not those that it has set since.
std::size_t identity_at_start(int process) {
  const std::string all = '\0' + read_proc(process, "environ");
  return rank_identity([&](const char* name) {
    const std::string label = text('\0', name, '=');
    const std::size_t at = all.find(label);
    return at == std::string::npos ? std::string() : std::string(&all[at + label.size()]);
  });
}

// Returns true if `process` has a connection to the launcher's store. This identifies a rank that
// has set up its framework's process group, but has not called this library.
bool is_connected_to_store(int process) {
  std::string port = own_variable("PADDLE_MASTER");
  port = port.empty() ? own_variable("MASTER_PORT") : port.substr(port.rfind(':') + 1);
  const long wanted = std::strtol(port.c_str(), nullptr, 10);
  if (wanted <= 0) return false;

  std::set<std::string> sockets;
  std::istringstream table(read_proc(process, "net/tcp") + read_proc(process, "net/tcp6"));
  for (std::string line; std::getline(table, line);) {
    // The third field is the remote address, and the last is the inode.
    std::array<std::string, 10> fields;
    std::istringstream row(line);
    for (std::string& field : fields) row >> field;
    const std::size_t colon = fields[2].find(':');
    if (colon != std::string::npos && std::strtol(&fields[2][colon + 1], nullptr, 16) == wanted) {
      sockets.insert(text("socket:[", fields.back(), "]"));
    }
  }
  std::error_code error;
  for (std::filesystem::directory_iterator each(text("/proc/", process, "/fd"), error), end;
       !error && each != end; each.increment(error)) {
    std::error_code closed;
    if (sockets.contains(read_symlink(each->path(), closed).native())) return true;
  }
  return false;
}

}  // namespace

void claim_rank() {
  if (multi_rank_launcher_env()) {
    add_marker(text(claim_prefix(getpid()), rank_identity(own_variable), "."));
  }
}

void mark_possible_rank() { add_marker(possible_rank_marker); }

RankAncestors find_rank_ancestors() {
  RankAncestors found;
  if (!multi_rank_launcher_env()) return found;
  const std::size_t identity = rank_identity(own_variable);
  int process = getppid();
  for (int seen = 0; process > 0 && seen < max_ancestors; ++seen, process = parent_of(process)) {
    const std::string maps = read_proc(process, "maps");
    const auto has = [&](const std::string& name) { return maps.find(name) != std::string::npos; };
    if (has(text(claim_prefix(process), identity, "."))) return {process};
    if (has(claim_prefix(process))) continue;  // It is another rank, which started this one.

    const bool has_same_identity = identity_at_start(process) == identity;
    if (has_same_identity && is_connected_to_store(process)) return {process};
    const bool has_framework = has("/libtorch_cpu.") || has("/libpaddle.");
    if (has(possible_rank_marker) || (has_same_identity && has_framework)) ++found.undecided;
  }
  return found;
}

}  // namespace headrace
