#include "storage/url.h"

#include <strings.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <string_view>
#include <utility>

#include "base/errors.h"

namespace headrace {
namespace {

// Each spelling of a scheme, and the usual one.
constexpr auto store_schemes = std::to_array<std::pair<std::string_view, std::string_view>>(
    {{"s3:/", "s3"}, {"s3a:/", "s3"}, {"gs:/", "gs"}, {"gcs:/", "gs"}, {"az:/", "az"}});

std::atomic<const Storage& (*)(const std::string&)> find_bucket_storage = nullptr;

auto scheme_of(const Path& path) noexcept {
  return std::ranges::find_if(store_schemes, [&](const auto& each) {
    return strncasecmp(path.c_str(), each.first.data(), each.first.size()) == 0;
  });
}

// Leaves out a URL's query and all before its last "@", since a password may hold any character.
std::string without_secrets(std::string url) {
  const std::size_t start = std::min(url.find_first_not_of('/', url.find(":/") + 1), url.size());
  const std::size_t query = url.find('?');
  const std::size_t at = url.rfind('@');
  if (at != std::string::npos && at >= start) {
    url.replace(start, at > query ? std::string::npos : at - start, "...");
  }
  if (const std::size_t mark = url.find('?'); mark != std::string::npos)
    url.replace(mark + 1, std::string::npos, "...");
  return url;
}

bool looks_like_any_url(const Path& path) {
  constexpr auto schemes = std::to_array<std::string_view>(
      {"s3:",  "s3a:", "gs:", "gcs:",  "az:", "abfs:", "abfss:", "wasb:", "wasbs:", "oss:",
       "cos:", "bos:", "r2:", "hdfs:", "hf:", "http:", "https:", "ftp:",  "sftp:",  "file:"});
  // A scheme may be in the middle, since making the path absolute puts a folder before it.
  const auto is_scheme = [&](const Path& part) {
    return std::ranges::count(schemes, part.native()) > 0;
  };
  return path.native().find("://") != std::string::npos || std::ranges::any_of(path, is_scheme);
}

}  // namespace

bool is_url(const Path& path) noexcept {
  return !path.native().starts_with('/') && scheme_of(path) != store_schemes.end();
}

Url::Url(const Path& path) {
  const auto& [typed, scheme] = *scheme_of(path);
  std::string_view rest = std::string_view(path.native()).substr(typed.size());
  if (rest.starts_with('/')) rest.remove_prefix(1);
  const std::string_view name = rest.substr(0, rest.find('/'));
  const auto refuse = [&](const auto&... why) {
    fail(Kind::invalid, "'", without_secrets(path), "' ", why...);
  };
  if (name.find_first_of("@:") != std::string::npos || rest.find('?') != std::string::npos) {
    refuse("holds credentials, a port or a query; write it as ", scheme,
           "://bucket/run, and give those in the environment's variables");
  }
  if (name.empty() || name.starts_with('.'))
    refuse("has no bucket; write it as ", scheme, "://bucket/run");
  bucket.append(scheme).append("://").append(name);

  rest.remove_prefix(std::min(rest.find_first_not_of('/', name.size()), rest.size()));
  key = Path(rest).lexically_normal();
  if (key.ends_with('/')) key.pop_back();
  if (key == ".") key.clear();
  if (key == ".." || key.starts_with("../")) refuse("leads out of its bucket");
}

void refuse_url(const Path& path) {
  if (!looks_like_any_url(path)) return;
  fail(Kind::invalid, "'", without_secrets(path),
       "' is a URL, and not a path on a mounted file system; pass a local or mounted folder");
}

Path absolute_location(const Path& path) {
  if (is_url(path)) return Url(path).path();
  if (!looks_like_any_url(path)) return absolute(path);
  fail(Kind::invalid, "'", without_secrets(path),
       "' is a URL that does not start with s3://, gs:// or az://; pass one that does, or a "
       "folder on a mounted file system");
}

void set_bucket_storage(const Storage& (*find)(const std::string& bucket)) noexcept {
  find_bucket_storage = find;
}

const Storage& storage_for_url(const Path& path) {
  const Url url(path);
  if (const auto find = find_bucket_storage.load()) return find(url.bucket);
  fail(Kind::invalid, url.path().native(),
       " is in an object store, which only the Python package has a client for; from C++, pass a "
       "folder on a mounted file system");
}

}  // namespace headrace
