// Between Python's objects and the library's.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "lowbit/lowbit.h"

namespace lowbit::python {

namespace nb = nanobind;

// Python never changes a model, so objects and threads share it.
struct SharedModel {
  struct Names;

  std::shared_ptr<const Model> model;
  std::shared_ptr<const Names> names;  // Made by the first look-up.
};

// An object that the library may copy, and free on any thread, without the GIL.
using SharedObject = std::shared_ptr<PyObject>;
SharedObject Share(nb::object object);

// Wherever Python gives a target: a name, a path, or a dict, which becomes JSON.
struct TargetName {
  std::string text;
};
bool ReadTarget(nb::handle object, TargetName& target) noexcept;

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
  const char* what() const noexcept override { return message.c_str(); }

  absl::Status status;
  std::string message{status.message()};
};
void TranslateStatusErrors();

template <typename T>
T OrThrow(absl::StatusOr<T> result) {
  if (!result.ok()) throw StatusError(result.status());
  return *std::move(result);
}

template <typename T>
T Choose(const std::map<std::string, T>& choices, const std::string& word) {
  if (choices.contains(word)) return choices.at(word);
  std::string all;
  for (const auto& choice : choices) absl::StrAppend(&all, all.empty() ? "" : ", ", choice.first);
  throw StatusError(Invalid("'", word, "' is not one of ", all));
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
// Takes what numpy.asarray does. Floats round to a float `type`; an integer one must hold them all.
Tensor CopyTensor(nb::handle object, ElementType type = ElementType::kUnknown);

// A shape: None if its rank is unknown, else numbers, names, or None for what is unknown.
using Extents = std::optional<std::vector<std::optional<std::variant<int64_t, std::string>>>>;
Extents ToExtents(const TensorType& type);
ElementType ToElementType(const std::string& name);
TensorType ToTensorType(const std::string& element, const Extents& extents);

using AttributeDict = nb::typed<nb::dict, nb::str, nb::any>;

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

template <>
struct type_caster<lowbit::python::TargetName> {
  NB_TYPE_CASTER(lowbit::python::TargetName,
                 const_name("str | os.PathLike[str] | dict[str, typing.Any]"))

  bool from_python(handle object, uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    return lowbit::python::ReadTarget(object, value);
  }
};

}  // namespace nanobind::detail
