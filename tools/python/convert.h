// Between Python's objects and the library's.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "lowbit/lowbit.h"

namespace lowbit::python {

namespace nb = nanobind;

// Python never changes a model, so objects and threads share it.
struct SharedModel {
  std::shared_ptr<const Model> model;
};

// Wherever Python gives a model: a path, an ONNX file's bytes, an onnx.ModelProto or a Model.
struct Source {
  std::variant<std::string, SharedBytes, SharedModel> value;

  // Needs no GIL.
  absl::StatusOr<SharedModel> Load(const LoadOptions& options) const;
};

// Returns false if `object` is none of those, or cannot be read.
bool ReadSource(nb::handle object, Source& source) noexcept;

// Thrown with or without the GIL; it arrives as the built-in exception that fits its code.
struct StatusError : std::exception {
  explicit StatusError(absl::Status status) : status(std::move(status)) {}
  absl::Status status;
};
void TranslateStatusErrors();

template <typename T>
T OrThrow(absl::StatusOr<T> result) {
  if (!result.ok()) throw StatusError(result.status());
  return *std::move(result);
}

using ArrayIn = nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>;
using ArraysIn = std::map<std::string, ArrayIn>;
using ArrayView = nb::ndarray<nb::numpy, nb::ro>;
using Array = nb::ndarray<nb::numpy>;

// The tensors view the arrays.
NamedTensors ToTensors(const ArraysIn& arrays);

// These need the GIL. Types that NumPy lacks are widened.
ArrayView ViewArray(const Tensor& tensor);
Array CopyArray(const Tensor& tensor);

}  // namespace lowbit::python

namespace nanobind::detail {

template <>
struct type_caster<lowbit::python::Source> {
  NB_TYPE_CASTER(lowbit::python::Source,
                 const_name("str | os.PathLike[str] | bytes | onnx.ModelProto | Model"))

  bool from_python(handle object, uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    return lowbit::python::ReadSource(object, value);
  }
};

}  // namespace nanobind::detail
