#include "checkpoint/repository/step_reading.h"

#include <algorithm>
#include <cerrno>
#include <tuple>

#include "base/errors.h"
#include "checkpoint/format/safetensors.h"
#include "checkpoint/repository/foreign.h"
#include "checkpoint/repository/name_format.h"

namespace headrace {

std::string read_manifest(const Folder& folder) {
  const auto file = folder.open(manifest_name, Io::buffered);
  const auto size = file->size();
  if (!size || *size > max_manifest_bytes) {
    fail(Kind::damaged, "it is not a file of at most ", max_manifest_bytes, " bytes");
  }
  return file->read_start(*size);
}

std::unique_ptr<Folder> open_step(const Path& path) try {
  return storage_for(path).open_folder(path);
} catch (const Error& error) {
  rethrow_with_path(path, error);
}

Manifest manifest_in(const Folder& folder) try {
  return parse_manifest(read_manifest(folder));
} catch (const Error& error) {
  rethrow_with_path(folder.path() / manifest_name, error);
}

StepMetadata summary_of(const Path& folder) try {
  const CachedLookups scope;
  return parse_summary(read_manifest(*storage_for(folder).open_folder(folder)));
} catch (const Error& error) {
  rethrow_with_path(folder / manifest_name, error);
}

bool is_our_safetensors(const Path& path) {
  if (!path.native().ends_with(safetensors_suffix)) return false;
  // This stays empty for an unreadable file, which is then not known to be ours.
  std::string start;
  probe([&] { start = storage_for(path).open(path)->read_start(SafetensorsHeader::probe_bytes); });
  return SafetensorsHeader::is_ours(start);
}

bool was_checkpoint(const Path& folder) {
  const std::vector<std::string> names = storage_for(folder).list(folder);
  const auto is_ours = [&](const std::string& name) { return is_our_safetensors(folder / name); };
  return (std::ranges::count(names, manifest_name) > 0 &&
          !is_foreign_checkpoint_file(folder / manifest_name)) ||
         std::ranges::any_of(names, is_ours);
}

bool has_our_manifest(const Path& folder) {
  std::string start;
  probe([&] {
    start = storage_for(folder).open(folder / manifest_name)->read_start(manifest_prefix.size());
  });
  return start == manifest_prefix;
}

bool is_unfinished_upload(const Path& folder) {
  return folder.filename().native().find(upload_infix) != std::string::npos &&
         !storage_for(folder).exists(folder / manifest_name);
}

bool looks_like_checkpoint(const Path& folder) {
  const CachedLookups scope;
  if (NameFormat().step_named(folder.filename().native())) return was_checkpoint(folder);
  return std::ranges::any_of(storage_for(folder).list(folder), [&](const std::string& name) {
    return is_our_safetensors(folder / name);
  });
}

void rethrow_with_path(const Path& file, const Error& error) {
  if (error.kind() == Kind::damaged)
    fail(Kind::damaged, file.native(), " is damaged: ", error.what());
  if (error.kind() == Kind::invalid)
    fail(Kind::invalid, "cannot read ", file.native(), ": ", error.what());
  const int code = error.system_code();
  const bool lost = code == ENOENT || code == EIO || code == EBADMSG || code == EUCLEAN ||
                    code == ELOOP || code == ESTALE || code == ENXIO;
  // On NFS and in an object store, a file does not outlive its deletion.
  const std::string_view advice =
      "; if retention has deleted the step, read a newer one, or pin a step before you read it";
  const bool advises = code == ESTALE && !std::string_view(error.what()).ends_with(advice);
  throw Error(lost ? Kind::damaged : error.kind(), text(error.what(), advises ? advice : ""), code);
}

}  // namespace headrace
