// Times one call of the library, and plain C++ that does the same, for benchmarks/wide/cpp.py.
//
//   wide_timer CALL DIRECTORY ROWS COLUMNS [ROWS COLUMNS]...
//
// It first checks the results of both. Then, for each line "ours SECONDS" or "peer SECONDS" on
// stdin, it repeats that side for so long, and prints the seconds that one call took.
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <iostream>
#include <limits>
#include <memory>
#include <numeric>
#include <stdexcept>
#include <string>
#include <system_error>
#include <vector>

#include "headrace/headrace.h"

namespace hr = headrace;
namespace fs = std::filesystem;

namespace {

using Call = std::function<void()>;
using Tensors = std::vector<hr::Tensor>;

struct Sides {
  Call ours;
  Call peer;
  Tensors results;
  // If these are set, they read back what a side has saved.
  Call read_ours{};
  Call read_peer{};
};

std::int32_t* values_of(const hr::Tensor& tensor) {
  return static_cast<std::int32_t*>(tensor.data);
}

std::int64_t count_of(const hr::Tensor& tensor) {
  return static_cast<std::int64_t>(tensor.bytes() / sizeof(std::int32_t));
}

hr::Tensor numbered(const hr::Dims& shape) {
  static std::int32_t first = 0;
  hr::Tensor tensor = hr::empty(hr::DType::i32, shape);
  std::iota(values_of(tensor), values_of(tensor) + count_of(tensor), ++first);
  return tensor;
}

template <typename Make>
Tensors each_of(const Tensors& tensors, const Make& make) {
  Tensors made(tensors.size());
  std::ranges::transform(tensors, made.begin(), make);
  return made;
}

hr::Tensor alike(const hr::Tensor& tensor) { return numbered(tensor.shape); }

hr::Tensor flat(const hr::Tensor& tensor) { return numbered({count_of(tensor)}); }

hr::Tensor joined(const Tensors& pieces) {
  std::int64_t count = 0;
  for (const hr::Tensor& piece : pieces) count += count_of(piece);
  return numbered({count});
}

void sync(const fs::path& path) {
  const int file = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0 || ::fsync(file) != 0 || ::close(file) != 0)
    throw std::system_error(errno, std::generic_category(), path);
}

// The cheapest checksum, which the peer uses since the library checks every byte.
std::uint32_t sum_of(const hr::Tensor& tensor) {
  const auto* words = static_cast<const std::uint32_t*>(tensor.data);
  return std::reduce(words, words + count_of(tensor));
}

Sides copying(const Tensors& sources) {
  const Tensors outs = each_of(sources, alike);
  return {[=] { hr::copy(outs, sources).wait(); },
          [=] {
            for (std::size_t i = 0; i < outs.size(); ++i)
              std::memcpy(outs[i].data, sources[i].data, outs[i].bytes());
          },
          outs};
}

Sides concatenating(const Tensors& matrices) {
  const Tensors pieces = each_of(matrices, flat);
  const hr::Tensor whole = joined(pieces);
  return {[=] { hr::concat(pieces, 0, whole).wait(); },
          [=] {
            std::int32_t* next = values_of(whole);
            for (const hr::Tensor& piece : pieces)
              next = std::copy_n(values_of(piece), count_of(piece), next);
          },
          {whole}};
}

Sides splitting(const Tensors& matrices) {
  const Tensors outs = each_of(matrices, flat);
  const hr::Tensor whole = joined(outs);
  return {[=] { hr::split(whole, outs, 0).wait(); },
          [=] {
            const std::int32_t* next = values_of(whole);
            for (const hr::Tensor& out : outs) {
              std::memcpy(out.data, next, out.bytes());
              next += count_of(out);
            }
          },
          outs};
}

void transpose(const hr::Tensor& out, const hr::Tensor& source) {
  constexpr std::int64_t tile = 32;
  const std::int64_t rows = out.shape[0];
  const std::int64_t columns = out.shape[1];
  for (std::int64_t top = 0; top < rows; top += tile) {
    for (std::int64_t left = 0; left < columns; left += tile) {
      for (std::int64_t row = top; row < std::min(top + tile, rows); ++row) {
        for (std::int64_t column = left; column < std::min(left + tile, columns); ++column)
          values_of(out)[(row * columns) + column] = values_of(source)[(column * rows) + row];
      }
    }
  }
}

Sides transposing(const Tensors& sources) {
  const Tensors views = each_of(sources, [](hr::Tensor view) {
    std::swap(view.shape[0], view.shape[1]);
    std::swap(view.strides[0], view.strides[1]);
    return view;
  });
  const Tensors outs = each_of(views, alike);
  return {[=] { hr::copy(outs, views).wait(); },
          [=] {
            for (std::size_t i = 0; i < outs.size(); ++i) transpose(outs[i], sources[i]);
          },
          outs};
}

