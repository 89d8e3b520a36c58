#include "storage/storage.h"

#include <cerrno>
#include <system_error>

#include "base/errors.h"

namespace headrace {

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

std::optional<std::string> Storage::dangling_link_problem(const Path& path) const {
  if (type(path) != FileType::symlink || status(path)) return std::nullopt;
  std::error_code unknown;
  return text(path.native(), " is a link to ", read_symlink(path, unknown).native(),
              ", which is not there; mount or restore its target, or delete the link");
}

void Storage::refuse_dangling_link(const Path& path) const {
  for (Path each = path; !status(each); each = each.parent_path()) {
    if (const auto problem = dangling_link_problem(each))
      throw Error(Kind::storage, *problem, ENOENT);
  }
}

}  // namespace headrace
