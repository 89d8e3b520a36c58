// Compares function types, for the checks of our declarations of a vendor's ABI against its
// headers.
#pragma once

#include <type_traits>

namespace headrace::gpu {

// Returns true if two types have the same size and pointer structure. They cannot be compared
// exactly, since we use int for the vendor's enums and void* for its handles.
template <typename Ours, typename Theirs>
consteval bool same_shape() {
  if constexpr (std::is_void_v<Ours>) {
    return true;
  } else if constexpr (std::is_function_v<Ours>) {
    return std::is_same_v<Ours, Theirs>;
  } else if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Theirs>) {
    return same_shape<std::remove_pointer_t<Ours>, std::remove_pointer_t<Theirs>>();
  } else {
    return !std::is_pointer_v<Ours> && !std::is_pointer_v<Theirs> && sizeof(Ours) == sizeof(Theirs);
  }
}

template <typename OurResult, typename... Ours, typename TheirResult, typename... Theirs>
consteval bool same_call(OurResult (*)(Ours...), TheirResult (*)(Theirs...)) {
  return same_shape<OurResult, TheirResult>() && (same_shape<Ours, Theirs>() && ...);
}

}  // namespace headrace::gpu
