#include "storage/storage.h"

#include <algorithm>
#include <bit>
#include <cerrno>
#include <system_error>
#include <utility>

#include "base/errors.h"
#include "storage/url.h"

namespace headrace {
namespace {

thread_local std::optional<CachedLookups::Clock::time_point> lookups_since;
thread_local std::optional<CachedLookups::Clock::time_point> lookups_renewed;

}  // namespace

CachedLookups::CachedLookups() noexcept : CachedLookups(oldest()) {}

CachedLookups::CachedLookups(Clock::time_point since) noexcept
    : enclosing_(std::exchange(lookups_since, since)) {
  if (!enclosing_) lookups_renewed.reset();
}

CachedLookups::~CachedLookups() { lookups_since = enclosing_; }

CachedLookups::Clock::time_point CachedLookups::oldest() noexcept {
  return lookups_since ? std::max(*lookups_since, lookups_renewed.value_or(*lookups_since))
                       : Clock::now();
}

void CachedLookups::renew() noexcept { lookups_renewed = Clock::now(); }

std::size_t upload_part_bytes(std::uint64_t file_bytes) noexcept {
  constexpr std::uint64_t usual = 8 << 20;
  constexpr std::uint64_t most_parts = 10'000;
  return std::max(usual, std::bit_ceil((file_bytes + most_parts - 1) / most_parts));
}

void probe(const std::function<void()>& work) try { work(); } catch (const Error& error) {
  if (error.system_code() == EREMOTEIO || error.system_code() == ENODEV) throw;
}

void fail_on(const Path& path, std::string_view action, int code) {
  const std::string cause = std::generic_category().message(code);
  throw Error(Kind::storage, text("cannot ", action, " ", path.native(), ": ", cause), code);
}

std::string RandomAccessFile::read_start(std::size_t bytes) const {
  std::string content(bytes, '\0');
  content.resize(read(content.data(), bytes, 0));
  return content;
}

void Storage::write_file(const Path& path, std::string_view content) const {
  const auto file = create(path, 0, Io::buffered);
  file->write(content.data(), content.size(), 0);
  file->finish(content.size());
}

void Storage::make_folders(const Path& path) const {
  const auto is_folder = [&] { return status(path / ".").has_value(); };
  if (is_folder()) return;
  if (path.has_relative_path()) make_folders(path.parent_path());
  try {
    make_folder(path);
  } catch (const Error&) {
    if (!is_folder()) throw;  // else another process was faster
  }
  sync_folder(path.parent_path());
}

bool Storage::remove_tree(const Path& path) const {
  if (type(path) == FileType::directory) {
    for (const std::string& name : list(path)) remove_tree(path / name);
  }
  return remove(path);
}

bool Storage::remove_files(const Path& folder, std::span<const std::string> names) const {
  return std::ranges::all_of(names, [&](const std::string& name) {
    return type(folder / name) == FileType::directory || remove(folder / name);
  });
}

std::optional<std::string> Storage::dangling_link_problem(const Path& path) const {
  if (type(path) != FileType::symlink || status(path)) return std::nullopt;
  std::error_code unknown;
  return text(path.native(), " is a link to ",
              (is_url(path) ? resolve(path) : read_symlink(path, unknown)).native(),
              ", which is not there; mount or restore its target, or delete the link");
}

void Storage::refuse_dangling_link(const Path& path) const {
  if (is_url(path)) return;
  for (Path each = path; !status(each); each = each.parent_path()) {
    if (const auto problem = dangling_link_problem(each))
      throw Error(Kind::storage, *problem, ENOENT);
  }
}

}  // namespace headrace
