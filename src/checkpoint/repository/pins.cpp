#include "checkpoint/repository/pins.h"

#include <cerrno>

#include "headrace/error.h"
#include "storage/url.h"

namespace headrace {

bool has_pin(const Path& folder) try {
  if (!is_url(folder)) return storage_for(folder).status(folder / pin_name).has_value();
  // `status` would take another request, to look for a folder of that name.
  return storage_for(folder).open(folder / pin_name) != nullptr;
} catch (const Error& error) {
  if (error.system_code() != ENOENT) throw;
  return false;
}

bool add_pin(const Path& folder) try {
  const Storage& storage = storage_for(folder);
  try {
    storage.write_file(folder / pin_name, {});
  } catch (const Error& error) {
    if (error.system_code() != EEXIST) throw;
  }
  storage.sync_folder(folder);
  // Retention moves a folder away before it looks for a pin for the last time. So if the pin can
  // still be seen here, retention will see it too.
  const auto scope = CachedLookups::from_now();
  if (!is_url(folder) || storage.list(folder).size() > 1) return has_pin(folder);
  // In an object store, the pin alone has made a deleted folder again.
  remove_pin(folder);
  return false;
} catch (const Error& error) {
  if (error.system_code() != ENOENT) throw;
  return false;
}

void remove_pin(const Path& folder) try {
  if (!has_pin(folder)) return;
  storage_for(folder).remove(folder / pin_name);
  storage_for(folder).sync_folder(folder);
} catch (const Error& error) {
  // Retention may take the folder as soon as the pin has gone.
  if (error.system_code() != ENOENT) throw;
}

}  // namespace headrace