hr::State state_of(const Tensors& tensors) {
  hr::State state{{.name = "model"}};
  for (const hr::Tensor& tensor : tensors)
    state[0].tensors.push_back({std::to_string(state[0].tensors.size()), tensor});
  return state;
}

Sides saving(const Tensors& sources, const fs::path& directory) {
  const Tensors outs = each_of(sources, alike);
  const auto checkpointer = std::make_shared<hr::Checkpointer>(
      directory / "run", hr::CheckpointerOptions{.keep = hr::Keep{.last = 1}});
  const auto save = [=, state = state_of(sources), step = std::int64_t{0}]() mutable {
    checkpointer->save(step++, state);
    checkpointer->wait();
  };
  const auto write = [=] {
    std::ofstream file(directory / "partial", std::ios::binary);
    file.exceptions(std::ios::failbit | std::ios::badbit);
    for (const hr::Tensor& each : sources) {
      const std::uint32_t sum = sum_of(each);
      file.write(reinterpret_cast<const char*>(&sum), sizeof(sum));
      file.write(static_cast<char*>(each.data), static_cast<std::streamsize>(each.bytes()));
    }
    file.close();
    sync(directory / "partial");
    fs::rename(directory / "partial", directory / "peer");
    sync(directory);
  };
  const auto read = [=] {
    std::ifstream file(directory / "peer", std::ios::binary);
    file.exceptions(std::ios::failbit | std::ios::badbit);
    for (const hr::Tensor& each : outs) {
      std::uint32_t sum = 0;
      file.read(reinterpret_cast<char*>(&sum), sizeof(sum));
      file.read(static_cast<char*>(each.data), static_cast<std::streamsize>(each.bytes()));
      if (sum != sum_of(each)) throw std::runtime_error("the peer's file is damaged");
    }
  };
  const auto restore = [=, state = state_of(outs)]() mutable { checkpointer->restore(state); };
  return {save, write, outs, restore, read};
}

Sides restoring(const Tensors& sources, const fs::path& directory) {
  const Sides saved = saving(sources, directory);
  saved.ours();
  saved.peer();
  // Direct I/O has left our files out of the page cache, where the peer's is.
  for (const auto& entry : fs::recursive_directory_iterator(directory)) {
    if (entry.is_regular_file())
      std::ifstream(entry.path()).ignore(std::numeric_limits<std::streamsize>::max());
  }
  return {saved.read_ours, saved.read_peer, saved.results};
}

Sides sides_of(const std::string& call, const Tensors& sources, const fs::path& directory) {
  if (call == "copy") return copying(sources);
  if (call == "concat") return concatenating(sources);
  if (call == "split") return splitting(sources);
  if (call == "transpose") return transposing(sources);
  if (call == "save") return saving(sources, directory);
  if (call == "restore") return restoring(sources, directory);
  throw std::invalid_argument("no call is named " + call);
}

std::vector<std::int32_t> outcome(const Call& call, const Call& read, const Tensors& results) {
  for (const hr::Tensor& result : results) std::memset(result.data, 0, result.bytes());
  call();
  if (read) read();
  std::vector<std::int32_t> all;
  for (const hr::Tensor& result : results)
    all.insert(all.end(), values_of(result), values_of(result) + count_of(result));
  return all;
}

double seconds_per_call(const Call& call, double seconds) {
  const auto start = std::chrono::steady_clock::now();
  // The batches grow, so that reading the clock adds nothing to a short call.
  for (std::int64_t calls = 0;;) {
    const std::int64_t batch = 1 + (calls / 4);
    for (std::int64_t i = 0; i < batch; ++i) call();
    calls += batch;
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    if (elapsed.count() >= seconds) return elapsed.count() / static_cast<double>(calls);
  }
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 5 || argc % 2 == 0) {
    std::cerr << "usage: wide_timer CALL DIRECTORY ROWS COLUMNS [ROWS COLUMNS]...\n";
    return 2;
  }
  Tensors sources;
  for (int i = 3; i < argc; i += 2)
    sources.push_back(numbered({std::stoll(argv[i]), std::stoll(argv[i + 1])}));

  const Sides sides = sides_of(argv[1], sources, argv[2]);
  if (outcome(sides.ours, sides.read_ours, sides.results) !=
      outcome(sides.peer, sides.read_peer, sides.results)) {
    throw std::logic_error("headrace and its peer gave different results");
  }
  std::string side;
  for (double seconds = 0; std::cin >> side >> seconds;) {
    std::cout << seconds_per_call(side == "ours" ? sides.ours : sides.peer, seconds) << '\n'
              << std::flush;
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
