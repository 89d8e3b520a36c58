#include <nanobind/stl/vector.h>

#include <exception>
#include <system_error>
#include <utility>

#include "bindings.h"

namespace headrace::python {
namespace {

using Kind = Error::Kind;

const char* class_name(Kind kind) {
  switch (kind) {
    case Kind::invalid:
      return "UsageError";
    case Kind::mismatch:
      return "MismatchError";
    case Kind::damaged:
      return "DamageError";
    case Kind::storage:
      return "StorageError";
    case Kind::device:
      return "DeviceError";
    case Kind::memory:
      return "OutOfMemoryError";
    case Kind::torn:
      return "TornError";
    case Kind::ranks:
      return "RankError";
  }
  return "Error";
}

nb::object error_class(const char* name) {
  return nb::module_::import_("headrace._base._errors").attr(name);
}

nb::object text_of(const std::exception& error) {
  return nb::steal(PyUnicode_DecodeFSDefault(error.what()));  // The message may quote any path.
}

template <typename... Arguments>
void set_error(const char* name, const Arguments&... arguments) {
  const nb::object type = error_class(name);
  PyErr_SetObject(type.ptr(), type(arguments...).ptr());
}

}  // namespace

void bind_errors(nb::module_& /*module*/) {
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const RankError& error) {
      set_error(class_name(error.kind()), text_of(error), error.ranks());
    } catch (const Error& error) {
      if (error.kind() == Kind::storage && error.system_code() != 0) {
        set_error(class_name(error.kind()), error.system_code(), text_of(error));
      } else {
        set_error(class_name(error.kind()), text_of(error));
      }
    } catch (const std::system_error& error) {
      set_error("Error", text_of(error));
    }
  });
}

void rethrow_as_native(nb::python_error& error) {
  for (const Kind kind : {Kind::damaged, Kind::mismatch}) {
    if (!error.matches(error_class(class_name(kind)))) continue;
    const nb::bytes message(nb::module_::import_("os").attr("fsencode")(nb::str(error.value())));
    throw Error(kind, message.c_str());
  }
  throw std::move(error);
}

}  // namespace headrace::python
